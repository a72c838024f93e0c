//! The byte-level JSON code against `serde_json`, on seeded random and damaged text.

use rand::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::schema::Types;

const SCALARS: &[&str] = &[
    "null",
    "true",
    "false",
    "0",
    "-0",
    "-0.0",
    "1",
    "1.0",
    "1.50",
    "12.5",
    "0.1",
    "1e2",
    "1E-7",
    "-17",
    "1e16",
    "123456789012345.6",
    "0.30000000000000004",
    "9007199254740993",
    "9007199254740992.0",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "18446744073709551616",
    "1e400",
];
const STRINGS: &[&str] = &[
    r#""""#,
    r#""a""#,
    r#""a!""#,
    r#""b""#,
    r#""\u0061""#,
    r#""a\"b""#,
    r#""a\\""#,
    r#""\/""#,
    r#""\n""#,
    r#""\u000a""#,
    r#""\u001F""#,
    r#""\u001f""#,
    r#""\u0000""#,
    r#""é""#,
    r#""\ud83d\ude00""#,
    r#""\ud83d""#,
    r#""a string of more than sixteen bytes, é, then \t""#,
];

fn random_text(rng: &mut StdRng, depth: u32) -> String {
    let space = *["", "", "", " ", "\t"].choose(rng).unwrap();
    let count = rng.random_range(0..4);
    let text = match rng.random_range(0..if depth == 0 { 2 } else { 4 }) {
        0 => SCALARS.choose(rng).unwrap().to_string(),
        1 => STRINGS.choose(rng).unwrap().to_string(),
        2 => {
            let items: Vec<_> = (0..count).map(|_| random_text(rng, depth - 1)).collect();
            format!("[{}]", items.join(","))
        }
        _ => {
            let member =
                |_| format!("{}:{}", STRINGS.choose(rng).unwrap(), random_text(rng, depth - 1));
            format!("{{{}}}", (0..count).map(member).collect::<Vec<_>>().join(","))
        }
    };
    format!("{space}{text}")
}

pub(crate) fn random_value(rng: &mut StdRng) -> Value {
    std::iter::repeat_with(|| serde_json::from_str(&random_text(rng, 2)))
        .find_map(Result::ok)
        .unwrap()
}

#[test]
fn scanning_and_rewriting_agree_with_serde_json() {
    let mut rng = StdRng::seed_from_u64(1);
    for round in 0..60_000 {
        let mut text = match round % 2 {
            0 => random_text(&mut rng, 3).into_bytes(),
            _ => to_text(&random_value(&mut rng)),
        };
        let at = rng.random_range(0..text.len());
        match rng.random_range(0..6) {
            0 => text[at] = *b"\"\\,:{}[]0-.e \x01\xff".choose(&mut rng).unwrap(),
            1 => drop(text.remove(at)),
            2 => text.truncate(at),
            _ => {}
        }
        let shown = String::from_utf8_lossy(&text);
        let expected = serde_json::from_slice(&text).ok().map(|value| to_text(&value));

        let mut out = Vec::new();
        let whole = canonicalize(&text, &mut out).is_some_and(<[u8]>::is_empty);
        assert_eq!(whole.then_some(out), expected, "{shown}");

        let scanned = Scanner::new(&text).value(Types::ANY) == Some(&text[..]);
        assert_eq!(scanned, expected.as_ref() == Some(&text), "{shown}");
    }
}

#[test]
fn encodings_sort_as_values_do() {
    let mut rng = StdRng::seed_from_u64(2);
    let encoded = |value: &Value| {
        let mut out = Vec::new();
        order::encode(&to_text(value), &mut out);
        out
    };
    for _ in 0..30_000 {
        let (a, b) = (random_value(&mut rng), random_value(&mut rng));
        assert_eq!(encoded(&a).cmp(&encoded(&b)), order::compare(&a, &b), "{a} and {b}");
    }
    assert!(order::compare(&json!(9007199254740993i64), &json!(9007199254740992.0)).is_gt());
    assert!(order::compare(&json!(1), &json!(1.0)).is_eq());
}

#[test]
fn splicing_sets_and_removes_members() {
    let mut rng = StdRng::seed_from_u64(3);
    let names = ["", "a", "a!", "a\"b", "b", "é"];
    for _ in 0..10_000 {
        let mut expected = random_value(&mut rng);
        let before = to_text(&expected);
        let Some(object) = expected.as_object_mut() else { continue };
        let (mut labels, mut values) = (Vec::new(), Vec::new());
        for name in names {
            let value = match rng.random_range(0..4) {
                0 => object.remove(name).and(None),
                1 => object.insert(name.into(), json!([7])).map_or(Some(()), |_| Some(())),
                _ => continue,
            };
            labels.push(text::label(name));
            values.push(value.map(|()| &b"[7]"[..]));
        }
        let labels: Vec<&[u8]> = labels.iter().map(Vec::as_slice).collect();
        assert_eq!(text::splice(&before, &labels, &values), to_text(&expected));
    }
}

/// Any dependency could turn on `serde_json`'s `preserve_order` for the whole build.
#[test]
fn serde_json_sorts_members() {
    assert_eq!(to_text(&to_value(br#"{"b":1,"a":2}"#)), br#"{"a":2,"b":1}"#);
}
