//! Random queries over the collections of `catalogs/sources.flow.yaml`.
//!
//! Every relation has the integers `a` and `b` and the text `t`, so any can stand for any other. Every
//! ORDER BY ends in all three, so rows that tie are equal, and no result shows an open order.

use rand::prelude::*;

const TABLES: &[&str] = &[
    r#"SELECT id AS a, owner AS b, label AS t FROM "t/items""#,
    r#"SELECT n AS a, owner AS b, grp AS t FROM "t/items""#,
    r#"SELECT owner AS a, n AS b, kind AS t FROM "t/items" WHERE flag OR price > 1"#,
    r#"SELECT id AS a, length(name) AS b, region AS t FROM "t/owners""#,
    r#"SELECT rate AS a, rate % 3 AS b, code AS t FROM "t/regions""#,
    r#"SELECT n AS a, owner AS b, grp AS t FROM "t/events" WHERE id < 12"#,
    r#"SELECT id AS a, hits AS b, NULL AS t FROM "t/counters""#,
    r#"SELECT i.id AS a, i.n AS b, e.value AS t FROM "t/items" AS i, json_each(i.tags) AS e WHERE i.id < 6"#,
    r#"SELECT o.id AS a, rate AS b, name AS t FROM "t/owners" AS o LEFT JOIN "t/regions" ON code = region"#,
    "SELECT column1 AS a, column2 AS b, column3 AS t FROM (VALUES (1, 2, 'a'), (3, NULL, 'north'), (1, 2, 'a'))",
];

pub struct Queries {
    rng: StdRng,
    names: usize,
    /// The views that a query may read.
    views: Vec<String>,
}

impl Queries {
    pub fn new(seed: u64, views: &[String]) -> Queries {
        Queries { rng: StdRng::seed_from_u64(seed), names: 0, views: views.to_vec() }
    }

    fn pick(&mut self, options: &[&'static str]) -> &'static str {
        options[self.rng.random_range(0..options.len())]
    }

    fn below(&mut self, limit: usize) -> usize {
        self.rng.random_range(0..limit)
    }

    /// A relation for a FROM, and its name.
    fn item(&mut self, depth: usize) -> (String, String) {
        self.names += 1;
        let name = format!("r{}", self.names);
        (format!("({}) AS {name}", self.relation(depth)), name)
    }

    fn column(&mut self, of: &str) -> String {
        format!("{of}.{}", self.pick(&["a", "b"]))
    }

    fn integer(&mut self, of: &str) -> String {
        let (one, other, number) = (self.column(of), self.column(of), self.below(4));
        match self.below(10) {
            0 => format!("{one} + {number}"),
            1 => format!("{one} % 3"),
            2 => format!("coalesce({one}, {other}, {number})"),
            3 => format!("CASE WHEN {of}.t > 'b' THEN {one} ELSE {other} - 1 END"),
            _ => one,
        }
    }

    fn test(&mut self, of: &str) -> String {
        let (value, number) = (self.integer(of), self.below(5));
        match self.below(6) {
            0 => format!("{value} IS NOT NULL"),
            1 => format!("{of}.t {} 'b'", self.pick(&["<", ">=", "<>"])),
            2 => format!("({value} IN (1, 2, {number}) OR {of}.t IS NULL)"),
            _ => format!("{value} {} {number}", self.pick(&["<", "<=", ">", "<>"])),
        }
    }

    /// A condition on two relations.
    fn link(&mut self, outer: &str, inner: &str) -> String {
        let (left, right) = (self.integer(outer), self.integer(inner));
        let (other_left, other_right) = (self.column(outer), self.column(inner));
        let operator = self.pick(&["<", "<=", ">", ">=", "<>"]);
        match self.below(14) {
            0 => format!("{outer}.t = {inner}.t"),
            1 => format!("{left} IS {right}"),
            2 => format!("{left} {operator} {right}"),
            3 => format!("{left} BETWEEN {right} - 1 AND {other_right}"),
            4 | 5 => format!("{left} = {right} AND {other_left} {operator} {other_right}"),
            6 => format!("({left} = {right} OR {outer}.t = {inner}.t)"),
            7 => format!("{left} = {right} AND {}", self.test(outer)),
            8 => format!("{left} = {right} AND {}", self.test(inner)),
            9 => format!(
                "{outer}.t = {inner}.t AND {right} > {left} - 2 AND {right} <= {other_left}"
            ),
            10 => format!(
                "({left} = {right} AND {} OR {left} = {right} AND {})",
                self.test(outer),
                self.test(inner)
            ),
            _ => format!("{left} = {right}"),
        }
    }

    fn order(&mut self, of: &str) -> String {
        let (first, direction) =
            (self.integer(of), self.pick(&["", " DESC", " NULLS LAST", " DESC NULLS FIRST"]));
        format!("{first}{direction}, {of}.t, {of}.a DESC, {of}.b")
    }

    fn total(&mut self, of: &str, may_be_distinct: bool) -> String {
        let distinct = if may_be_distinct { self.pick(&["", "", "DISTINCT "]) } else { "" };
        let call = match self.pick(&["*", "count", "sum", "sum", "min", "max"]) {
            "*" => "count(*)".to_owned(),
            name => format!("{name}({distinct}{})", self.integer(of)),
        };
        if self.below(4) == 0 { format!("{call} FILTER (WHERE {})", self.test(of)) } else { call }
    }

    /// The FROM and the WHERE of a subquery, which may use `outer`, and the name of its relation.
    fn correlated(&mut self, outer: &str, depth: usize) -> (String, String) {
        let (item, inner) = self.item(depth);
        let condition = match self.below(8) {
            0 | 1 => self.test(&inner),
            2 => format!("{} AND {}", self.link(outer, &inner), self.predicate(&inner, 0)),
            _ => self.link(outer, &inner),
        };
        (format!("FROM {item} WHERE {condition}"), inner)
    }

    fn predicate(&mut self, outer: &str, depth: usize) -> String {
        let ((rest, inner), not) = (self.correlated(outer, depth), self.pick(&["", "NOT "]));
        match self.below(7) {
            0..3 => format!("{not}EXISTS (SELECT 1 {rest})"),
            3 | 4 => {
                format!("{} {not}IN (SELECT {} {rest})", self.integer(outer), self.integer(&inner))
            }
            5 => format!("({outer}.a, {outer}.t) {not}IN (SELECT {inner}.b, {inner}.t {rest})"),
            _ => format!("{} >= (SELECT {} {rest})", self.integer(outer), self.total(&inner, true)),
        }
    }

    fn scalar(&mut self, outer: &str, depth: usize) -> String {
        let (rest, inner) = self.correlated(outer, depth);
        let (value, order) = (self.integer(&inner), self.order(&inner));
        match self.below(10) {
            0 => self.predicate(outer, depth),
            1 => format!("(SELECT {value} {rest} ORDER BY {order})"),
            2 => format!("(SELECT {value} + {outer}.a {rest} ORDER BY {order} LIMIT 1 OFFSET 1)"),
            3 => format!(
                "(SELECT sum(v) FROM (SELECT {value} AS v {rest} ORDER BY {order} LIMIT 2))"
            ),
            4 => format!("(SELECT count(*) FROM (SELECT {value} {rest} UNION SELECT {outer}.b))"),
            5 => format!(
                "(SELECT {} {rest} GROUP BY {inner}.t ORDER BY 1 DESC)",
                self.total(&inner, true)
            ),
            6 => {
                format!("(SELECT max(v) FROM (SELECT rank() OVER (ORDER BY {value}) AS v {rest}))")
            }
            _ => format!("(SELECT {} {rest})", self.total(&inner, true)),
        }
    }

    fn frame(&mut self, units: &str) -> String {
        const BOUNDS: [&str; 7] = [
            "UNBOUNDED PRECEDING",
            "3 PRECEDING",
            "1 PRECEDING",
            "CURRENT ROW",
            "1 FOLLOWING",
            "2 FOLLOWING",
            "UNBOUNDED FOLLOWING",
        ];
        let start = self.below(6);
        format!(
            "{units} BETWEEN {} AND {}",
            BOUNDS[start],
            BOUNDS[self.rng.random_range(start.max(1)..7)]
        )
    }

    fn window(&mut self, of: &str) -> String {
        let partition = [
            String::new(),
            format!("PARTITION BY {of}.t"),
            format!("PARTITION BY {}", self.integer(of)),
        ][self.below(3)]
        .clone();
        let whole_order = format!("{partition} ORDER BY {}", self.order(of));
        let peers = format!(
            "{partition} ORDER BY {}{}",
            self.integer(of),
            self.pick(&["", " DESC", " NULLS LAST"])
        );
        let (value, total, rows) = (self.integer(of), self.total(of, false), self.frame("ROWS"));
        match self.below(12) {
            0 => format!("{} OVER ({whole_order})", self.pick(&["row_number()", "ntile(3)"])),
            1 => format!("{} OVER ({peers})", self.pick(&["rank()", "dense_rank()"])),
            2 => format!(
                "CAST(100 * {} OVER ({peers}) AS INTEGER)",
                self.pick(&["percent_rank()", "cume_dist()"])
            ),
            3 => format!(
                "{}({value}{}) OVER ({whole_order})",
                self.pick(&["lag", "lead"]),
                self.pick(&["", ", 2", ", 1, -1"])
            ),
            4 => format!(
                "{}({value}) OVER ({whole_order} {rows})",
                self.pick(&["first_value", "last_value"])
            ),
            5 => format!("nth_value({value}, 2) OVER ({whole_order} {rows})"),
            6 => format!("{total} OVER ({partition})"),
            7 => format!("{total} OVER ({peers})"),
            8 => format!("{total} OVER ({peers} {})", self.frame("RANGE")),
            9 => format!("{total} OVER ({peers} {})", self.frame("GROUPS")),
            10 => {
                format!("unicode(substr(json_group_array({value}) OVER ({whole_order} {rows}), 4))")
            }
            _ => format!("{total} OVER ({whole_order} {rows})"),
        }
    }

    fn join(&mut self, depth: usize) -> String {
        let ((first, x), (second, y)) = (self.item(depth), self.item(0));
        let kinds = ["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"];
        let (kind, link) = (self.pick(&kinds), self.link(&x, &y));
        match self.below(6) {
            0 => format!(
                "SELECT CAST(a AS INTEGER) AS a, {y}.b, {x}.t FROM {first} {} {second} USING (a)",
                self.pick(&kinds[..5])
            ),
            1 => {
                let (third, z) = self.item(0);
                let (other_kind, other_link) = (self.pick(&kinds), self.link(&y, &z));
                format!(
                    "SELECT {x}.a, {z}.b, {y}.t FROM {first} {kind} {second} ON {link} {other_kind} {third} ON {other_link}"
                )
            }
            2 => {
                let (third, z) = self.item(0);
                let (other_kind, other_link) = (self.pick(&kinds[..4]), self.link(&y, &z));
                format!(
                    "SELECT {z}.a, {x}.b, {y}.t FROM {first} {kind} ({second} {other_kind} {third} ON {other_link}) ON {link}"
                )
            }
            3 => format!(
                "SELECT {x}.a, {y}.b, {y}.t FROM {first} {kind} {second} ON {link} WHERE {}",
                self.test(&y)
            ),
            _ => format!("SELECT {x}.a, {y}.b, {x}.t FROM {first} {kind} {second} ON {link}"),
        }
    }

    fn recursion(&mut self, depth: usize) -> String {
        let (start, (item, edge)) = (self.relation(depth), self.item(0));
        let (name, kind) = (format!("walk_{edge}"), self.pick(&["JOIN", "JOIN", "LEFT JOIN"]));
        let step = match self.below(5) {
            0 => format!(
                "UNION SELECT {edge}.b, {name}.b, {name}.t, 0 FROM {name} {kind} {item} ON {edge}.a = {name}.a"
            ),
            1 => format!(
                "UNION SELECT {edge}.a, {edge}.b, {name}.t, 0 FROM {item}, {name} WHERE {}",
                self.link(&name, &edge)
            ),
            2 => format!(
                "UNION ALL SELECT a + 1, b, t, depth + 1 FROM {name} WHERE depth < 2 AND a < 5"
            ),
            3 => format!(
                "UNION SELECT a - 1, b, t, 0 FROM {name} WHERE a IN (SELECT {edge}.b FROM {item} WHERE {edge}.b < 9)"
            ),
            _ => format!(
                "UNION ALL SELECT {edge}.b, depth, {edge}.t, depth + 1 FROM {name} {kind} {item} ON {edge}.a = {name}.a WHERE depth < 2"
            ),
        };
        format!(
            "WITH RECURSIVE {name} (a, b, t, depth) AS (SELECT a, b, t, 0 FROM ({start}) {step}) SELECT a, b, t FROM {name}"
        )
    }

    /// A query whose operators nest `depth` deep.
    pub fn relation(&mut self, depth: usize) -> String {
        let Some(inner) = depth.checked_sub(1) else {
            let view =
                self.views.choose(&mut self.rng).filter(|_| self.rng.random_bool(0.08)).cloned();
            return view.map_or_else(
                || self.pick(TABLES).to_owned(),
                |view| format!("SELECT a, b, t FROM {view:?} WHERE a < 4"),
            );
        };
        let form = self.below(20);
        match form {
            0..4 => return self.join(inner),
            4 => return self.recursion(inner),
            5 | 6 => {
                let operators = ["UNION", "UNION ALL", "INTERSECT", "EXCEPT"];
                let later = (0..=self.below(2))
                    .map(|_| format!(" {} {}", self.pick(&operators), self.relation(0)));
                let later = String::from_iter(later);
                return format!("SELECT * FROM ({}){later}", self.relation(inner));
            }
            _ => {}
        }
        let (item, r) = self.item(inner);
        match form {
            7..10 => format!("SELECT * FROM {item} WHERE {}", self.predicate(&r, 0)),
            10 | 11 => format!("SELECT {r}.a, {} AS b, {r}.t FROM {item}", self.scalar(&r, 0)),
            12 => format!(
                "SELECT DISTINCT {} AS a, {} AS b, {r}.t FROM {item}",
                self.integer(&r),
                self.integer(&r)
            ),
            13 => {
                let (having, total) =
                    (self.pick(&["", "HAVING count(*) > 1"]), self.total(&r, true));
                let text = [
                    format!("max({r}.t)"),
                    format!("group_concat({r}.t, '+' ORDER BY {})", self.order(&r)),
                ][self.below(2)]
                .clone();
                format!(
                    "SELECT {} AS a, {total} AS b, {text} AS t FROM {item} GROUP BY 1 {having}",
                    self.integer(&r)
                )
            }
            14 => {
                let (text, rest) = [
                    (format!("{r}.t"), format!("GROUP BY {r}.t")),
                    (format!("min({r}.t)"), String::new()),
                ][self.below(2)]
                .clone();
                format!(
                    "SELECT {} AS a, CAST(10 * avg({r}.b) AS INTEGER) AS b, {text} AS t FROM {item} {rest}",
                    self.total(&r, true)
                )
            }
            15 => format!(
                "SELECT * FROM {item} ORDER BY {} LIMIT {}",
                self.order(&r),
                self.pick(&["1", "3", "2 OFFSET 1", "-1 OFFSET 2"])
            ),
            16 => {
                let order = match self.pick(&["row_number", "rank", "dense_rank"]) {
                    "row_number" => format!(
                        "row_number() OVER (PARTITION BY {r}.t ORDER BY {})",
                        self.order(&r)
                    ),
                    rank => format!(
                        "{rank}() OVER (PARTITION BY {r}.t ORDER BY {} DESC)",
                        self.integer(&r)
                    ),
                };
                format!(
                    "SELECT * FROM (SELECT {r}.a, {order} AS b, {r}.t FROM {item}) WHERE b {}",
                    self.pick(&["= 1", "<= 2", "< 4", "= 2"])
                )
            }
            _ => format!("SELECT {r}.a, {} AS b, {r}.t FROM {item}", self.window(&r)),
        }
    }

    /// A view's query, with the columns of a relation. Its key is left to be worked out.
    pub fn view(&mut self) -> String {
        let depth = [1, 1, 2, 2, 2, 3][self.below(6)];
        match self.below(8) {
            0 => format!("SELECT DISTINCT * FROM ({})", self.relation(depth)),
            1 => {
                let rows = r#"(SELECT i.id AS a, n AS b, name AS t, flag, tags FROM "t/items" AS i LEFT JOIN "t/owners" AS o ON o.id = owner)"#;
                format!("SELECT r.*, {} AS other FROM {rows} AS r", self.scalar("r", depth - 1))
            }
            _ => format!(
                "SELECT a, b, t, count(*) AS copies FROM ({}) GROUP BY a, b, t",
                self.relation(depth)
            ),
        }
    }
}
