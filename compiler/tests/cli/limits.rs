//! Input past a stated limit is refused, and input at it is not.

use crate::Project;

const RUN: &str = "run --engine sqlite --input a/in=in";
const ENDLESS: &str =
    "WITH RECURSIVE c(n, text) AS (SELECT 1, 'x' UNION ALL SELECT n + 1, text FROM c)";

#[test]
fn a_document_has_a_size_and_a_depth() {
    let project = Project::deriving("", "SELECT $id, length($text) AS text;");
    let nested = |depth: usize| {
        format!("{{\"id\":1,\"text\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1))
    };
    project.write("in", nested(127));
    assert_eq!(project.run("--input a/in=in").out, "[\"a/out\",{\"id\":1,\"text\":252}]\n");
    for deep in [nested(128), nested(1_000_000), format!("[{}]", nested(1_000_000))] {
        project.write("in", deep);
        project.run("--input a/in=in").failed_with("nested deeper than the limit of 127 levels");
    }
    let huge = format!("{{\"id\":1,\"text\":\"{}\"}}", "x".repeat(64 << 20));
    for form in [format!("\n{huge}"), format!("[\n{huge}]")] {
        project.write("in", form);
        project
            .flowc("run --input a/in=in")
            .failed_with("in:2: the document is longer than the limit of 64 MiB");
    }
}

#[test]
fn yaml_has_a_depth_and_an_expansion() {
    let check = |catalog: String| Project::new(&[("flow.yaml", &catalog)]).flowc("check");
    check("[".repeat(200_000)).failed_with("deeper than the limit of 100 levels");
    check("- ".repeat(200_000)).failed_with("deeper than the limit of 100 levels");
    let laughs: String = (1..12)
        .map(|at| format!("a{at}: &a{at} [{}]\n", format!("*a{},", at - 1).repeat(9)))
        .collect();
    check(format!("a0: &a0 x\n{laughs}")).failed_with("aliases expand this file past the limit");
    check(format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(9999)))
        .failed_with("aliases expand");
}

#[test]
fn a_catalog_has_a_number_of_files() {
    let imports: Vec<_> = (0..10_000).map(|copy| format!("empty.yaml?{copy}")).collect();
    let project =
        Project::new(&[("flow.yaml", &format!("import: {imports:?}")), ("empty.yaml", "")]);
    project.flowc("check").failed_with("more than the limit of 10000 files");
}

#[test]
fn a_schema_has_a_size_once_its_references_are_followed() {
    let check = |levels: usize, names: &[&str]| {
        let level = |at: usize| {
            let child = serde_json::json!({"$ref": format!("#/$defs/{}", at + 1)});
            (
                at.to_string(),
                serde_json::json!({"properties": serde_json::Value::from_iter(names.iter().map(|name| (*name, child.clone())))}),
            )
        };
        let defined = serde_json::Value::from_iter(
            (0..levels).map(level).chain([(levels.to_string(), true.into())]),
        );
        let schema = serde_json::json!({"type": "object", "$defs": defined, "$ref": "#/$defs/0", "properties": {"id": {"type": "integer"}}});
        Project::new(&[(
            "flow.yaml",
            &format!("collections: {{ a/in: {{ key: [/id], schema: {schema} }} }}"),
        )])
        .flowc("check")
    };
    assert_eq!(check(8, &["a", "b"]).status, 0);
    check(40, &["a", "b"]).failed_with("limit");
    check(5000, &["a"]).failed_with("limit");
}

#[test]
fn sql_has_a_depth() {
    let sum = |terms: usize| format!("SELECT $id, $id{} AS text;", " + $id".repeat(terms - 1));
    assert_eq!(
        Project::deriving("", &sum(900)).run("--input a/in=in").out,
        "[\"a/out\",{\"id\":1,\"text\":900}]\n"
    );
    Project::deriving("", &sum(100_000)).flowc("check").failed_with("maximum depth 1000");
    let parentheses = format!("SELECT {}1{};", "(".repeat(100_000), ")".repeat(100_000));
    Project::deriving("", &parentheses).flowc("check").failed_with("limit");
}

#[test]
fn one_call_cannot_go_on_for_ever() {
    let run = |lambda: String| Project::deriving("", &lambda);
    let counting = run(format!("{ENDLESS} SELECT $id, count(*) AS text FROM c;"));
    counting.flowc(RUN).failed_with("at in:1: the SQL went past the limit");
    counting.flowc("run --input a/in=in").failed_with("at in:1: a recursive CTE has not ended");
    run(format!("{ENDLESS} SELECT n AS id, zeroblob(1000) AS text FROM c;"))
        .flowc(RUN)
        .failed_with("documents or 256 MiB");
    run(format!("{ENDLESS} SELECT n AS id FROM c ORDER BY randomblob(100000);"))
        .flowc(RUN)
        .failed_with("512 MiB of memory");
    run(format!(
        "{} SELECT count(*) AS id FROM c WHERE text;",
        ENDLESS.replace("text FROM", "text || text FROM")
    ))
    .flowc(RUN)
    .failed_with("limit");
    Project::deriving(&format!("{ENDLESS} SELECT count(*) FROM c;"), "SELECT $id;")
        .flowc("check")
        .failed_with("went past the limit");
}

#[test]
fn a_derivation_cannot_read_itself_for_ever() {
    let project = Project::deriving("", "SELECT $id;");
    let again = r#""transforms": [{"name": "again", "source": "a/out", "shuffle": "any", "lambda": "SELECT $id;"},"#;
    project.write("flow.yaml", project.read("flow.yaml").replace(r#""transforms": ["#, again));
    project.flowc(RUN).failed_with("keeps reading its own output");
}
