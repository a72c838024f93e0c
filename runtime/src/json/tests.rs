//! The byte-level JSON code against `serde_json`, on seeded random and damaged text.

use rand::prelude::*;
use serde_json::{Value, json};

use super::*;
use super::{Format, Types};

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
    "123456789012345",
    "-1234567890123456",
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
    r#""0123abcd-0000-4000-8000-0123456789AB""#,
    r#""brackets ]} and a quote \\\" {[""#,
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
    std::iter::repeat_with(|| parse(random_text(rng, 2).as_bytes())).find_map(Result::ok).unwrap()
}

/// Random text, some canonical and some damaged, long enough that values straddle blocks.
fn fuzzed_text(rng: &mut StdRng) -> Vec<u8> {
    let mut text = random_text(rng, 3).into_bytes();
    if rng.random() {
        text = parse(&text).map_or(text, |value| to_text(&value));
    }
    for _ in 0..rng.random_range(0..4usize).saturating_sub(1) {
        let at = rng.random_range(0..text.len().max(1)).min(text.len());
        let byte = if rng.random() {
            rng.random()
        } else {
            *b"\"\\,:{}[]019-+.eEu \n".choose(rng).unwrap()
        };
        match rng.random_range(0..5) {
            0 => text.truncate(at),
            1 => text.insert(at, byte),
            2 => drop(text.splice(at..at, text[at / 2..at].to_vec())),
            kind => drop(text.splice(at..text.len().min(at + 1), (kind == 3).then_some(byte))),
        }
    }
    text
}

/// `FLOWC_SEEDS` sets how many hundreds of thousands of texts are tried.
#[test]
fn scanning_and_rewriting_agree_with_serde_json() {
    let seeds = std::env::var("FLOWC_SEEDS").map_or(1, |seeds| seeds.parse().unwrap());
    for mut rng in (0..seeds).map(StdRng::seed_from_u64) {
        (0..100_000).for_each(|_| check_against_serde_json(&fuzzed_text(&mut rng)));
    }
}

fn check_against_serde_json(text: &[u8]) {
    let (shown, value) = (String::from_utf8_lossy(text), parse(text).ok());
    let expected = value.as_ref().map(to_text);
    let mut out = Vec::new();
    let whole = canonicalize(text, &mut out).is_some_and(<[u8]>::is_empty);
    // The rewriter declines a number that is out of range even if a later member replaces it.
    let has_huge_exponent =
        |part: &[u8]| part[0] | 0x20 == b'e' && part[1..].iter().all(u8::is_ascii_digit);
    if whole || !text.windows(4).any(has_huge_exponent) {
        assert_eq!(whole.then_some(out), expected, "{shown}");
    }

    let value = value.filter(|_| expected.as_deref() == Some(text));
    // What follows a value decides whether the scanner looks at whole blocks.
    for followed in [text.to_vec(), [text, b",\"and what comes after it\":[1]}"].concat()] {
        let scans = |scan: &dyn Fn(&mut Scanner) -> Option<usize>| {
            scan(&mut Scanner::new(&followed)) == Some(text.len())
        };
        for types in [Types::ANY, Types::INTEGER, Types::NUMBER, Types::STRING | Types::NULL] {
            let is_wanted = value.as_ref().is_some_and(|value| match value {
                // These are left to the slow path, which may rewrite or refuse them.
                Value::Number(long) if number::is_long(long) => types == Types::ANY,
                Value::Number(whole) if number::is_whole_float(whole) => {
                    types.contains(Types::NUMBER)
                }
                other => types.overlaps(Types::of(other)),
            });
            assert_eq!(scans(&|scan| scan.value(types).map(<[u8]>::len)), is_wanted, "{shown}");
        }
        let is_uuid = value
            .as_ref()
            .and_then(Value::as_str)
            .is_some_and(|text| Format::Uuid.accepts(text.as_bytes()));
        assert_eq!(
            scans(&|scan| scan.formatted(Types::STRING, Format::Uuid).map(<[u8]>::len)),
            is_uuid,
            "{shown}"
        );
        let has_member = value.as_ref().is_some_and(|value| value.get("a!").is_some());
        assert_eq!(scans(&scan_object_with_member), has_member, "{shown}");
        assert!(value.is_none() || text::value_len(&followed) == text.len(), "{shown}");
    }
    for (name, member) in value.iter().filter_map(Value::as_object).flatten() {
        assert_eq!(text::member(text, &text::label(name)), Some(&to_text(member)[..]), "{shown}");
    }
}

/// As a generated reader does.
fn scan_object_with_member(scan: &mut Scanner) -> Option<usize> {
    let mut object = scan.object(true)?;
    if object.seek(scan, br#""a""#)? {
        scan.any()?;
    }
    object.require(scan, br#""a!""#)?;
    scan.any()?;
    object.finish(scan).map(|()| scan.position())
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
