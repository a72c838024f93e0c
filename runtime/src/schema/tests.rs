use rand::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::json::tests::random_value;

impl Schema {
    pub(crate) fn of(value: &Value) -> Schema {
        build(&mut Standalone(value), &Location::default(), value).unwrap().0
    }
}

fn random_schema(rng: &mut StdRng, depth: u32) -> Value {
    if rng.random_ratio(1, 8) {
        return json!(rng.random_ratio(3, 4));
    }
    let mut schema = json!({});
    for _ in 0..rng.random_range(1..4) {
        let (kind, count) =
            (rng.random_range(0..if depth == 0 { 11 } else { 22 }), rng.random_range(0..3));
        let name = *["a", "b", "é"].choose(rng).unwrap();
        let types = ["array", "boolean", "integer", "null", "number", "object", "string"];
        let types: Vec<_> = types.sample(rng, 3).collect();
        let mut inner = || random_schema(rng, depth - 1);
        let keywords = match kind {
            0 => json!({"type": types}),
            1 => json!({"enum": [null, 1, "a", [], 12.5]}),
            2 => json!({"minLength": count}),
            3 => json!({"maxLength": count, "pattern": "^[ab]"}),
            4 => json!({"minimum": count}),
            5 => json!({"exclusiveMaximum": count}),
            6 => json!({"minItems": count, "uniqueItems": true}),
            7 => json!({"maxItems": count}),
            8 => json!({"required": [name]}),
            9 => json!({"maxProperties": count}),
            10 => json!({"dependentRequired": {name: ["b"]}}),
            11 => json!({"properties": {name: inner()}}),
            12 => json!({"patternProperties": {"^a": inner()}, "additionalProperties": inner()}),
            13 => json!({"prefixItems": [inner()], "items": inner()}),
            14 => json!({"contains": inner(), "minContains": count}),
            15 => json!({"allOf": [inner(), inner()]}),
            16 => json!({"anyOf": [inner(), inner()]}),
            17 => json!({"oneOf": [inner(), inner()]}),
            18 => json!({"not": inner()}),
            19 => json!({"if": inner(), "then": inner(), "else": inner()}),
            20 => json!({"propertyNames": inner()}),
            _ => json!({"unevaluatedProperties": inner()}),
        };
        schema.as_object_mut().unwrap().extend(keywords.as_object().unwrap().clone());
    }
    schema
}

#[test]
fn validation_agrees_with_the_jsonschema_crate_and_shapes_admit_what_is_valid() {
    let mut rng = StdRng::seed_from_u64(4);
    for _ in 0..1500 {
        let source = random_schema(&mut rng, 2);
        let (ours, theirs) = (Schema::of(&source), jsonschema::draft202012::new(&source).unwrap());
        let types = Shape::infer(&ours).types;
        for _ in 0..20 {
            let value = random_value(&mut rng);
            let valid = ours.validate(&value).is_ok();
            assert_eq!(valid, theirs.is_valid(&value), "{value} against {source}");
            assert!(!valid || types.overlaps(Types::of(&value)), "{value} against {source}");
        }
    }
}

#[test]
fn a_violation_names_the_field() {
    let schema = Schema::of(
        &json!({"properties": {"a": {"items": {"type": "integer"}}}, "required": ["a"]}),
    );
    let message = |value| schema.validate(&value).err().unwrap().to_string();
    assert_eq!(message(json!({"a": [1, "x"]})), r#"`/a/1` is "x", but must be of type integer"#);
    assert_eq!(message(json!({})), "`/a` is required, but missing");
}

#[test]
fn formats_accept_and_refuse() {
    let cases = [
        (Format::Uuid, "128B2F33-0c5c-4fd0-a6a3-a4506513270e", "128b2f330c5c4fd0a6a3a4506513270e"),
        (Format::DateTime, "2026-02-28t10:00:00.5+01:00", "2026-02-28 10:00:00Z"),
        (Format::DateTime, "2024-02-29T00:00:00Z", "2026-02-29T00:00:00Z"),
        (Format::Date, "2026-01-31", "2026-1-31"),
        (Format::Time, "10:00:00Z", "10:00:00"),
        (Format::Integer, "12.00", "1_000"),
        (Format::Number, "-Infinity", "inf"),
        (Format::Duration, "P1DT2H", "PT"),
        (Format::Email, "a.b@example.com", "a..b@example.com"),
        (Format::Ipv4, "192.0.2.0/24", "192.0.2.256"),
        (Format::Macaddr, "08:00:2b:01:02:03", "08:00:2b:01:02"),
        (Format::Uri, "https://example.com/a?b", "/a"),
    ];
    for (format, good, bad) in cases {
        assert!(format.accepts(good.as_bytes()), "{good}");
        assert!(!format.accepts(bad.as_bytes()), "{bad}");
    }
}

#[test]
fn unknown_keywords_and_endless_references_are_refused() {
    for source in
        [json!({"tpye": "string"}), json!({"format": "colour"}), json!({"allOf": [{"$ref": "#"}]})]
    {
        assert!(
            build(&mut Standalone(&source), &Location::default(), &source).is_err(),
            "{source}"
        );
    }
}

#[test]
fn redaction_blocks_and_hashes() {
    let schema = Schema::of(&json!({"properties": {
        "pin": {"redact": {"strategy": "block"}},
        "name": {"redact": {"strategy": "sha256"}},
    }}));
    let document = json!({"id": 1, "pin": 1234, "name": "bc"});
    let abc = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(
        schema.validate(&document).unwrap().redact(&document, b"a"),
        Some(json!({"id": 1, "name": abc}))
    );
}
