//! The shapes in which migrations do more than make plain tables.

use super::{Expectation, Writer};

impl Writer {
    /// A table that starts with rows, and that lambdas may go on to write.
    pub fn seeded(&mut self) {
        let miss = self.miss(3);
        self.expect_if(miss == 1, Expectation::OnSqlite);
        let (key, ending) = (
            self.pick(&["TEXT", "TEXT NOT NULL", "TEXT COLLATE NOCASE"]),
            self.pick(&["", "", " WITHOUT ROWID"]),
        );
        let rows = self.pick(&[
            "('red', 3, 'x'), ('blue', 1, 2.5), ('Green', '7', NULL)",
            "('blue', 2, x'41')",
            "('red', 1.5, 1), ('black', 4, 1)",
        ]);
        self.migrations.push(format!("CREATE TABLE s (k {key} PRIMARY KEY, total INTEGER, note){ending}; INSERT INTO s VALUES {rows};"));
        self.migrations.push(match miss {
            1 => "UPDATE s SET total = total + random() * 0;".into(),
            2 => "DELETE FROM s WHERE k = 'red'; INSERT INTO s VALUES ('red', 9, 9);".into(),
            _ => "CREATE TABLE bands AS SELECT 0 AS low, 2 AS high, 'few' AS band UNION ALL VALUES (2, 9, 'many'), (1, 3, 'some');".to_owned(),
        });
        let write = self.pick(&[
            "",
            "",
            "UPDATE s SET total = total + $n WHERE k = $grp;",
            "INSERT INTO s VALUES ($grp, $n, $id) ON CONFLICT DO UPDATE SET total = total + $n;",
            "INSERT OR IGNORE INTO s VALUES ($grp, $n, $id);",
            "REPLACE INTO s VALUES ($grp, $n, $id);",
            "DELETE FROM s WHERE k = $grp AND $n = 1;",
        ]);
        let read = match miss {
            0 if self.chance(0.3) => self.pick(&[
                "SELECT $id, group_concat(band) AS bands FROM bands WHERE $n >= low AND $n < high;",
                "SELECT $id, band, total FROM bands LEFT JOIN s ON k = $grp WHERE low = $n;",
            ]),
            3 => "SELECT $id, group_concat(k) AS all_k FROM s;",
            _ => self.pick(&[
                "SELECT $id, k, total, typeof(note) AS note FROM s WHERE k = $grp;",
                "SELECT $id, count(*) AS rows, sum(total) AS total FROM s;",
                "SELECT $id, (SELECT k FROM s WHERE total >= $n ORDER BY total, k LIMIT 1) AS least;",
                "SELECT $id, $grp IN (SELECT k FROM s) AS known;",
            ]),
        };
        let (source, statements) =
            (self.pick(&["items", "events"]), self.either_order(write.into(), read.into()));
        self.transform(source, &statements);
        if self.chance(0.25) {
            self.migrations.push(
                "CREATE TABLE counter (total INTEGER); INSERT INTO counter VALUES (100);".into(),
            );
            self.transform(
                "events",
                &["UPDATE counter SET total = total + $n; SELECT -$id AS id, total FROM counter;"
                    .into()],
            );
        }
    }

    /// CHECK and STRICT. Most are met by every row, or skip the others, so that most runs go on.
    pub fn constrained(&mut self) {
        let fails = self.near_miss && self.chance(0.3);
        let verb = if fails { self.pick(&["INSERT", "REPLACE"]) } else { "INSERT OR IGNORE" };
        let check = self.pick(&[
            "",
            " CHECK (n != 3)",
            " CONSTRAINT small CHECK (n < 4 OR owner > 1)",
            " CHECK (owner > 1) CHECK (n >= 0)",
        ]);
        let (owner, strict) = match self.chance(0.5) {
            true => (self.pick(&["INT", "ANY", "TEXT", "REAL"]), " STRICT"),
            false => ("", ""),
        };
        let value = if fails {
            self.pick(&["$owner", "iif($n = 4, $grp, $owner)", "$x"])
        } else {
            self.pick(&["$owner", "'' || $owner"])
        };
        let (key, rest) = match self.chance(0.5) {
            true => ("$id", self.pick(&["", " PRIMARY KEY"])),
            false => ("length($grp)", " PRIMARY KEY"),
        };
        self.migrations.push(format!(
            "CREATE TABLE c (k INT{rest}, owner {owner}, n INTEGER{check}){strict};"
        ));
        let upsert = match (rest, fails) {
            ("", _) => "",
            (_, true) => self.pick(&[
                " ON CONFLICT DO NOTHING",
                " ON CONFLICT DO UPDATE SET n = n + $n, owner = excluded.owner",
            ]),
            _ => self.pick(&["", " ON CONFLICT DO UPDATE SET n = min(n, 0)"]),
        };
        let read = self.pick(&[
            "SELECT $id, n, owner FROM c WHERE k = {key};",
            "SELECT $id, count(*) AS rows, sum(n) AS total FROM c;",
            "SELECT $id;",
        ]);
        let insert = format!("{verb} INTO c VALUES ({key}, {value}, $n){upsert};");
        let statements = self.either_order(insert, read.replace("{key}", key));
        self.transform("items", &statements);
    }

    /// SQL views, and the parts of SELECT that need several passes over the rows.
    pub fn compound_query(&mut self) {
        let columns = [
            ("id", "INTEGER", "$id"),
            ("grp", "TEXT", "$grp"),
            ("n", "INTEGER", "$n"),
            ("owner", "INTEGER", "$owner"),
        ];
        let insert = self.table("h", &columns, "");
        let load =
            self.overwritten("o", &[("id", "INTEGER", "$id"), ("name", "TEXT", "$name")], "");
        self.migrations.push(
            "CREATE VIEW totals (colour, total) AS SELECT grp, sum(n) FROM h GROUP BY grp; \
             CREATE VIEW owned AS SELECT h.id, n, name FROM h LEFT JOIN o ON o.id = owner; \
             CREATE VIEW large AS SELECT * FROM totals WHERE total > 4; \
             CREATE TABLE fixed (k INTEGER, rate INTEGER); INSERT INTO fixed VALUES (1, 0), (2, 3), (2, 3);"
                .into(),
        );
        let query = match self.near_miss {
            false => self.pick(&[
                "SELECT $id, total FROM totals WHERE colour = $grp;",
                "SELECT $id, n, name FROM owned WHERE id = $id;",
                "SELECT $id, count(*) AS colours, $grp IN (SELECT colour FROM large) AS own FROM large;",
                "SELECT $id, count(*) AS rows FROM (SELECT n FROM h WHERE grp = $grp UNION SELECT id FROM o);",
                "SELECT $id, min(n) AS least FROM (SELECT n FROM h WHERE grp = $grp EXCEPT SELECT owner FROM h);",
                "SELECT $id, sum(id) AS shared FROM (SELECT id FROM o INTERSECT SELECT owner FROM h WHERE n >= $n);",
                "SELECT $id, count(*) AS rows, count(name) AS named, count(h.id) AS own FROM h FULL JOIN o ON o.id = owner AND grp = $grp;",
                "SELECT $id, count(*) AS idle FROM h RIGHT JOIN o ON o.id = owner WHERE h.id IS NULL;",
                "SELECT $id, place FROM (SELECT id, rank() OVER (ORDER BY n DESC) AS place FROM h WHERE grp = $grp) WHERE id = $id;",
                "SELECT $id, sum(total * id) AS weighted, sum(step) AS steps FROM (SELECT id, sum(n) OVER (w ROWS 1 PRECEDING) AS total, \
                 n - lag(n) OVER w AS step FROM h WINDOW w AS (PARTITION BY grp ORDER BY id));",
                "WITH RECURSIVE up (k) AS (SELECT $owner UNION SELECT owner FROM h JOIN up ON id = k) \
                 SELECT k AS id, $id AS below FROM up WHERE k NOTNULL;",
                "SELECT $id, (SELECT count(*) FROM h JOIN o ON o.id = owner AND name > grp) AS pairs WHERE $n > 0;",
                "SELECT $id, count(*) AS rows FROM h, (SELECT id FROM o UNION SELECT rate FROM fixed JOIN o ON o.id = fixed.k) AS known WHERE n = known.id;",
                "SELECT id, dense_rank() OVER (ORDER BY n) AS place, $id AS seen_by FROM h WHERE grp = $grp;",
                "WITH RECURSIVE up (k) AS (SELECT 0 UNION ALL SELECT k + 1 FROM up WHERE k < $n) SELECT $id, sum(k) AS total FROM up;",
                "WITH RECURSIVE up (k) AS (SELECT $owner UNION SELECT owner FROM h JOIN up ON id = k) SELECT $id, count(k) AS above FROM up;",
            ]),
            true => self.pick(&[
                "SELECT $id, group_concat(n) AS all_n FROM (SELECT n FROM h WHERE n > $n UNION SELECT name FROM o);",
                "SELECT $id, place FROM (SELECT id, row_number() OVER (ORDER BY n) AS place FROM h) WHERE id = $id;",
                "SELECT $id, name FROM owned WHERE n = $n LIMIT 1;",
                "SELECT n AS id, rank() OVER (ORDER BY id) AS place FROM h WHERE grp = $grp;",
                "SELECT $id, count(*) AS rows FROM (SELECT '2' AS k UNION ALL SELECT n FROM h) WHERE k = 2;",
                "SELECT $id, count(*) AS rows FROM (SELECT $n AS k UNION ALL SELECT n FROM h) WHERE k = '2';",
                "WITH RECURSIVE up (k) AS (SELECT $owner UNION SELECT owner FROM h JOIN up ON id = k) SELECT $id, k FROM up;",
                "SELECT $id, sum(n) OVER (ORDER BY id ROWS 2 PRECEDING EXCLUDE CURRENT ROW) AS total FROM h WHERE grp = $grp;",
            ]),
        };
        let statements = self.either_order(format!("INSERT {insert};"), query.into());
        self.transform("owners", &[load]);
        self.transform("items", &statements);
    }
}
