//! `flowc discover` on sample files.

use serde_json::{Value, json};
use testbed::Sql;

use crate::debezium::enveloped;
use crate::{Project, derived};

fn discovered(project: &Project, arguments: &str) -> Value {
    serde_yaml::from_str::<Value>(&project.ok(&format!("discover {arguments}"))).unwrap()["collections"].take()
}

#[test]
fn csv_debezium_and_parquet_from_duckdb_give_what_json_does() {
    let lambda = "SELECT $id, $name, $price * 2 AS twice, $day, $at;";
    let catalog = format!("import: [in.yaml]\ncollections:\n{}", derived("out", "", "", &[lambda]));
    let project = Project::new(&[
        ("flow.yaml", &catalog),
        (
            "in.jsonl",
            "{\"id\":1,\"name\":\"01234\",\"price\":12.5,\"day\":\"2026-02-03\",\"at\":\"2026-02-03T04:05:06.5Z\"}\n\
             {\"id\":2,\"name\":\"500\",\"price\":0.25,\"day\":\"1970-01-14\",\"at\":null}\n",
        ),
        (
            "in.csv",
            "id;name;price;day;at\r\n1;01234;12,50;03.02.2026;03.02.2026 04:05:06.5\r\n2;500;0,25;14.01.1970;\r\n",
        ),
    ]);
    project.duckdb().sql(
        "COPY (FROM read_json('in.jsonl', columns = {id: 'INT', name: 'TEXT', price: 'DECIMAL(9, 2)', day: 'DATE', \"at\": 'TIMESTAMP'})) \
         TO 'in.parquet'",
    );
    let events = [
        json!({"id": 1, "name": "01234", "price": "BOI=", "day": 20_487, "at": 1_770_091_506_500_000_i64}),
        json!({"id": 2, "name": "500", "price": "GQ==", "day": 13, "at": null}),
    ];
    project.write(
        "topic",
        events.map(|row| format!("{}\n", enveloped("r", &Value::Null, &row))).concat(),
    );
    project.flowc("discover topic").failed_with("--input-format debezium");

    let results =
        ["in.jsonl", "in.csv", "in.parquet", "topic --input-format debezium"].map(|file| {
            let collections = discovered(&project, &format!("a/in={file}"));
            project.write("in.yaml", json!({"collections": collections}).to_string());
            (collections, project.load(file).rows())
        });
    let (collections, rows) = &results[0];
    assert_eq!(collections["a/in"]["key"], json!(["/id"]));
    assert_eq!(collections["a/in"]["schema"]["properties"]["day"]["format"], "date");
    assert_eq!(
        rows[0],
        json!({"id": 1, "name": "01234", "twice": 25.0, "day": "2026-02-03", "at": "2026-02-03T04:05:06.5Z"})
    );
    results.iter().for_each(|result| assert_eq!(result, &results[0]));
}

#[test]
fn the_key_is_what_tells_the_rows_apart() {
    let project = Project::new(&[
        ("lines.2026.csv", "price,order_id,line\n5,1,1\n6,1,2\n7,2,1\n"),
        ("clicks.csv", "page\nhome\nhome\n"),
        ("empty.jsonl", ""),
    ]);
    let collections = discovered(&project, "lines.2026.csv clicks.csv");
    assert_eq!(collections["files/lines"]["key"], json!(["/line", "/order_id"]));
    assert_eq!(collections["files/clicks"]["schema"]["properties"]["_meta"], Value::Null);
    project.flowc("discover clicks.csv").noted("so it is a log");
    project.flowc("discover empty.jsonl").failed_with("has no documents");
}
