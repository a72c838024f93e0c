//! Random catalogs: each shape of derivation, written in many ways, and near misses of each.
//!
//! A near miss looks like a shape but differs in one thing that changes what it means.

mod assumptions;
mod groups;
mod migrations;
mod stateful;

use rand::prelude::*;
use serde_json::{Value, json};

pub struct Sample {
    pub shape: &'static str,
    pub near_miss: bool,
    pub expectation: Expectation,
    /// True if the catalog should be run with `--rejects`.
    pub rejects: bool,
    /// The values that each field of `t/odd` takes, if it has that source. `None` is absence.
    pub odd_values: Vec<(&'static str, Vec<Option<Value>>)>,
    pub catalog: String,
    pub settings: String,
}

/// What a near miss's plan has to show, besides giving the right results.
#[derive(Clone, Copy, Debug, Default)]
pub enum Expectation {
    #[default]
    Nothing,
    /// The output of `explain` must not contain these words.
    NotRecognised(&'static str),
    OnSqlite,
}

pub fn random_catalog(seed: u64) -> Sample {
    let mut rng = StdRng::seed_from_u64(seed);
    let near_miss = rng.random_bool(0.3);
    let mut writer = Writer {
        rng,
        near_miss,
        expectation: Expectation::Nothing,
        migrations: Vec::new(),
        transforms: Vec::new(),
        history: Vec::new(),
        key: "id",
        reduce: json!({}),
        declared: json!({}),
        odd_schema: None,
        odd_values: Vec::new(),
    };
    type Shape = fn(&mut Writer);
    let shapes: [(&str, Shape); 18] = [
        ("lookup", Writer::lookup),
        ("versioned", Writer::versioned),
        ("join", Writer::join),
        ("accumulator", Writer::accumulator),
        ("window", Writer::window),
        ("first row", Writer::first_row),
        ("query", Writer::query),
        ("shared row", Writer::shared_row),
        ("schema", Writer::odd_schema),
        ("ties", Writer::ties),
        ("reduced ties", Writer::reduced_ties),
        ("conflict", Writer::conflict),
        ("setting", Writer::setting),
        ("group total", Writer::group_total),
        ("nested", Writer::nested_reduction),
        ("seeded", Writer::seeded),
        ("constrained", Writer::constrained),
        ("compound", Writer::compound_query),
    ];
    let (shape, write) = shapes[seed as usize % shapes.len()];
    write(&mut writer);
    writer.finish(shape)
}

struct Writer {
    rng: StdRng,
    near_miss: bool,
    migrations: Vec<String>,
    transforms: Vec<Value>,
    history: Vec<String>,
    key: &'static str,
    /// The derived schema's strategies, by member.
    reduce: Value,
    /// The schemas of the derived collection's other members.
    declared: Value,
    expectation: Expectation,
    odd_schema: Option<Value>,
    odd_values: Vec<(&'static str, Vec<Option<Value>>)>,
}

/// A column: its name, its declaration and the value that is inserted.
type Column<'a> = (&'a str, &'a str, &'a str);

impl Writer {
    fn pick<'a>(&mut self, from: &[&'a str]) -> &'a str {
        from[self.rng.random_range(0..from.len())]
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    /// Chooses one of a shape's `count` near misses, numbered from 1. Returns 0 for the shape
    /// itself.
    fn miss(&mut self, count: u32) -> u32 {
        if self.near_miss { self.rng.random_range(1..=count) } else { 0 }
    }

    fn expect_if(&mut self, condition: bool, expectation: Expectation) {
        if condition {
            self.expectation = expectation;
        }
    }

    fn transform(&mut self, source: &str, statements: &[String]) -> &mut Value {
        let name = format!("{source}{}", self.transforms.len());
        self.transforms.push(json!({"name": name, "source": format!("t/{source}"), "shuffle": "any", "lambda": statements.join(" ")}));
        self.transforms.last_mut().expect("it was just pushed")
    }

    /// Creates a table whose key is its first column, and gives an INSERT that lacks only its ending.
    fn table(&mut self, name: &str, columns: &[Column], guard: &str) -> String {
        let mut order = columns.to_vec();
        order.shuffle(&mut self.rng);
        let in_place = self.chance(0.5);
        let declare = |(column, declared, _): &Column| {
            format!(
                "{column} {declared}{}",
                if in_place && *column == columns[0].0 { " PRIMARY KEY" } else { "" }
            )
        };
        let key = (!in_place).then(|| format!("PRIMARY KEY ({})", columns[0].0));
        self.migrations.push(format!(
            "CREATE TABLE {name} ({});",
            order.iter().map(declare).chain(key).collect::<Vec<_>>().join(", ")
        ));
        if self.chance(0.3) {
            self.migrations.push(format!("CREATE INDEX {name}_index ON {name} ({});", order[0].0));
        }
        let is_listed = self.chance(0.5);
        if is_listed {
            order.shuffle(&mut self.rng);
        }
        let (names, values): (Vec<_>, Vec<_>) =
            order.iter().map(|(column, _, value)| (*column, *value)).unzip();
        let list = if is_listed { format!(" ({})", names.join(", ")) } else { String::new() };
        match (guard, self.chance(0.5)) {
            ("", true) => format!("INTO {name}{list} VALUES ({})", values.join(", ")),
            _ => format!(
                "INTO {name}{list} SELECT {} WHERE {}",
                values.join(", "),
                if guard.is_empty() { "true" } else { guard }
            ),
        }
    }

    /// Creates a table, and gives a statement that overwrites a row of it.
    fn overwritten(&mut self, name: &str, columns: &[Column], guard: &str) -> String {
        let insert = self.table(name, columns, guard);
        let direct = self.chance(0.3);
        let set = |(column, _, value): &Column| {
            if direct {
                format!("{column} = {value}")
            } else {
                format!("{column} = excluded.{column}")
            }
        };
        let sets = columns[1..].iter().map(set).collect::<Vec<_>>().join(", ");
        match self.rng.random_range(0..4) {
            0 => format!("INSERT OR REPLACE {insert};"),
            1 => format!("REPLACE {insert};"),
            2 => format!("INSERT {insert} ON CONFLICT DO UPDATE SET {sets};"),
            _ => format!("INSERT {insert} ON CONFLICT ({}) DO UPDATE SET {sets};", columns[0].0),
        }
    }

    fn either_order(&mut self, write: String, read: String) -> [String; 2] {
        if self.chance(0.5) { [write, read] } else { [read, write] }
    }

    fn finish(mut self, shape: &'static str) -> Sample {
        let schema = |key: &str, reduce: &Value| {
            let mut schema = json!({"type": "object", "required": [key], "properties": {key: {"type": if key == "id" { "integer" } else { "string" }}}});
            for (name, strategy) in reduce.as_object().into_iter().flatten() {
                schema["reduce"] = json!({"strategy": "merge"});
                schema["properties"][name] = json!({"reduce": {"strategy": strategy}});
                if let Some(needed) = json!({"sum": "number", "append": "array"})
                    .get(strategy.as_str().unwrap_or_default())
                {
                    schema["properties"][name]["type"] = needed.clone();
                }
            }
            schema
        };
        let derive = json!({"using": {"sqlite": {"migrations": self.migrations}}, "transforms": self.transforms});
        let mut collections = json!({"t/out": {"key": [format!("/{}", self.key)], "schema": schema(self.key, &self.reduce), "derive": derive}});
        let rejects = self.chance(0.2);
        let members = &mut collections["t/out"]["schema"]["properties"];
        for (name, declared) in self.declared.as_object().into_iter().flatten() {
            members[name] = declared.clone();
        }
        // A grouped aggregate does not form the results that are overwritten, so it cannot fail on them.
        if rejects || self.key == "id" && self.chance(0.03) {
            for (name, refused) in [
                ("id", json!([7])),
                ("name", json!(["two"])),
                ("total", json!([3, 4, 5])),
                ("docs", json!([2])),
            ] {
                if self.chance(0.6) {
                    members[name]["not"] = json!({"enum": refused});
                }
            }
        }
        if let Some(schema) = self.odd_schema.take() {
            collections["t/odd"] = json!({"key": ["/id"], "schema": schema});
        }
        if self.chance(0.3) {
            // A second derivation reads the first, which shows the order in which its rows arrive.
            let transform = json!({"name": "t", "source": "t/out", "shuffle": "any", "lambda": format!("SELECT 0 AS id, json_array(${}) AS seen;", self.key)});
            collections["t/seen"] = json!({"key": ["/id"], "schema": schema("id", &json!({"seen": "append"})), "derive": {"using": {"sqlite": {}}, "transforms": [transform]}});
        }
        let clocks =
            "[sources.\"t/items\"]\nclock = \"/at\"\n[sources.\"t/events\"]\nclock = \"/at\"\n";
        Sample {
            shape,
            near_miss: self.near_miss,
            expectation: self.expectation,
            rejects,
            odd_values: self.odd_values,
            catalog: json!({"import": ["sources.flow.yaml"], "collections": collections})
                .to_string(),
            settings: format!("{clocks}[derivations.\"t/out\"]\nhistory = {}", json!(self.history)),
        }
    }
}
