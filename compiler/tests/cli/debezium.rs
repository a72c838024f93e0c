//! Debezium's events, in each of their forms.

use serde_json::{Value, json};

use crate::Project;

const FIELDS: &str = "name: { type: string }, price: { type: string, format: number }, \
    day: { type: string, format: date }, at: { type: string, format: date-time }";

/// Kafka Connect's schema of the rows here.
pub fn row_schema(field: &str) -> Value {
    json!({"type": "struct", "field": field, "fields": [
        {"field": "id", "type": "int32"},
        {"field": "name", "type": "string"},
        {"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
        {"field": "day", "type": "int32", "name": "io.debezium.time.Date"},
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
    ]})
}

fn change(op: &str, before: &Value, after: &Value) -> Value {
    json!({"op": op, "before": before, "after": after, "source": {"connector": "postgresql"}, "ts_ms": 1})
}

pub fn enveloped(op: &str, before: &Value, after: &Value) -> Value {
    let schema = json!({"type": "struct", "fields": [row_schema("before"), row_schema("after")]});
    json!({"schema": schema, "payload": change(op, before, after)})
}

fn load(project: &Project, events: &[Value]) -> crate::Outcome {
    project.write("in", String::from_iter(events.iter().map(|event| format!("{event}\n"))));
    project.load("in --input-format debezium")
}

/// As `kcat -J` prints it.
fn message(key: &Value, value: &Value) -> Value {
    let payload = Some(value.to_string()).filter(|_| !value.is_null());
    json!({"topic": "t", "partition": 0, "offset": 0, "key": key.to_string(), "payload": payload})
}

#[test]
fn every_form_of_a_topic_gives_the_same_rows() {
    let project = Project::copying(FIELDS);
    let expected = json!([{"id": 1, "name": "new", "price": "-12.50", "day": "2026-02-03", "at": "2026-02-03T04:05:06.5Z"}]);
    let row = |id: u8, name: &str, price: &str| json!({"id": id, "name": name, "price": price, "day": 20_487, "at": 1_770_091_506_500_000_i64});
    let topic = |price: &str, event: &dyn Fn(&str, &Value, &Value) -> Value| {
        let (old, gone) = (row(1, "old", price), row(2, "gone", price));
        vec![
            event("r", &Value::Null, &old),
            event("c", &Value::Null, &gone),
            event("u", &old, &row(1, "new", price)),
            event("d", &json!({"id": 2, "name": "", "day": 0, "at": 0}), &Value::Null),
        ]
    };
    let flattened = |op: &str, before: &Value, after: &Value| {
        let mut row = if op == "d" { before } else { after }.clone();
        row["__deleted"] = (op == "d").to_string().into();
        row
    };
    let key = |before: &Value, after: &Value| json!({"id": before.get("id").or(after.get("id"))});
    let forms = [
        [topic("+x4=", &enveloped), vec![Value::Null]].concat(),
        [topic("-12.50", &change), vec![Value::Null]].concat(),
        topic("-12.50", &flattened),
        topic(
            "+x4=",
            &|op, before, after| json!({"schema": row_schema(""), "payload": flattened(op, before, after)}),
        ),
        topic("+x4=", &|op, before, after| {
            message(&key(before, after), &enveloped(op, before, after))
        }),
        // Only a tombstone tells of the deletion.
        topic("-12.50", &|_, before, after| message(&key(before, after), after)),
    ];
    for events in &forms {
        assert_eq!(load(&project, events).rows(), expected, "{}", events[0]);
        let as_json = project.load("in");
        assert!(as_json.err.contains("--input-format debezium"), "{}: {}", events[0], as_json.err);
    }
    load(&project, &topic("+x4=", &change)).failed_with("as an encoded decimal it lacks its scale");
}

#[test]
fn keys_move_and_what_cannot_be_known_is_refused() {
    let project = Project::copying(FIELDS);
    let (one, none) = (json!({"id": 1, "name": "a"}), Value::Null);
    let after_one = |event: Value| load(&project, &[change("c", &none, &one), event]);
    assert_eq!(after_one(change("u", &one, &json!({"id": 2}))).rows(), json!([{"id": 2}]));
    let large = json!({"id": 1, "name": "__debezium_unavailable_value"});
    assert_eq!(after_one(change("u", &one, &large)).rows(), json!([one]));
    after_one(change("u", &none, &large))
        .failed_with("in:2: the update leaves out the large value");
    after_one(change("t", &none, &none)).failed_with("the table was truncated");
    after_one(change("d", &none, &none)).failed_with("kcat -J");
    after_one(change("c", &none, &json!({"id": 2, "at": 5}))).failed_with("may count milliseconds");
    load(&project, &[one.clone(), none]).failed_with("this tombstone deletes a row");
}

#[test]
fn mongodb_documents_are_unwrapped() {
    let project = Project::copying(FIELDS);
    let document = json!({"id": {"$numberLong": "1"}, "name": {"$oid": "5f2b"}, "price": {"$numberDecimal": "1.5"}, "at": {"$date": 1000}});
    let event =
        json!({"op": "c", "after": document.to_string(), "source": {"connector": "mongodb"}});
    assert_eq!(
        load(&project, &[event]).rows(),
        json!([{"id": 1, "name": "5f2b", "price": "1.5", "at": "1970-01-01T00:00:01Z"}])
    );
}
