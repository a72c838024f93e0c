//! With `--rejects`, a read that fails is undone and reported, and counts again once it is mended.

use serde_json::Value;

use crate::{Project, derived};

#[test]
fn failing_reads_and_invalid_results_are_set_aside_on_both_engines() {
    let counting = "INSERT INTO seen VALUES ($id); \
        SELECT $id, (SELECT count(*) FROM seen) AS place, $text ->> 'n' AS n;";
    let sum = "reduce: { strategy: merge }, properties: { n: { type: integer, maximum: 5, \
        reduce: { strategy: sum } } }";
    let project = Project::with_table(
        "text: { type: string }",
        &[
            derived("counted", "", "CREATE TABLE seen (id INT);", &[counting]),
            derived(
                "plain",
                "properties: { text: { type: string } }",
                "",
                &["SELECT $id, $text WHERE $id = 2;"],
            ),
            derived("summed", sum, "", &["SELECT 0 AS id, length($text) - 1 AS n WHERE $id < 3;"]),
        ],
    );
    let broken =
        [r#"{"id":1,"text":"oops!!"}"#, r#"{"id":2,"text":"[]"}"#, r#"{"id":3,"text":"3"}"#];
    project.feed(&[&broken]);
    project.run("--fixture in").failed_with("malformed JSON");

    let outcome = project.run("--fixture in --rejects rejected");
    outcome.noted("2 failing reads, 1 invalid result rejected");
    assert_eq!(
        outcome.out,
        "[\"a/counted\",{\"id\":2,\"n\":null,\"place\":1}]\n[\"a/counted\",{\"id\":3,\"n\":null,\"place\":2}]\n"
    );
    let first: Value =
        serde_json::from_str(project.read("rejected").lines().next().unwrap()).unwrap();
    assert_eq!(
        [&first["collection"], &first["transform"], &first["reason"]],
        ["a/counted", "t0", "malformed JSON"]
    );

    project.feed(&[&broken, &[r#"{"id":1,"text":"1"}"#, r#"{"id":2,"text":"22"}"#]]);
    assert_eq!(project.run("--fixture in --rejects rejected").out, project.run("--fixture in").out);
    project.flowc("verify --fixture in --rejects rejected").noted("agrees with SQLite");
}

const STORED: &str = "run --engine sqlite --state state --input a/in=in";

fn counting() -> Project {
    let schema = "reduce: { strategy: merge }, properties: { n: { type: integer, reduce: { strategy: sum } } }";
    let project =
        Project::with_table("", &[derived("out", schema, "", &["SELECT 0 AS id, 1 AS n;"])]);
    project.write("flowc.toml", "[sources.\"a/in\"]\nkind = \"log\"");
    project
}

#[test]
fn a_line_that_is_half_written_does_not_make_earlier_ones_count_twice() {
    let project = counting();
    for (text, count) in [("{\"id\":1}\n{\"i", 1), ("{\"id\":1}\n{\"id\":2}\n", 2)] {
        project.write("in", text);
        assert_eq!(
            project.ok(&format!("{STORED} --rejects rejected")),
            format!("[\"a/out\",{{\"id\":0,\"n\":{count}}}]\n")
        );
    }
}

#[test]
fn lines_that_are_skipped_as_known_are_counted_and_can_be_taken() {
    let project = counting();
    project.write("in", "{\"id\":1}\n");
    project.ok(STORED);
    project.write("in", "{\"id\":1}\n{\"id\":2}\n");
    let resumed = project.flowc(STORED);
    resumed.noted("1 line");
    resumed.noted("--no-resume");
    assert!(project.ok(&format!("{STORED} --no-resume")).contains("\"n\":4"));
}

#[test]
fn a_file_of_which_every_line_is_rejected_gets_a_likely_cause() {
    let project = counting();
    project.write("in", "id,n\n1,2\n");
    project.flowc("run --engine sqlite --input a/in=in --rejects rejected").noted("every line");
}

#[test]
fn a_change_log_that_ends_in_half_a_line_is_mended() {
    let (project, command) = (counting(), format!("{STORED} --changes --out out"));
    project.write("in", "{\"id\":1}\n");
    project.ok(&command);
    let log = std::fs::read_dir(project.path("out/a")).unwrap().next().unwrap().unwrap().path();
    std::fs::write(&log, std::fs::read_to_string(&log).unwrap() + "{\"id\":0,\"").unwrap();
    project.write("in", "{\"id\":2}\n");
    project.ok(&command);
    let text = std::fs::read_to_string(log).unwrap();
    assert!(
        text.contains("\"n\":2")
            && text.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()),
        "{text}"
    );
}
