//! A destination has every key and every digit, or the run says what it cannot have.

use std::process::Stdio;

use serde_json::json;
use testbed::{Postgres, Sql};

use crate::Project;

fn materialize(project: &Project, connector: &str, config: serde_json::Value, binding: &str) {
    let endpoint = json!({"connector": {"image": format!("ghcr.io/estuary/materialize-{connector}:v5"), "config": config}});
    let task = format!(
        "materializations:\n  a/copy: {{ endpoint: {endpoint}, bindings: [{{ source: a/in, {binding} }}] }}\n"
    );
    project.write("flow.yaml", project.read("flow.yaml") + &task);
}

const TABLE: &str = "resource: { table: copy }";

#[test]
fn sqlite_keeps_every_digit_of_a_wide_integer() {
    let project = Project::with_table("n: { type: integer, maximum: 18446744073709551615 }", &[]);
    project.feed(&[&[r#"{"id":1,"n":18446744073709551615}"#]]);
    project.ok("run --engine sqlite --fixture in --to out.db");
    assert_eq!(project.sqlite("out.db").sql("SELECT n FROM \"in\""), "18446744073709551615");
}

#[test]
fn a_destination_is_finished_when_the_output_is_closed() {
    let project = Project::with_table("", &[crate::derived("out", "", "", &["SELECT $id;"])]);
    project.write(
        "in",
        String::from_iter(
            (0..400).map(|id| format!("[\"a/in\",{{\"id\":{id}}}]\n{{\"commit\":true}}\n")),
        ),
    );
    let mut child = project
        .command("run --engine sqlite --fixture in --changes --to out.db")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    drop(child.stdout.take());
    assert!(child.wait().unwrap().success());
    assert_eq!(project.sqlite("out.db").sql("SELECT count(*) FROM out"), "400");
}

#[test]
fn postgres_keys_stay_distinct_and_its_refusals_name_the_field() {
    const RUN: &str = "run --engine sqlite --fixture in --materialize --state state";
    let server = Postgres::new().unwrap();
    let keyed = |schema: &str| {
        server.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
        let project = Project::with_table(
            &format!("k: {schema}, Name: {{ type: string }}, name: {{ type: string }}"),
            &[],
        );
        project.edit("flow.yaml", "key: [/id]", "key: [/k]");
        materialize(&project, "postgres", server.config(), TABLE);
        project
    };

    let project = keyed("{ type: string, format: date-time }");
    project.feed(&[&[r#"{"id":1,"k":"2026-03-01T12:00:00Z","Name":"A","name":"b"}"#]]);
    project.ok(RUN);
    assert_eq!(server.sql("SELECT \"Name\", name FROM copy"), "A|b");
    project.feed(&[&[r#"{"id":2,"k":"2026-03-01T13:00:00+01:00"}"#]]);
    let refused = project.flowc(RUN);
    ["T12:00:00Z", "T13:00:00+01:00"].iter().for_each(|key| refused.failed_with(key));

    let project = keyed("{ type: string }");
    let long = String::from_iter(
        (0..400_u64).map(|n| format!("{:016x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15))),
    );
    project.feed(&[&[&json!({"id": 1, "k": long}).to_string()]]);
    let refused = project.flowc(RUN);
    ["`copy`", "`k`", "help: "].iter().for_each(|words| refused.failed_with(words));
}

#[test]
fn keys_that_sqlite_takes_for_one_number_are_both_named() {
    let project = Project::with_table("k: { type: number }", &[]);
    project.edit("flow.yaml", "key: [/id]", "key: [/k]");
    project.feed(&[&[r#"{"id":1,"k":9007199254740992}"#], &[r#"{"id":2,"k":9007199254740993}"#]]);
    let refused = project.flowc("run --engine sqlite --fixture in --to out.db");
    ["9007199254740992", "9007199254740993"].iter().for_each(|key| refused.failed_with(key));
}

#[test]
fn check_finds_columns_and_settings_that_a_destination_would_lose() {
    let check = |connector: &str, fields: &str, binding: &str, more: serde_json::Value| {
        let (project, mut config) = (
            Project::with_table(fields, &[]),
            json!({"address": "127.0.0.1:1", "user": "u", "password": "p"}),
        );
        more.as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| config[name] = value.clone());
        materialize(&project, connector, config, binding);
        project.flowc("check")
    };
    let long = "w".repeat(63);
    check("postgres", &format!("{long}1: {{}}, {long}2: {{}}"), TABLE, json!({}))
        .noted("cuts a name to 63 bytes");
    check("postgres", "xmax: {}", TABLE, json!({})).noted("cannot have a column `xmax`");
    check("clickhouse", "flowc_deleted: {}", TABLE, json!({}))
        .noted("cannot have a column `flowc_deleted`");
    check("sqlite", "Name: {}, name: {}", TABLE, json!({})).noted("has no column for `name`");
    check("postgres", "", TABLE, json!({"databse": "other"})).noted("did you mean `database`?");
    check("postgres", "", "resource: { table: copy, delta: true }", json!({}))
        .noted("ignores the setting `delta`");
    let typed =
        format!("{TABLE}, fields: {{ recommended: true, require: {{ n: {{ DDL: MONEY }} }} }}");
    check("postgres", "n: {}", &typed, json!({})).noted("ignores the setting `DDL`");
}
