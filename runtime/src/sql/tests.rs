//! Each fast path against SQLite, on seeded random arguments chosen to fall on both sides of it.

use std::sync::Arc;

use rand::prelude::*;

use super::*;
use crate::spec::Pipeline;

const TEXTS: &[&str] = &[
    "",
    " ",
    "a",
    "A",
    "ab ",
    " ab",
    "é€",
    "a\0b",
    "%a%",
    "a%b%",
    "_b",
    "0",
    "-0",
    "7",
    "007",
    "+7",
    " 7",
    "7 ",
    "7x",
    "1.0",
    "1.",
    ".5",
    "-0.0",
    "1e3",
    "1e",
    "0x10",
    "Inf",
    "2026-01-31",
    "9223372036854775807",
    "9223372036854775808",
    "2026-01-31T23:59:59.9999Z",
    "2026-01-31T23:30:00-02:00",
    "0000-01-01T00:00:00Z",
    "2016-12-31T23:59:60Z",
    "a\"b\n\u{1}",
];
const JSONS: &[&str] = &[
    "null",
    "true",
    "12",
    "1.50",
    "1e2",
    "-0",
    "\"s\\n\"",
    "[]",
    "{}",
    "[1,\"a\",[2],{\"a\":null}]",
    r#"{"b":{"a":1,"c":[1,2]},"a":null}"#,
    r#"{"a":1,"a":2}"#,
    r#"{"\u0061":{"b":"\u00e9"}}"#,
    r#"{"a":{"b":null,"x":{"y":null}},"c":18446744073709551615}"#,
];
const LOOSE_JSONS: &[&str] = &[" [ 1 , \"a b\" ] ", "{a:1,}", "[1", "{\"a\":1}x", "\"\\ud800\""];
const PATHS: &[&str] = &[
    "$", "$.a", "$.b", "$.b.a", "$.b.c[1]", "$.b.c[#]", "$.b.z", "$.x.y", "$[0]", "$[3].a", "$[4]",
    "$[9]", "$[#]", "$[#-1]", "$[#].a", "$.\"a\"", "$.", "a", "0", "[1]", "$.a b", "$[0][0]",
];

fn pick<'a>(rng: &mut StdRng, from: &[&'a str]) -> &'a [u8] {
    from.choose(rng).unwrap().as_bytes()
}

fn random_decimal(rng: &mut StdRng) -> String {
    let digits = rng.random_range(1..18);
    let number = rng.random_range(0..10i64.pow(digits)).to_string();
    let (whole, fraction) = number.split_at(rng.random_range(0..=number.len()));
    format!(
        "{}{whole:0>1}.{}{fraction}",
        ["", "-"].choose(rng).unwrap(),
        ["", "", "00"].choose(rng).unwrap()
    )
}

fn any<'a>(cx: &'a Context, rng: &mut StdRng) -> Value<'a> {
    const INTEGERS: &[i64] =
        &[0, 1, -1, 2, 3, 8, 63, 64, -64, 233, 1 << 53, (1 << 53) + 1, i64::MAX, i64::MIN];
    const REALS: &[f64] = &[
        0.0,
        -0.0,
        0.5,
        -0.5,
        2.5,
        1.005,
        0.49999999999999994,
        1e15,
        9.223372036854776e18,
        1e308,
        5e-324,
        f64::INFINITY,
    ];
    match rng.random_range(0..12) {
        0 => Value::Null,
        1..=3 => Value::Integer(*INTEGERS.choose(rng).unwrap()),
        4 => Value::Real(*REALS.choose(rng).unwrap()),
        5 | 6 => Value::Real(random_decimal(rng).parse().unwrap()),
        7 => Value::Text(cx.copy(random_decimal(rng).as_bytes())),
        8 | 9 => Value::Text(pick(rng, TEXTS)),
        10 => Value::Json(pick(rng, JSONS)),
        _ => [Value::Blob(pick(rng, TEXTS)), Value::Text(b"\xffa")]
            [usize::from(rng.random_ratio(1, 4))],
    }
}

/// An argument of the kind that `letter` names: a JSON document, a path, a name or anything.
fn argument<'a>(cx: &'a Context, rng: &mut StdRng, letter: char) -> Value<'a> {
    match (letter, rng.random_range(0..10)) {
        (_, 0) => any(cx, rng),
        ('j', 1) => Value::Text(pick(rng, LOOSE_JSONS)),
        ('j', 2..6) => Value::Text(pick(rng, JSONS)),
        ('j', _) => Value::Json(pick(rng, JSONS)),
        ('p', _) => Value::Text(pick(rng, PATHS)),
        ('t', _) => Value::Text(pick(rng, TEXTS)),
        ('i', _) => Value::Integer(rng.random_range(-1..5)),
        _ => any(cx, rng),
    }
}

/// Compares `native` with `sql`, in which `@n` stands for argument `n`.
fn agree(
    sql: &str,
    kinds: &str,
    native: impl for<'a> Fn(&'a Context, &[Value<'a>]) -> Outcome<'a>,
) {
    let mut cx = Context::new(Arc::<Pipeline>::default());
    let mut rng = StdRng::seed_from_u64(5);
    for _ in 0..4000 {
        cx.reset();
        let arguments: Vec<_> =
            kinds.chars().map(|letter| argument(&cx, &mut rng, letter)).collect();
        let placeholders = context::placeholders(&arguments);
        let numbered = (1..).zip(placeholders.split(','));
        let expression = numbered
            .fold(sql.to_owned(), |sql, (number, text)| sql.replace(&format!("@{number}"), text));
        let rows = cx.query(&format!("SELECT {expression}, subtype({expression})"), &arguments);
        let expected = rows.map(|rows| context::with_subtype(rows[0][0], rows[0][1]));
        // As text, so that -0.0 differs from 0.0.
        let [found, expected] =
            [native(&cx, &arguments), expected].map(|outcome| format!("{:?}", outcome.ok()));
        assert_eq!(found, expected, "{sql} of {arguments:?}");
    }
}

#[test]
fn operators_agree_with_sqlite() {
    type Binary = for<'a> fn(&'a Context, Value<'a>, Value<'a>) -> Value<'a>;
    let operators: [(&str, Binary); 12] = [
        ("+", add),
        ("-", subtract),
        ("*", multiply),
        ("/", divide),
        ("%", remainder),
        ("&", bit_and),
        ("|", bit_or),
        ("<<", shift_left),
        (">>", shift_right),
        ("||", concatenate),
        ("AND", and),
        ("OR", or),
    ];
    for (name, operator) in operators {
        agree(&format!("@1 {name} @2"), "aa", |cx, a| Ok(operator(cx, a[0], a[1])));
    }
    agree("~@1", "a", |cx, a| Ok(bit_not(cx, a[0])));
    agree("NOT @1", "a", |cx, a| Ok(not(cx, a[0])));
    agree("nullif(@1, @2)", "aa", |_, a| Ok(null_if(Collation::Binary, a)));
    agree("min(@1, @2, @3)", "aaa", |_, a| Ok(least(Collation::Binary, a)));
    agree("max(@1, @2, @3)", "aaa", |_, a| Ok(greatest(Collation::Binary, a)));
}

#[test]
fn casts_and_comparisons_agree_with_sqlite() {
    for name in ["TEXT", "BLOB", "INTEGER", "REAL", "NUMERIC"] {
        let to = Affinity::of_type(name);
        agree(&format!("CAST(@1 AS {name})"), "a", |cx, a| Ok(cast(cx, a[0], to)));
        let rules = Rules { affinity: to, collation: Collation::Binary };
        agree(&format!("CAST(@1 AS {name}) <= @2"), "aa", |cx, a| {
            Ok(rules.compare(cx, cast(cx, a[0], to), std::cmp::Ordering::is_le, a[1]))
        });
    }
    for name in ["BINARY", "NOCASE", "RTRIM"] {
        let collation = Collation::named(name).unwrap();
        agree(&format!("@1 < @2 COLLATE {name}"), "tt", |cx, a| {
            Ok(Rules::PLAIN.collate(collation).compare(cx, a[0], std::cmp::Ordering::is_lt, a[1]))
        });
        agree(&format!("@1 IS @2 COLLATE {name}"), "tt", |cx, a| {
            let [a, b] = [a[0], a[1]].map(|value| cx.build(|out| collation.encode(value, out)));
            Ok((a == b).into())
        });
    }
}

#[test]
fn storing_agrees_with_sqlite() {
    let cx = Context::new(Arc::<Pipeline>::default());
    let types = ["TEXT", "BLOB", "INTEGER", "REAL", "NUMERIC"];
    cx.query(
        &format!("CREATE TABLE t ({})", types.map(|name| format!("a_{name} {name}")).join(",")),
        &[],
    )
    .unwrap();
    let mut rng = StdRng::seed_from_u64(6);
    for _ in 0..5000 {
        let value = any(&cx, &mut rng);
        cx.query(
            "REPLACE INTO t (rowid, a_TEXT, a_BLOB, a_INTEGER, a_REAL, a_NUMERIC) VALUES (1, ?1, \
             ?1, ?1, ?1, ?1)",
            &[value],
        )
        .unwrap();
        let stored = cx.query("SELECT * FROM t", &[]).unwrap()[0];
        assert_eq!(
            format!("{:?}", types.map(|name| store(&cx, value, Affinity::of_type(name)))),
            format!("{stored:?}"),
            "{value:?}"
        );
    }
}

#[test]
fn functions_agree_with_sqlite() {
    use functions::*;
    type Function = for<'a> fn(&'a Context, &[Value<'a>]) -> Outcome<'a>;
    let cases: &[(&str, Function, &[&str])] = &[
        ("abs", abs, &["a"]),
        ("round", round, &["a", "ai"]),
        ("typeof", type_of, &["a"]),
        ("length", length, &["a"]),
        ("lower", lower, &["a"]),
        ("upper", upper, &["a"]),
        ("trim", trim, &["t"]),
        ("substr", substr, &["ti", "tii"]),
        ("char", char, &["aa"]),
        ("like", like, &["tt"]),
        ("date", date, &["t"]),
        ("datetime", datetime, &["t"]),
        ("decimal_add", decimal_add, &["aa"]),
        ("decimal_cmp", decimal_cmp, &["aa"]),
        ("decimal_mul", decimal_mul, &["aa"]),
        ("decimal_sub", decimal_sub, &["aa"]),
        ("json", json, &["j"]),
        ("json_array", json_array, &["aa"]),
        ("json_object", json_object, &["tata"]),
        ("json_extract", json_extract, &["jp"]),
        ("->", arrow, &["jp", "ji"]),
        ("->>", arrow_value, &["jp", "ji"]),
        ("json_type", json_type, &["j", "jp"]),
        ("json_array_length", json_array_length, &["j", "jp"]),
        ("json_set", json_set, &["jpa", "jpapa"]),
        ("json_insert", json_insert, &["jpa"]),
        ("json_replace", json_replace, &["jpa"]),
        ("json_remove", json_remove, &["jp", "jpp"]),
        ("json_patch", json_patch, &["jj"]),
    ];
    assert!(
        NATIVE
            .iter()
            .all(|(name, _)| *name == "substring" || cases.iter().any(|case| case.0 == *name))
    );
    for (name, function, signatures) in cases {
        for kinds in *signatures {
            let arguments: Vec<_> = (1..=kinds.len()).map(|number| format!("@{number}")).collect();
            agree(&format!("\"{name}\"({})", arguments.join(",")), kinds, function);
        }
    }
    for (index, column) in ["key", "value", "type", "atom"].into_iter().enumerate() {
        let sql = format!("(SELECT json_group_array({column}) FROM json_each(@1, @2))");
        agree(&sql, "jp", |cx, a| {
            json_array(cx, &json_each(cx, a)?.iter().map(|row| row[index]).collect::<Vec<_>>())
                .map(Value::plain)
        });
    }
}

#[test]
fn aggregates_agree_with_sqlite() {
    let cases = [
        ("count(v)", Aggregate::Count),
        ("sum(v)", Aggregate::Sum),
        ("total(v)", Aggregate::Total),
        ("avg(v)", Aggregate::Average),
        ("min(v)", Aggregate::Min(Collation::Binary)),
        ("max(v)", Aggregate::Max(Collation::Binary)),
        ("group_concat(v, v)", Aggregate::GroupConcat),
        ("json_group_array(v)", Aggregate::JsonArray),
        ("json_group_object(v, v)", Aggregate::JsonObject),
    ];
    for (call, function) in cases {
        agree(
            &format!(
                "(SELECT {call} FROM (SELECT ?1 AS v UNION ALL SELECT ?2 UNION ALL SELECT ?3))"
            ),
            "aaa",
            |cx, a| {
                let mut accumulator = Accumulator::new(function);
                a.iter()
                    .try_for_each(|value| accumulator.step(cx, &[value.plain(), value.plain()]))?;
                accumulator.finish(cx).map(Value::plain)
            },
        );
    }
}
