//! The shapes in which lambdas keep state.

use rand::prelude::*;
use serde_json::json;

use super::{Expectation, Writer};

impl Writer {
    fn owners(&mut self, miss: u32) -> String {
        self.expect_if(miss == 1, Expectation::OnSqlite);
        self.expect_if(miss == 3, Expectation::NotRecognised("`o` mirrors"));
        let (key, name) = (
            self.pick(&["INTEGER", "INT NOT NULL", "TEXT", ""]),
            ["TEXT", "TEXT UNIQUE", "TEXT CHECK (name != 'Two')"][miss.min(2) as usize],
        );
        let guard = self.pick(&["", "", "$_meta$op != 'd'", "$name IS NOT NULL"]);
        match miss {
            0 => self.overwritten(
                "o",
                &[("id", key, "$id"), ("name", name, "$name"), ("region", "TEXT", "$region")],
                guard,
            ),
            1 | 2 => format!(
                "INSERT OR IGNORE {};",
                self.table(
                    "o",
                    &[("id", key, "$id"), ("name", name, "$name"), ("region", "TEXT", "$region")],
                    guard
                )
            ),
            _ => self.overwritten(
                "o",
                &[
                    ("id", key, "length($region) % 3 + 1"),
                    ("name", "TEXT", "$name"),
                    ("region", "TEXT", "$region"),
                ],
                "$region NOTNULL AND length($region) % 3 + 1 IS NOT NULL",
            ),
        }
    }

    fn regions(&mut self, merges_keys: bool) -> String {
        self.expect_if(merges_keys, Expectation::NotRecognised("`r` mirrors"));
        let key = if merges_keys {
            self.pick(&["TEXT COLLATE NOCASE", "NUMERIC"])
        } else {
            self.pick(&["TEXT", "TEXT NOT NULL", ""])
        };
        self.overwritten(
            "r",
            &[("code", key, "$code"), ("rate", "INTEGER", "$rate"), ("title", "", "$title")],
            "",
        )
    }

    fn lookup_query(&mut self) -> String {
        self.pick(&[
            "SELECT $id, o.name FROM o WHERE o.id = $owner;",
            "SELECT $id, (SELECT name FROM o WHERE $owner = id) AS name;",
            "SELECT $id, name, rate FROM (SELECT $owner AS owner) AS me LEFT JOIN o ON o.id = \
             me.owner LEFT JOIN r ON r.code = o.region;",
            "SELECT $id, name, $n * rate AS cost FROM o JOIN r ON code = region WHERE id = $owner AND rate != 3;",
            "SELECT $id, x.name, r.title FROM r, o AS x WHERE x.id = $owner AND x.region = r.code;",
            "SELECT $id, EXISTS (SELECT 1 FROM o WHERE id = $owner AND name > 'p') AS found, \
             $owner IN (SELECT id FROM o) AS known;",
            "WITH mine AS (SELECT * FROM o WHERE id = $owner) SELECT $id, (SELECT rate FROM r \
             WHERE code = mine.region) AS rate FROM mine;",
            "SELECT $id, count(*) AS owners, max(name) AS last FROM o WHERE id <= $n;",
            "SELECT $id, (SELECT count(*) FROM o WHERE region = r.code) AS neighbours FROM o \
             JOIN r ON r.code = o.region WHERE o.id = $owner;",
            "SELECT $id WHERE $owner NOT IN (SELECT id FROM o WHERE region = 'north');",
        ])
        .into()
    }

    pub fn lookup(&mut self) {
        let miss = self.miss(4);
        let (owners, regions, query) =
            (self.owners(miss % 4), self.regions(miss == 4), self.lookup_query());
        // A dimension that publishes is no loader, so it is read as of each trigger.
        let publishes = if self.chance(0.3) { "SELECT -$id AS id, $name;" } else { "" };
        let priority = u8::from(self.chance(0.2));
        self.transform("owners", &[owners, publishes.into()])["priority"] = priority.into();
        self.transform("regions", &[regions]);
        let (source, priority) =
            (self.pick(&["items", "items", "events"]), u8::from(self.chance(0.1)));
        self.transform(source, &[query])["priority"] = priority.into();
    }

    pub fn versioned(&mut self) {
        let miss = self.miss(4);
        let (owners, regions, query) =
            (self.owners(miss % 4), self.regions(miss == 4), self.lookup_query());
        let delete =
            if self.chance(0.6) { "DELETE FROM o WHERE id = $id AND $_meta$op = 'd';" } else { "" };
        let regions =
            regions.replacen("$rate", "coalesce($rate, 0)", usize::from(self.chance(0.5)));
        self.transform("owners", &[owners, delete.into()]);
        self.transform("regions", &[regions]);
        self.history = vec!["owners0".into(), "regions1".into()];
        self.history.truncate(self.rng.random_range(1..3));
        let source = self.pick(&["items", "events"]);
        self.transform(source, &[query]);
    }

    pub fn join(&mut self) {
        let miss = self.miss(4);
        let wide = self.chance(0.6);
        self.expect_if(miss != 0, Expectation::NotRecognised("sides of one inner join"));
        let guard = self.pick(&["", "$n > 0", "$owner IS NOT NULL"]);
        let items = self.overwritten(
            "i",
            &[
                ("id", "INTEGER", "$id"),
                ("owner", "INTEGER", "$owner"),
                ("n", "", "$n"),
                ("doc", "JSON", "json($flow_document)"),
            ],
            guard,
        );
        let owners = self.overwritten(
            "o",
            &[("id", "INTEGER", "$id"), ("name", "TEXT", "$name"), ("region", "TEXT", "$region")],
            "",
        );
        let regions = self.regions(miss == 3);
        let from = match (wide, self.rng.random_range(0..4)) {
            (false, 0) => "i LEFT JOIN o ON o.id = i.owner WHERE true",
            (false, 1) => "o, i WHERE i.owner = o.id",
            (false, _) => "i JOIN o ON o.id = i.owner WHERE true",
            (true, 0) => {
                "i LEFT JOIN o ON o.id = i.owner LEFT JOIN r ON r.code = o.region WHERE true"
            }
            (true, 1) => "r, i, o WHERE o.id = i.owner AND o.region = r.code",
            (true, _) => "i JOIN o ON o.id = i.owner JOIN r ON r.code = o.region WHERE i.n != 4",
        };
        let rate = if wide { "r.rate" } else { "0" };
        let outputs = match self.rng.random_range(0..4) {
            0 => format!("json_patch(i.doc, json_object('name', o.name, 'rate', {rate})) AS json"),
            1 => {
                self.reduce = json!({"total": "sum"});
                format!("coalesce(o.id, 0) AS id, i.n * coalesce({rate}, 1) AS total")
            }
            _ => format!("i.id AS id, o.name AS name, i.n * {rate} AS cost"),
        };
        let select = |own: &str| format!("SELECT {outputs} FROM {from} AND {own};");
        let by_owner = match miss {
            1 => String::new(),
            2 => select("o.id = $id AND i.n > 1"),
            _ => select(self.pick(&["o.id = $id", "i.owner = $id"])),
        };
        self.transform("items", &[items, select("i.id = $id")]);
        self.transform("owners", &if miss == 4 { [by_owner, owners] } else { [owners, by_owner] });
        if wide {
            self.transform("regions", &[regions, select("r.code = $code")]);
        }
        self.transforms.shuffle(&mut self.rng);
    }

    pub fn accumulator(&mut self) {
        let miss = self.miss(3);
        self.expect_if(miss > 1, Expectation::NotRecognised("grouped aggregate"));
        let source = if miss == 1 { "items" } else { self.pick(&["items", "items", "events"]) };
        let key = if miss == 2 {
            self.pick(&["TEXT COLLATE NOCASE", "NUMERIC"])
        } else {
            self.pick(&["TEXT", "TEXT NOT NULL"])
        };
        let term = if miss == 1 {
            "$owner"
        } else if source == "items" {
            self.pick(&["$n", "$n * 0.25", "$price"])
        } else {
            "$n"
        };
        let (guard, declared) = (
            self.pick(&["", "$n > 0"]),
            if miss == 1 { "INTEGER" } else { self.pick(&["INTEGER NOT NULL", "REAL", ""]) },
        );
        let start = self.pick(&["1", "0"]);
        let columns = [
            ("grp", key, "$grp"),
            ("docs", "INTEGER", start),
            ("total", declared, term),
            ("most", "INTEGER", "$n"),
            ("first", "", "$id"),
            ("last", "", "$id"),
        ];
        let insert = self.table("a", &columns, guard);
        let add = if self.chance(0.5) {
            "total + excluded.total".to_owned()
        } else {
            format!("{term} + a.total")
        };
        let (extreme, only) = (
            self.pick(&["max(most, excluded.most)", "min($n, most)"]),
            if miss == 3 { " WHERE total < 9" } else { "" },
        );
        let upsert = format!(
            "INSERT {insert} ON CONFLICT DO UPDATE SET docs = docs + 1, total = {add}, most = \
             {extreme}, last = $id{only}"
        );
        // Keyed by the group, only the last total survives. Keyed by the document, each one does.
        self.key = self.pick(&["grp", "id"]);
        let outputs = format!(
            "$id, {}, docs, total, most, first, last",
            if miss == 2 { "$grp" } else { self.pick(&["grp", "$grp"]) }
        );
        let select = format!(
            "SELECT {outputs} FROM a WHERE grp = $grp{};",
            if guard.is_empty() || self.chance(0.2) {
                String::new()
            } else {
                format!(" AND {guard}")
            }
        );
        let statements = match self.rng.random_range(0..4) {
            0 => [format!("{upsert} RETURNING {outputs};"), String::new()],
            1 => [select, format!("{upsert};")],
            _ => [format!("{upsert};"), select],
        };
        self.transform(source, &statements);
    }

    pub fn window(&mut self) {
        let miss = self.miss(3);
        let (source, guard) =
            (self.pick(&["items", "items", "events"]), self.pick(&["", "$n != 2"]));
        self.expect_if(miss != 0, Expectation::NotRecognised("sliding window"));
        let key = if miss == 3 { "$id % 3 + 0 * $n" } else { "$id" };
        let insert = self.table(
            "w",
            &[("id", "INT", key), ("grp", "TEXT", "$grp"), ("n", "INTEGER NOT NULL", "$n")],
            guard,
        );
        let insert = format!(
            "INSERT {} {insert};",
            if miss == 3 { "OR REPLACE" } else { self.pick(&["", "OR IGNORE"]) }
        );
        let query = self.pick(&[
            "SELECT $id, count(*) AS docs, sum(n) AS total FROM w WHERE grp = $grp;",
            "WITH s AS (SELECT count(*) AS docs, coalesce(avg(n), 0) AS mean FROM w WHERE $grp = \
             grp) SELECT $id, s.*, docs > 2 AS busy FROM s;",
            "SELECT $id, min(n) AS least, max(n) AS most, total(n) AS total FROM w WHERE grp = $grp AND n > 0;",
            "SELECT $id, (SELECT count(*) FROM w) AS everyone, (SELECT count(*) FROM w WHERE grp \
             = $grp AND n > $n) AS larger;",
            "SELECT $id, id AS leader FROM w WHERE grp = $grp ORDER BY n DESC, id LIMIT 1;",
            "SELECT $id WHERE NOT EXISTS (SELECT 1 FROM w WHERE grp = $grp AND n = $n AND id != $id);",
        ]);
        let statements = self.either_order(
            insert,
            query.replace("ORDER BY n DESC, id", "AND id NOTNULL ORDER BY n DESC, id"),
        );
        let delete = ["id = $id", "grp = $grp", "id = $n", "id = $id % 3"][miss as usize];
        let (delete, delay) = (
            format!("DELETE FROM w WHERE {delete}{};", self.pick(&["", "", " AND n < 5"])),
            self.pick(&["1h", "3h", "10h"]),
        );
        self.transform(source, &statements);
        self.transform(source, &[delete])["readDelay"] = delay.into();
        self.transforms.shuffle(&mut self.rng);
    }

    pub fn first_row(&mut self) {
        let miss = self.miss(3);
        self.expect_if(miss == 3, Expectation::OnSqlite);
        let key = [self.pick(&["TEXT", "TEXT NOT NULL"]), "TEXT COLLATE NOCASE", "NUMERIC", "TEXT"]
            [miss as usize];
        let columns = [
            ("grp", key, "$grp"),
            (
                "id",
                if miss == 3 { "INTEGER UNIQUE" } else { "INTEGER" },
                if miss == 3 { "$n" } else { "$id" },
            ),
        ];
        let form = self.rng.random_range(0..4);
        let insert = self.table(
            "f",
            &columns,
            if form == 0 && miss != 3 {
                "NOT EXISTS (SELECT 1 FROM f WHERE grp = $grp)"
            } else {
                ""
            },
        );
        let statements = match form {
            0 => [
                format!("INSERT OR IGNORE {insert};"),
                "SELECT $id, id AS first FROM f WHERE grp = $grp;".into(),
            ],
            1 => [
                format!("INSERT {insert} ON CONFLICT DO NOTHING RETURNING $id, grp;"),
                String::new(),
            ],
            2 => [
                "SELECT $id, $grp WHERE NOT EXISTS (SELECT 1 FROM f WHERE grp = $grp);".into(),
                format!("INSERT OR IGNORE {insert};"),
            ],
            _ => self.either_order(
                format!("INSERT OR IGNORE {insert};"),
                "SELECT $id, (SELECT id FROM f WHERE grp = $grp) AS first;".into(),
            ),
        };
        let source = self.pick(&["items", "items", "events"]);
        self.transform(source, &statements);
    }

    /// Queries over all the earlier rows of the source itself.
    pub fn query(&mut self) {
        let insert = self.table(
            "h",
            &[
                ("id", "INTEGER", "$id"),
                ("grp", "TEXT", "$grp"),
                ("n", "INTEGER", "$n"),
                ("owner", "INTEGER", "$owner"),
            ],
            "",
        );
        let miss = self.miss(3);
        self.expect_if(miss == 1, Expectation::OnSqlite);
        let query = match miss {
            0 => self.pick(&[
                "SELECT $id, count(*) AS docs, sum(n) AS total, count(owner) FILTER (WHERE n > \
                 1) AS owned FROM h WHERE grp = $grp;",
                "SELECT $id, (SELECT n FROM h WHERE grp = $grp ORDER BY n, id DESC LIMIT 1 OFFSET 1) AS second;",
                "SELECT $id, json_group_array(id) AS ids FROM (SELECT id FROM h WHERE grp = $grp \
                 ORDER BY n DESC, id LIMIT 3);",
                "SELECT $id, count(*) AS owners, max(docs) AS most FROM (SELECT owner, count(*) \
                 AS docs FROM h WHERE grp = $grp GROUP BY owner);",
                "SELECT $id * 100 + id AS id, n FROM h WHERE owner = $owner AND n < $n;",
                "SELECT $id, count(DISTINCT owner) AS owners, group_concat(n, '' ORDER BY id) AS \
                 all_n FROM h WHERE grp = $grp;",
                "SELECT $id, $n IN (SELECT n FROM h WHERE grp = $grp AND id != $id) AS repeated;",
                "SELECT $id, (SELECT sum(n) FROM h WHERE owner = other.owner) AS total FROM h AS \
                 other WHERE other.id = $n;",
                "SELECT $id, h.n FROM json_each(json_array($n, $owner)) AS wanted JOIN h ON h.id \
                 = wanted.value WHERE wanted.key = 0 AND h.id = $n;",
                "SELECT $id, json_group_array(json_array(id, n, owner)) AS rows FROM h WHERE grp = $grp;",
            ]),
            1 => "SELECT $id, group_concat(n) AS all_n FROM h WHERE n > $n OR grp = $grp;",
            2 => "SELECT $id, n FROM h WHERE n > 1 LIMIT 1;",
            _ => "SELECT $id, n, owner FROM h WHERE grp = $grp;",
        };
        let statements = self.either_order(format!("INSERT {insert};"), query.into());
        self.transform("items", &statements);
    }

    /// Several transforms write parts of one row.
    pub fn shared_row(&mut self) {
        let miss = self.miss(3);
        self.expect_if(miss != 0, Expectation::OnSqlite);
        self.migrations.push(
            "CREATE TABLE s (id INTEGER PRIMARY KEY, name TEXT, total INTEGER NOT NULL DEFAULT \
             0, seen JSON DEFAULT '[]');"
                .into(),
        );
        let select = |key: &str| format!("SELECT id, name, total, seen FROM s WHERE id = {key};");
        let set = "total = total + $n, seen = json_insert(seen, '$[#]', $id)";
        let add = match (miss, self.chance(0.5)) {
            (1, _) => "UPDATE s SET total = total + $n WHERE id = $owner AND total < 9; \
                SELECT -$id AS id, changes() AS taken;"
                .to_owned(),
            (2, _) => format!("UPDATE s SET {set} WHERE id <= $owner;"),
            (3, _) => format!(
                "UPDATE s SET {set} WHERE id = $owner AND total <= (SELECT min(total) FROM s);"
            ),
            (_, true) => format!("UPDATE s SET {set} WHERE id = $owner;"),
            (_, false) => format!(
                "INSERT INTO s (id, total) SELECT $owner, $n WHERE $owner IS NOT NULL ON \
                 CONFLICT DO UPDATE SET {set};"
            ),
        };
        let (source, delayed) = (self.pick(&["items", "events"]), self.chance(0.2));
        self.transform(
            "owners",
            &[
                "INSERT INTO s (id, name) VALUES ($id, $name) ON CONFLICT (id) DO UPDATE SET \
                 name = $name;"
                    .into(),
                select("$id"),
            ],
        );
        self.transform(source, &[add, select("$owner")]);
        if delayed {
            self.transform(
                source,
                &["UPDATE s SET total = total - $n WHERE id = $owner;".into()],
            )["readDelay"] = "4h".into();
        }
    }
}
