//! The shapes whose result is one document for each group of rows.

use rand::prelude::*;
use serde_json::{Value, json};

use super::{Expectation, Writer};

impl Writer {
    /// Each read publishes its group's totals, under the group's key.
    pub fn group_total(&mut self) {
        let miss = self.miss(4);
        self.expect_if(miss != 0, Expectation::NotRecognised("only the last read"));
        let (group, guard) =
            (self.pick(&["TEXT", "TEXT", "", "NUMERIC"]), self.pick(&["", "", "$n > 0"]));
        let columns = [
            ("id", "INTEGER", "$id"),
            ("grp", group, "$grp"),
            ("n", "INTEGER", "$n"),
            ("label", "TEXT", "$label"),
            ("owner", "INTEGER", "$owner"),
        ];
        let insert = format!("INSERT {};", self.table("g", &columns, guard));
        let totals = self.pick(&[
            "count(*) AS docs, coalesce(sum(n), 0) AS total",
            "count(DISTINCT label) AS docs, total(DISTINCT n) AS total",
            "count(DISTINCT label COLLATE NOCASE) AS docs, count(DISTINCT owner) FILTER (WHERE n > 1) AS total",
            "max(n) AS docs, coalesce(avg(DISTINCT owner), 0) AS total, $label",
        ]);
        let (key, grouping) = match group == "NUMERIC" || self.chance(0.5) {
            true => ("$grp", self.pick(&["", "", "GROUP BY grp"])),
            false => ("grp", "GROUP BY grp"),
        };
        let only = self.pick(&["", "", "AND $n > 0", "AND n != 2"]);
        let query = match miss {
            1 => format!(
                "SELECT {key}, {totals} FROM g WHERE grp = $grp {grouping} HAVING count(*) < 3;"
            ),
            2 => format!(
                "SELECT 'of ' || count(*) AS grp, {totals} FROM g WHERE grp = $grp {grouping};"
            ),
            3 => format!(
                "SELECT $grp || coalesce(owner, '') AS grp, {totals} FROM g WHERE grp = $grp GROUP BY owner;"
            ),
            _ => format!("SELECT {key}, {totals} FROM g WHERE grp = $grp {only} {grouping};"),
        };
        self.key = "grp";
        self.reduce = match miss {
            4 => json!({"total": self.pick(&["sum", "firstWriteWins", "maximize"])}),
            _ if self.chance(0.3) => json!({"total": "lastWriteWins"}),
            _ => json!({}),
        };
        let statements = if self.chance(0.8) { [insert, query] } else { [query, insert] };
        self.transform("items", &statements);
        if self.chance(0.3) {
            self.transform("items", &["DELETE FROM g WHERE id = $id;".into()])["readDelay"] =
                "3h".into();
        }
    }

    /// Objects within objects, with a strategy at each level.
    pub fn nested_reduction(&mut self) {
        let (schema, object) = self.nested_object(2, true);
        (self.key, self.reduce) = ("grp", json!({"docs": "sum"}));
        self.declared = json!({"nested": schema});
        let source = self.pick(&["items", "items", "events"]);
        self.transform(source, &[format!("SELECT $grp, 1 AS docs, {object} AS nested;")]);
    }

    /// A schema, and an expression whose values pass it.
    fn nested_object(&mut self, depth: u32, may_add: bool) -> (Value, String) {
        let by = json!([["/a"], ["/b", "/a"], ["/absent", "/b/a"]]);
        let reduce = match self.pick(&["merge", "merge", "maximize", "minimize"]) {
            "merge" => json!({"strategy": "merge"}),
            extreme => json!({"strategy": extreme, "key": by[self.rng.random_range(0..3)]}),
        };
        let may_add = may_add && (reduce["strategy"] == "merge" || self.near_miss);
        let [(a, first), (b, second), (others, third)] =
            [(); 3].map(|()| self.nested_member(depth, may_add));
        let mut schema = json!({"type": "object", "reduce": reduce, "properties": {"a": a, "b": b}, "additionalProperties": others});
        if self.near_miss && self.chance(0.4) {
            schema["patternProperties"] =
                json!({"^k[12]": {"reduce": {"strategy": "firstWriteWins"}}});
        }
        let name = self.pick(&["'k' || $n", "'é\"' || ($n % 2)", "'c'"]);
        let object = format!("json_object('b', {second}, {name}, {third}, 'a', {first})");
        let dropped = self.pick(&["$.none", "$.a", "$.b"]);
        (schema, format!("json_remove({object}, iif($id % 3, '$.none', '{dropped}'))"))
    }

    fn nested_member(&mut self, depth: u32, may_add: bool) -> (Value, String) {
        if depth > 1 && self.chance(0.3) {
            return self.nested_object(depth - 1, may_add);
        }
        let strategies = ["sum", "lastWriteWins", "firstWriteWins", "minimize", "maximize"];
        let strategy = self.pick(&strategies[usize::from(!may_add)..]);
        let values = [
            "$n",
            "$n * 0.1",
            "iif($id % 2, $n % 2, $n % 2 * 1.0)",
            "$owner",
            "json_array($n % 2)",
        ];
        let value = self.pick(if strategy == "sum" { &values[..3] } else { &values });
        let types =
            if strategy == "sum" { json!("number") } else { json!(["number", "null", "array"]) };
        (json!({"type": types, "reduce": {"strategy": strategy}}), value.into())
    }
}
