//! Shapes that test what the compiler concludes from a schema, a collation, a constraint or a
//! setting.

use flowc_runtime::json::number;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{Expectation, Writer};

/// Schemas, each with values that pass it.
const FIELDS: &str = r#"[
    [{"type": "string"}, ["a", "A", "", "1", "1.0", "[1, 2]"]],
    [{"type": "string", "format": "date"}, ["2026-01-02", "1999-12-31"]],
    [{"type": "string", "format": "integer"}, ["7", "-0", "007", "99999999999999999999"]],
    [{"type": "string", "format": "number"}, ["1.50", "1", "1e2", "NaN"]],
    [{"type": "integer"}, [0, 1, 1.0, -3, 1e30, 9007199254740993]],
    [{"type": "integer", "minimum": 0, "maximum": 9}, [0, 2, 2.0]],
    [{"type": "number"}, [1, 1.0, 0.5, -0.0, 0, 0.12345678901234567890123, 123456789012345678901]],
    [{"type": "boolean"}, [true, false]],
    [{"type": ["integer", "string"]}, [1, "1", 2.0, "x"]],
    [{"type": ["boolean", "integer"]}, [true, 1, 0, false]],
    [{"type": ["array", "string"], "items": {"type": "string"}}, [["a"], [], "[\"b\"]"]],
    [{"type": "array", "items": {"type": ["string", "null"]}}, [["a", null], [], ["{}"]]],
    [{"type": ["array", "object"], "items": [{"type": "string"}], "properties": {"0": {"type": "integer"}}}, [["s"], {"0": 1}, []]],
    [{"enum": [1, "one", null]}, [1, 1.0, "one", null]],
    [{"oneOf": [{"type": "string", "format": "date"}, {"type": "integer"}]}, ["2026-01-02", 4, 4.0]],
    [{}, [null, 1, "a", {"0": [1.0]}, true]]
]"#;

const EXPRESSIONS: [&str; 14] = [
    "$v",
    "$v",
    "coalesce($v, 'none')",
    "$v IS NULL",
    "typeof($v)",
    "$v = 1",
    "$v / 2",
    "$v || ''",
    "json_object('v', $v)",
    "json_array($v, $w)",
    "CAST($v AS INTEGER)",
    "iif($v IS NOT NULL, $v, $w)",
    "max($v, $w)",
    "(SELECT count(*) FROM json_each(json_array($v)) WHERE value = $w)",
];

impl Writer {
    fn pick_value(&mut self, from: &Value) -> Value {
        from.as_array()
            .and_then(|values| values.choose(&mut self.rng))
            .cloned()
            .expect("a list of values")
    }

    /// Declares a field in one of the ways that there are, and gives the values that it can take.
    fn odd_field(&mut self, name: &'static str, root: &mut Value) -> Vec<Option<Value>> {
        let field = self.pick_value(&serde_json::from_str(FIELDS).expect("the fields are JSON"));
        let (schema, own) = (&field[0], self.pick_value(&field[1]));
        // A catalog cannot hold an integer of more than 64 bits.
        let own = if own.as_number().is_some_and(number::is_long) { json!(0.5) } else { own };
        let mut values: Vec<_> =
            field[1].as_array().into_iter().flatten().cloned().map(Some).collect();
        let stranger = self.pick_value(&json!([null, null, "{}", 1.0, 2.5, [1], true]));
        let reference = json!({"$ref": format!("#/$defs/{name}")});
        root["$defs"][name] = schema.clone();
        root["properties"][name] = match self.rng.random_range(0..7) {
            0 => json!({"allOf": [schema, {"default": stranger}]}),
            1 => json!({"allOf": [{"default": stranger}, reference]}),
            2 => json!({"allOf": [reference], "default": own}),
            3 => {
                values.push(Some(Value::Null));
                json!({"anyOf": [reference, {"type": "null"}]})
            }
            4 => reference,
            _ => schema.clone(),
        };
        match self.chance(0.3) {
            true => root["required"].as_array_mut().expect("a list of names").push(name.into()),
            false => values.extend([None, None]),
        }
        values
    }

    /// Expressions over fields whose schemas are written in many ways.
    pub fn odd_schema(&mut self) {
        let mut root = json!({"type": "object", "required": ["id"], "properties": {"id": {"type": "integer"}, "_meta": {"properties": {"op": {"type": "string"}}}}});
        self.odd_values =
            ["a", "b", "c"].map(|name| (name, self.odd_field(name, &mut root))).to_vec();
        let has_items = root["$defs"]["c"]["properties"].is_object();
        let mut outputs = Vec::new();
        for name in ["p", "q", "r", "s"] {
            let [v, w] = [(); 2]
                .map(|()| self.pick(&["$a", "$b", "$c", if has_items { "$c$0" } else { "$c" }]));
            outputs.push(format!(
                "{} AS {name}",
                self.pick(&EXPRESSIONS).replace("$v", v).replace("$w", w)
            ));
        }
        if self.miss(4) == 1 {
            // The field's default need not pass the source's schema.
            outputs.push("$a AS same".into());
            self.declared["same"] = root["$defs"]["a"].clone();
        }
        let mut statements = vec![format!("SELECT $id, {};", outputs.join(", "))];
        if self.chance(0.4) {
            let [first, second] =
                [(); 2].map(|()| self.pick(&["", "TEXT", "INTEGER", "REAL", "NUMERIC"]));
            statements.insert(
                0,
                self.overwritten(
                    "v",
                    &[("a", first, "coalesce($a, 0)"), ("b", second, "$b"), ("n", "INT", "$id")],
                    "",
                ),
            );
            self.migrations[0] = self.migrations[0].replace("a INTEGER", "a INT");
            statements.push(
                "SELECT -$id AS id, a, b, (SELECT count(*) FROM v WHERE b = $b) AS alike FROM v \
                 WHERE a = $a AND n = $id;"
                    .into(),
            );
        }
        self.odd_schema = Some(root);
        self.transform("odd", &statements);
        if self.chance(0.15) {
            self.history.push("odd0".into());
        }
    }

    /// A column, and a value for it. In a near miss, it can hold values that are equal but differ.
    fn tied_column(&mut self) -> (&'static str, &'static str) {
        let tied = [
            ("TEXT COLLATE NOCASE", "$label"),
            ("TEXT COLLATE NOCASE", "$grp"),
            ("TEXT COLLATE RTRIM", "$grp || iif($n % 2, ' ', '')"),
            ("", "$x"),
            ("BLOB", "iif($n % 2, $owner, 1.0 * $owner)"),
        ];
        let plain = [
            ("TEXT", "$label"),
            ("NUMERIC", "$x + 0"),
            ("REAL", "$x"),
            ("", "$n"),
            ("INTEGER", "$grp"),
        ];
        *if self.near_miss { tied } else { plain }.choose(&mut self.rng).expect("there are some")
    }

    /// Queries that keep one of several equal values.
    pub fn ties(&mut self) {
        let (declared, value) = self.tied_column();
        let id = self.pick(&["INTEGER", "INT"]);
        let insert = self.table(
            "h",
            &[("id", id, "$id"), ("g", "INTEGER", "$n % 2"), ("v", declared, value)],
            "",
        );
        let query = self.pick(&[
            "SELECT $id, min(v) AS least, max(v) AS most FROM h WHERE g = $n % 2;",
            "SELECT $id, (SELECT max(v) FROM h) AS most;",
            "SELECT $id, max(v) AS most, count(DISTINCT v) AS kinds FROM h WHERE g = $n % 2 AND id != $id;",
            "SELECT $id, json_group_array(v) AS kinds FROM (SELECT v FROM h WHERE g = $n % 2 GROUP BY v);",
            "SELECT $id, min(v) AS least FROM (SELECT DISTINCT v FROM h WHERE g <= $n);",
            "SELECT $id, typeof(sum(DISTINCT v)) AS class FROM h WHERE g = $n % 2;",
            "SELECT $id, group_concat(id ORDER BY id DESC) AS ids, min(v) AS least FROM h WHERE g = $n % 2;",
        ]);
        self.expect_if(
            self.near_miss && query.starts_with("SELECT $id, min(v) AS least,"),
            Expectation::NotRecognised("totals over the rows"),
        );
        let statements = self.either_order(format!("INSERT {insert};"), query.into());
        self.transform("items", &statements);
    }

    /// Equal values that meet in an upsert, or in the derived collection's reduction.
    pub fn reduced_ties(&mut self) {
        let (declared, value) = self.tied_column();
        if self.chance(0.5) {
            let insert = self.table(
                "a",
                &[("id", "INT NOT NULL", "$n % 2"), ("v", declared, value)],
                &format!("{value} IS NOT NULL"),
            );
            let set = self.pick(&[
                "min(v, excluded.v)",
                "min(excluded.v, v)",
                "max(v, excluded.v)",
                "max(excluded.v, v)",
            ]);
            self.transform(
                "items",
                &[format!("INSERT {insert} ON CONFLICT DO UPDATE SET v = {set} RETURNING id, v;")],
            );
            return;
        }
        let insert = self.table(
            "h",
            &[("id", "INT", "$id"), ("owner", "INTEGER", "$owner"), ("v", declared, value)],
            "$owner IS NOT NULL",
        );
        let strategy = self.pick(&["minimize", "maximize"]);
        self.reduce = json!({"v": strategy});
        self.declared["v"] =
            json!({"type": ["number", "string", "null"], "reduce": {"strategy": strategy}});
        self.migrations.push("CREATE INDEX by_owner ON h (owner, id DESC);".into());
        self.transform(
            "items",
            &[format!("INSERT {};", insert.replace("$label", "trim($label, '[')"))],
        );
        self.transform("owners", &["SELECT $id, v FROM h WHERE owner = $id;".into()]);
    }

    /// Constraints, and what is done when they are not met.
    pub fn conflict(&mut self) {
        let miss = self.miss(5);
        let (key, verb) = match miss {
            0 => (
                self.pick(&["TEXT", "TEXT NOT NULL DEFAULT 'red'"]),
                self.pick(&["INSERT OR REPLACE", "INSERT OR IGNORE"]),
            ),
            1 | 2 => ("TEXT NOT NULL ON CONFLICT REPLACE DEFAULT 'red'", "INSERT"),
            3 => ("TEXT NOT NULL ON CONFLICT IGNORE", "INSERT"),
            4 => ("TEXT COLLATE NOCASE CHECK (k != 'blue')", "INSERT OR IGNORE"),
            _ => ("ANY", "INSERT OR IGNORE"),
        };
        self.expect_if((1..4).contains(&miss), Expectation::OnSqlite);
        let (clause, strict) = (
            if (1..4).contains(&miss) {
                self.pick(&[" ON CONFLICT REPLACE", " ON CONFLICT IGNORE"])
            } else {
                ""
            },
            if miss == 5 { " STRICT" } else { "" },
        );
        self.migrations.push(format!(
            "CREATE TABLE c (k {key}, total INTEGER, PRIMARY KEY (k){clause}){strict};"
        ));
        let value = if miss == 5 { "iif($n % 2, $grp, 1)" } else { "$label" };
        let upsert = self.pick(&[
            "",
            " ON CONFLICT (k) DO UPDATE SET total = total + $n",
            " ON CONFLICT (k) DO UPDATE SET total = total + $n",
        ]);
        let insert = format!("{verb} INTO c VALUES ({value}, $n){upsert}");
        let statement = match self.chance(0.6) {
            true => format!("{insert} RETURNING $id, k, total;"),
            false => format!("{insert}; SELECT $id, total FROM c WHERE k = {value};"),
        };
        self.transform("items", &[statement]);
    }

    /// Migrations that leave more than tables behind.
    pub fn setting(&mut self) {
        let insert = self.table("h", &[("id", "INTEGER", "$id"), ("label", "TEXT", "$label")], "");
        let changes = [
            "PRAGMA case_sensitive_like = ON;",
            "PRAGMA main.CASE_SENSITIVE_LIKE(1);",
            "PRAGMA reverse_unordered_selects = ON;",
            "ANALYZE main;",
            "CREATE TEMP TRIGGER shout AFTER INSERT ON h BEGIN UPDATE h SET label = upper(label) \
             WHERE id = new.id; END;",
        ];
        let harmless = [
            "PRAGMA foreign_keys = ON;",
            "PRAGMA journal_mode = OFF;",
            "PRAGMA user_version = 3;",
            "BEGIN; CREATE TABLE unused (a); COMMIT;",
        ];
        let migration = self.pick(if self.near_miss { &changes } else { &harmless });
        self.migrations.push(migration.into());
        self.expect_if(self.near_miss, Expectation::OnSqlite);
        let query = self.pick(&[
            "SELECT $id, $label LIKE 'red' AS is_red;",
            "SELECT $id, count(*) AS reds FROM h WHERE label LIKE 'r%';",
            "SELECT $id, (SELECT group_concat(id) FROM h WHERE label = $label) AS ids, $grp LIKE 'a' AS is_a;",
        ]);
        self.transform("items", &[format!("INSERT {insert};"), query.into()]);
    }
}
