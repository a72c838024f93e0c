//! Parquet in and out, with DuckDB at the other end.

use serde_json::{Value, json};
use testbed::Sql;

use crate::Project;

const FIELDS: &str = "name: { type: string }, real: { type: number }, yes: { type: boolean }, \
    exact: { type: string, format: number }, day: { type: string, format: date }, \
    at: { type: string, format: date-time }, list: { type: array }, nested: { type: object }";

#[test]
fn what_duckdb_writes_is_read() {
    let project = Project::copying(FIELDS);
    let rows = "SELECT 1::UTINYINT AS \"ID\", 'é\"' AS name, 0.1::FLOAT AS real, true AS yes, \
            -12345678901234567890.10 AS exact, DATE '1969-12-31' AS day, TIMESTAMP_NS '2026-02-03 04:05:06.123456789' AS \"at\", \
            [[1, NULL], [], NULL] AS list, {a: MAP {'k': [{b: 2}]}, c: NULL::INT} AS nested, \
            'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::UUID AS uuid, '\\x00\\xFF'::BLOB AS bytes, TIME '04:05:06' AS time \
        UNION ALL BY NAME SELECT 2::UTINYINT AS \"ID\"";
    let expected = json!([
        {
            "id": 1, "name": "é\"", "real": 0.1, "yes": true, "exact": "-12345678901234567890.10", "day": "1969-12-31",
            "at": "2026-02-03T04:05:06.123456789Z", "list": [[1, null], [], null], "nested": {"a": {"k": [{"b": 2}]}, "c": null},
            "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "bytes": "AP8=", "time": "04:05:06Z",
        },
        {"id": 2, "uuid": null, "bytes": null, "time": null},
    ]);
    let codecs = ["uncompressed", "snappy", "gzip", "zstd", "lz4_raw", "brotli"];
    let copy = |codec| {
        format!("COPY ({rows}) TO '{codec}.parquet' (COMPRESSION {codec}, PARQUET_VERSION v2);")
    };
    project.duckdb().sql(&codecs.map(copy).concat());
    for codec in &codecs[..5] {
        assert_eq!(project.load(&format!("{codec}.parquet")).rows(), expected, "{codec}");
    }
    project.load("brotli.parquet").failed_with("compressed with Brotli");
    project.duckdb().sql("COPY (FROM (VALUES ('1'), ('two')) AS t (id)) TO 'in.parquet'");
    project.load("in.parquet").failed_with("in.parquet:2: column `id`: \"two\" is not an integer");
}

#[test]
fn a_damaged_file_of_duckdb_is_an_error_and_no_panic() {
    let project = Project::copying(FIELDS);
    project.duckdb().sql(
        "COPY (SELECT n AS id, 'n' || n % 3 AS name, [n, NULL] AS list, n / 4::DECIMAL(4, 1) AS real FROM range(40) AS t (n)) \
         TO 'whole.parquet' (COMPRESSION uncompressed, PARQUET_VERSION v2)",
    );
    let whole = std::fs::read(project.path("whole.parquet")).unwrap();
    for length in [0, 4, whole.len() / 2, whole.len() - 1] {
        project.write("in.parquet", &whole[..length]);
        project.load("in.parquet").failed_with("this is not a whole Parquet file");
    }
    // Without checksums a changed value cannot be noticed, so a run may also succeed.
    let step = std::env::var("FLOWC_FAULT_STEP").map_or(13, |step| step.parse().unwrap());
    let mut noticed = 0;
    for at in (0..whole.len()).step_by(step) {
        project.write("in.parquet", [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat());
        let outcome = project.load("in.parquet");
        let is_clear =
            outcome.status == 0 || outcome.status == 1 && outcome.err.contains("in.parquet");
        assert!(is_clear && !outcome.err.contains("panic"), "byte {at}: {}", outcome.err);
        noticed += outcome.status;
    }
    assert!(noticed > 10);
}

#[test]
fn duckdb_reads_the_final_state_back() {
    let project = Project::copying(FIELDS);
    let full = json!({"id": 1, "name": "é\"\n", "real": 0.1, "yes": true, "exact": "-12345678901234567890.15", "day": "1969-12-31",
        "at": "2026-02-03T03:05:06.5Z", "list": [1, "a"], "nested": {"a": null}, "undeclared": 7});
    project.feed(&[
        &[&full.to_string(), r#"{"id":2}"#, r#"{"id":3}"#],
        &[r#"{"id":3,"_meta":{"op":"d"}}"#],
    ]);
    project.ok("run --engine sqlite --fixture in --out out --format parquet");
    let duckdb = project.duckdb();
    assert_eq!(
        duckdb
            .sql("SELECT column_name, column_type FROM (DESCRIBE 'out/a/out.parquet')")
            .replace('\n', ", "),
        "id|BIGINT, at|TIMESTAMP WITH TIME ZONE, day|DATE, exact|DECIMAL(38,2), list|JSON, \
         name|VARCHAR, nested|JSON, real|DOUBLE, undeclared|BIGINT, yes|BOOLEAN"
    );
    let rows = duckdb.try_rows(
        "SELECT to_json(t) FROM (SELECT * REPLACE (exact::TEXT AS exact, strftime(make_timestamp(epoch_us(\"at\")), '%Y-%m-%dT%H:%M:%S.%f') AS \"at\") \
         FROM 'out/a/out.parquet' ORDER BY id) AS t",
    );
    let mut rows = Value::from_iter(
        rows.unwrap().iter().map(|row| serde_json::from_str::<Value>(row).unwrap()),
    );
    assert_eq!(rows[0]["at"], "2026-02-03T03:05:06.500000");
    rows[0]["at"] = full["at"].clone();
    rows[1].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    assert_eq!(rows, json!([full, {"id": 2}]));
    assert_eq!(project.load("out/a/out.parquet").rows()[0], full);
    assert_eq!(project.flowc("run --engine sqlite --fixture in --format parquet").status, 2);
}

#[test]
fn a_compiled_pipeline_goes_from_duckdb_to_duckdb() {
    let project = Project::starter();
    let duckdb = project.duckdb();
    duckdb.sql(
        "COPY (SELECT n AS id, 'c' || n % 97 AS customer, n % 1000 AS cents FROM range(20000) AS t (n)) \
         TO 'in.parquet' (ROW_GROUP_SIZE 3000)",
    );
    project.ok("run --workers 3 --input shop/orders=in.parquet --out out --format parquet");
    assert_eq!(
        duckdb.sql("SELECT customer, orders, cents FROM 'out/shop/spending.parquet' ORDER BY 1"),
        duckdb.sql("SELECT customer, count(*), sum(cents) FROM 'in.parquet' GROUP BY 1 ORDER BY 1")
    );
}
