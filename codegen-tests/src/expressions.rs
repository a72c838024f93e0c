//! Random scalar expressions, and rows of edge values to try them on.
//!
//! Operators are mostly strung together without parentheses, so that precedence is tested too.

use std::fmt::Write;

use flowc_runtime::lambda::sandbox::open_database;
use rand::prelude::*;
use serde_json::{Value, json};

const LITERALS: &[&str] = &[
    "NULL",
    "0",
    "1",
    "2",
    "-1",
    "7",
    "1_0",
    "0x1F",
    "9223372036854775807",
    "9223372036854775808",
    "0.0",
    "2.5",
    "1.",
    ".5e1",
    "1e999",
    "''",
    "'a'",
    "'A'",
    "'a '",
    "'1'",
    "'1.0'",
    "' 2x'",
    "'%a'",
    "x''",
    "x'31'",
    "TRUE",
    "false",
    "\"text\"",
];
const PARAMETERS: &[&str] = &["$a", "$b", ":a", "@b", "$p::(c)", "$real", "$bytes", "$nested$k"];
const INFIX: &[&str] = &[
    "+",
    "-",
    "*",
    "/",
    "%",
    "||",
    "&",
    "|",
    "<<",
    ">>",
    "=",
    "==",
    "!=",
    "<>",
    "<",
    "<=",
    ">",
    ">=",
    "AND",
    "OR",
    "IS",
    "IS NOT",
    "IS DISTINCT FROM",
    "IS NOT DISTINCT FROM",
    "LIKE",
    "NOT LIKE",
    "GLOB",
];
/// Each `?` is another expression, and each `#` a JSON document.
const FORMS: &[&str] = &[
    "(?)",
    "(?)",
    "- ?",
    "+ ?",
    "~ ?",
    "NOT ?",
    "? ISNULL",
    "? NOTNULL",
    "? NOT NULL",
    "? IS TRUE",
    "? IS NOT FALSE",
    "? COLLATE NOCASE",
    "? COLLATE RTRIM",
    "? BETWEEN ? AND ?",
    "? NOT BETWEEN ? AND ?",
    "? IN (?, ?)",
    "? NOT IN (?, 1)",
    "? IN ()",
    "? LIKE ? ESCAPE 'a'",
    "(?, ?) = (?, ?)",
    "CASE WHEN ? THEN ? ELSE ? END",
    "CASE ? WHEN ? THEN ? WHEN 1 THEN ? END",
    "CAST(? AS INTEGER)",
    "CAST(? AS REAL)",
    "CAST(? AS VARCHAR(9))",
    "CAST(? AS NUMERIC)",
    "CAST(? AS BLOB)",
    "CAST(? AS whatever)",
    "coalesce(?, ?)",
    "ifnull(?, ?)",
    "iif(?, ?, ?)",
    "nullif(?, ?)",
    "min(?, ?)",
    "max(?, ?, ?)",
    "likely(?)",
    "round(?)",
    "round(?, 1)",
    "abs(?)",
    "length(?)",
    "upper(?)",
    "trim(?)",
    "substr(?, ?)",
    "substr(?, 2, ?)",
    "typeof(?)",
    "instr(?, ?)",
    "replace(?, ?, ?)",
    "printf('%s/%d', ?, ?)",
    "date(?)",
    "strftime('%Y', ?)",
    "hex(?)",
    "(SELECT ?)",
    "(SELECT ? WHERE ?)",
    "EXISTS (SELECT 1 WHERE ?)",
    "json_array(?, ?)",
    "json_object('k', ?)",
    "json_quote(?)",
    "# ->> 0",
    "# -> '$.k'",
    "# ->> 'k'",
    "json_extract(#, '$[1]')",
    "json_set(#, '$.k', ?)",
    "json_insert(#, '$[#]', ?)",
    "json_patch(#, #)",
    "json_type(#)",
    "json_pretty(#)",
    "? IN (SELECT value FROM json_each(#))",
    "? NOT IN (SELECT atom FROM json_each(#))",
    "(SELECT sum(atom) FROM json_each(#))",
    "(SELECT count(DISTINCT value) FILTER (WHERE key > ?) FROM json_each(#))",
    "(SELECT max(value) FROM json_each(#) WHERE value < ?)",
    "(SELECT group_concat(key, ?) FROM json_tree(#))",
    "(SELECT json_group_array(value ORDER BY type DESC, key) FROM json_each(#))",
    "(SELECT atom FROM json_each(#) ORDER BY atom DESC NULLS FIRST LIMIT 1 OFFSET 1)",
    "(SELECT v = ? FROM (SELECT ? AS v))",
    "(SELECT group_concat(v) FROM (SELECT (?) + 0 AS v UNION ALL SELECT 2))",
    "(SELECT group_concat(t) FROM (SELECT type || count(*) AS t FROM json_each(#) GROUP BY type HAVING ?))",
];
const DOCUMENTS: &[&str] =
    &["$list", "$nested", "json($nested)", "json_array($a, $b)", "'{\"k\": [1, 2.50]}'", "NULL"];

fn expression(rng: &mut StdRng, depth: u32) -> String {
    let pick = |rng: &mut StdRng, from: &[&'static str]| from[rng.random_range(0..from.len())];
    match rng.random_range(if depth == 0 { 0..2 } else { 0..10 }) {
        0 => pick(rng, LITERALS).into(),
        1 => pick(rng, PARAMETERS).into(),
        2..5 => format!(
            "{} {} {}",
            expression(rng, depth - 1),
            pick(rng, INFIX),
            expression(rng, depth - 1)
        ),
        _ => {
            let form = pick(rng, FORMS).replace("[#]", "[\0]");
            let fill = |part| match part {
                '?' => expression(rng, depth - 1),
                '#' => pick(rng, DOCUMENTS).into(),
                '\0' => "#".into(),
                other => other.into(),
            };
            form.chars().map(fill).collect()
        }
    }
}

/// Documents for `t/values`, with every storage class and its edge values in each field.
pub fn edge_rows(rng: &mut StdRng) -> Vec<Value> {
    let values = json!([
        null, true, 0, 1, -1, 2, 64, i64::MAX, i64::MIN, 9007199254740993i64, 0.0, -0.0, 1.0, 2.5, -0.5, 0.1, 1e15, 1e300, 5e-324, "", "a", "A",
        "a ", "1", "1.0", " 1", "1e2", "-0", "2x", "é", "2026-01-31T23:59:59Z", [], [1, "a"], {"k": 1}
    ]);
    let reals = json!(["1.50", "-0", "Infinity", "-Infinity", "NaN", "12345678901234567890.5"]);
    let (bytes, lists) = (
        json!(["", "MQ==", "YQ==", "not base64"]),
        json!([[], [1, 1.0, "1", null], ["b", "a", "A", [2], 2.5], [3, 1, 2]]),
    );
    let mut pick = |from: &Value| from.as_array().and_then(|from| from.choose(rng)).cloned();
    let row = |id| json!({"id": id, "a": pick(&values), "b": pick(&values), "c": pick(&values), "real": pick(&reals), "bytes": pick(&bytes), "list": pick(&lists), "nested": {"k": pick(&values)}});
    (0..120).map(row).collect()
}

/// A catalog with one derivation for each of `count` expressions that SQLite can parse.
pub fn expression_catalog(rng: &mut StdRng, count: usize) -> String {
    let mut catalog = String::from(
        "collections:
  t/values:
    key: [/id]
    schema:
      type: object
      required: [id]
      properties:
        id: { type: integer }
        a: true
        b: true
        c: true
        real: { type: string, format: number }
        bytes: { type: string, contentEncoding: base64 }
        list: { type: array }
        nested: { type: object, properties: { k: true } }
",
    );
    let sqlite = open_database().expect("SQLite starts");
    let lambdas = std::iter::repeat_with(|| match (expression(rng, 3), rng.random_range(0..4)) {
        (condition, 0) => format!("SELECT $id WHERE {condition};"),
        // `quote` shows the storage class, and every digit of a float.
        (value, _) => format!("SELECT $id, hex(quote({value})) AS value;"),
    });
    for (index, lambda) in
        lambdas.filter(|lambda| sqlite.prepare(lambda).is_ok()).take(count).enumerate()
    {
        let schema = "{ type: object, properties: { id: { type: integer } } }";
        let transform =
            format!("{{ name: t, source: t/values, shuffle: any, lambda: {} }}", json!(lambda));
        let _ = writeln!(
            catalog,
            "  t/e{index}: {{ key: [/id], schema: {schema}, derive: {{ using: {{ sqlite: {{}} \
             }}, transforms: [{transform}] }} }}"
        );
    }
    catalog
}
