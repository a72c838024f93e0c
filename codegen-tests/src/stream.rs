//! Random change streams for the collections of `catalogs/sources.flow.yaml`.
//!
//! Keys and values are drawn from small sets, so that rows collide, move between groups and return.

use rand::prelude::*;
use serde_json::{Map, Value, json};

pub fn random_stream(seed: u64, events: usize) -> String {
    let mut stream = Stream { rng: StdRng::seed_from_u64(seed), hour: 0, serial: 0 };
    let commit_chance = stream.pick(&[0.05, 0.2, 0.6]);
    let mut lines = Vec::new();
    for _ in 0..events {
        let (collection, document) = stream.event();
        lines.push(format!("[\"t/{collection}\",{}]", stream.spell(&document)));
        if stream.rng.random_bool(commit_chance) {
            lines.push(r#"{"commit":true}"#.into());
        }
    }
    lines.join("\n")
}

/// Changes to `t/odd`, whose fields take these values. `None` is absence.
pub fn odd_stream(seed: u64, events: usize, fields: &[(&str, Vec<Option<Value>>)]) -> String {
    let mut stream = Stream { rng: StdRng::seed_from_u64(seed), hour: 0, serial: 0 };
    let mut line = |_| {
        let present: Map<_, _> = fields
            .iter()
            .filter_map(|(name, values)| Some((name.to_string(), stream.pick(values)?)))
            .collect();
        let id = stream.one_of(json!([1, 2, 2.0, 3, 4, 5, 6, 7]));
        let document = stream.change("id", id, present.into(), json!({}));
        format!(
            "[\"t/odd\",{}]{}",
            stream.spell(&document),
            stream.pick(&["", "", "\n{\"commit\":true}"])
        )
    };
    (0..events).map(&mut line).collect::<Vec<_>>().join("\n")
}

/// Loads `rows` items, nearly all of one group, and then changes them, early and late alike.
pub fn busy_stream(seed: u64, rows: u32, commits: usize) -> String {
    let mut stream = Stream { rng: StdRng::seed_from_u64(seed), hour: 0, serial: 0 };
    let mut lines = Vec::new();
    for commit in 0..commits {
        let start = stream.rng.random_range(0..rows);
        let ids = match if commit == 0 { 0 } else { stream.rng.random_range(1..10) } {
            0 => Vec::from_iter(0..rows),
            1 => Vec::from_iter(start..start + rows / 4),
            count => (0..count).map(|_| stream.rng.random_range(0..rows)).collect(),
        };
        let op = if commit == 0 { "c" } else { stream.pick(&["u", "u", "d"]) };
        for id in ids {
            let minute = stream.pick(&[id, id, id, id, id, id, id, start]) * 20;
            let item = json!({
                "_meta": {"op": op},
                "id": id,
                "grp": if stream.rng.random_bool(0.95) { "busy" } else { "quiet" },
                "n": stream.rng.random_range(0..40),
                "label": format!("l{}", stream.rng.random_range(0..30)),
                "at": format!("2026-01-{:02}T{:02}:{:02}:00Z", 1 + minute / 1440, minute / 60 % 24, minute % 60),
            });
            lines.push(json!(["t/items", item]).to_string());
        }
        lines.push(r#"{"commit":true}"#.into());
    }
    lines.join("\n")
}

struct Stream {
    rng: StdRng,
    hour: i64,
    serial: i64,
}

impl Stream {
    fn pick<T: Clone>(&mut self, from: &[T]) -> T {
        from[self.rng.random_range(0..from.len())].clone()
    }

    fn one_of(&mut self, values: Value) -> Value {
        self.pick(values.as_array().map_or(&[], Vec::as_slice))
    }

    /// Mostly forward, sometimes late, and often equal to another.
    fn time(&mut self) -> String {
        self.hour += self.rng.random_range(0..2);
        let hour = (self.hour - self.pick(&[0, 0, 0, 1, 7])).clamp(0, 27 * 24);
        let zone = self.pick(&["Z", "Z", "Z", "+01:00", ".000Z"]);
        format!("2026-02-{:02}T{:02}:00:00{zone}", 1 + hour / 24, hour % 24)
    }

    fn event(&mut self) -> (&'static str, Value) {
        let group = self.one_of(json!(["a", "a", "b", "A", "1", "1.0", "é\""]));
        let region = self.one_of(json!(["north", "south", "North", "east"]));
        let (owner, n) = (self.rng.random_range(1..5), self.rng.random_range(-2..7));
        match self.rng.random_range(0..20) {
            0..10 => {
                let tags: Vec<_> = (0..self.rng.random_range(0..4))
                    .map(|_| self.pick(&["x", "y", "z", "X"]))
                    .collect();
                let parts: Vec<_> = (0..self.rng.random_range(0..4)).map(|_| json!({"sku": self.pick(&["p", "q"]), "count": self.rng.random_range(1..4)})).collect();
                let optional = json!({
                    "owner": self.one_of(json!([owner, owner, owner, f64::from(owner), null])),
                    "x": self.one_of(json!([0, 1, 1.0, 2.5, 0.1, -0.0, 1e16, -1e16])),
                    "price": self.one_of(json!(["1.50", "0.10", "7", "007", "-2.250", "1e2"])),
                    "label": self.one_of(json!(["red", "Red", "blue", "", "[1, 2]", "tab\t", null])),
                    "flag": self.rng.random_bool(0.5),
                    "tags": tags,
                    "parts": parts,
                    "extra": self.one_of(json!([{}, {"k": 1}, {"k": null, "deep": {"z": [true]}}, {"j": "v"}])),
                });
                let (id, required) = (
                    self.rng.random_range(1..13),
                    json!({"grp": group, "n": n, "at": self.time()}),
                );
                ("items", self.change("id", json!(id), required, optional))
            }
            10..13 => {
                let optional =
                    json!({"name": self.one_of(json!(["one", "two", "Two"])), "region": region});
                ("owners", self.change("id", json!(owner), json!({}), optional))
            }
            13..15 => (
                "regions",
                self.change("code", region, json!({"rate": n}), json!({"title": group})),
            ),
            15 => (
                "counters",
                self.change("id", json!(owner), json!({}), json!({"hits": n, "seen": [n]})),
            ),
            _ => {
                self.serial += 1;
                (
                    "events",
                    json!({"id": self.serial, "grp": group, "owner": owner, "n": n, "at": self.time()}),
                )
            }
        }
    }

    fn change(
        &mut self,
        key_name: &str,
        key: Value,
        mut document: Value,
        optional: Value,
    ) -> Value {
        let op = self.pick(&["c", "c", "u", "u", "u", "d"]);
        if op == "d" {
            return json!({"_meta": {"op": op}, key_name: key});
        }
        for (name, value) in
            optional.as_object().into_iter().flatten().filter(|_| self.rng.random_bool(0.8))
        {
            document[name] = value.clone();
        }
        document["_meta"] = json!({"op": op});
        if key.is_number() && self.rng.random_bool(0.1) {
            document["_meta"]["before"] = json!({key_name: self.rng.random_range(1..5)});
        }
        document[key_name] = key;
        document
    }

    /// One of the ways to write the same document.
    fn spell(&mut self, document: &Value) -> String {
        let members: &Map<_, _> = document.as_object().expect("documents are objects");
        let mut written: Vec<_> =
            members.iter().map(|(name, value)| format!("\"{name}\": {value}")).collect();
        match self.rng.random_range(0..10) {
            0 => written.shuffle(&mut self.rng),
            1 => written.insert(
                0,
                r#""\u005fmeta": "overridden""#.to_owned()
                    + if members.contains_key("_meta") { "" } else { r#", "_meta": {}"# },
            ),
            2 => {
                return document
                    .to_string()
                    .replace('é', "\\u00E9")
                    .replace("\"id\"", "\"\\u0069d\"");
            }
            _ => return document.to_string(),
        }
        format!(" {{ {} }} ", written.join(" , "))
    }
}
