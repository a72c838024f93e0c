//! `check` accepts what Estuary does, and warns where a lambda is unlikely to mean what it says.

use crate::{Project, derived};

const FIELDS: &str = "g: { type: integer }, n: { type: integer }, price: { type: string, format: \
    number }, at: { type: string, format: date-time }, tags: { type: array }";
const TABLE: &str =
    "CREATE TABLE seen (id INTEGER PRIMARY KEY, g INT, n INT, price REAL, at TEXT);";
const LOAD: &str = "REPLACE INTO seen VALUES ($id, $g, $n, $price, $at);";

fn said(schema: &str, lambdas: &[&str]) -> String {
    Project::with_table(FIELDS, &[derived("out", schema, TABLE, lambdas)]).flowc("check").err
}

/// `wrong` draws a warning with these words, and `mended` draws none but of its cost.
#[track_caller]
fn warns(words: &str, schema: &str, [wrong, mended]: [&str; 2]) {
    let [wrong, mended] = [wrong, mended].map(|query| said(schema, &[&format!("{LOAD} {query}")]));
    assert!(wrong.contains(words) && wrong.contains("help: "), "{wrong}");
    let mut said =
        mended.lines().filter(|line| line.starts_with("warning") || line.starts_with("error"));
    assert!(said.all(|line| line.contains("one change costs")), "{mended}");
}

#[test]
fn output_that_would_stay_draws_a_warning() {
    let grouped = |rest: &str| {
        format!("SELECT g AS id, count(*) AS n FROM seen WHERE g = $g GROUP BY g {rest};")
    };
    warns(
        "what the earlier read published stays",
        "",
        [&grouped("HAVING 3 > count(*)"), &grouped("HAVING count(*) > 3")],
    );
    let runs = "FROM (SELECT n, n - row_number() OVER (ORDER BY n) AS run FROM seen) GROUP BY run";
    warns(
        "the key `id` depends on the rows so far",
        "",
        [
            &format!("SELECT min(n) AS id {runs};"),
            &format!(
                "SELECT $g AS id, json_group_array(first) AS runs FROM (SELECT min(n) AS first {runs});"
            ),
        ],
    );
    warns(
        "the key `id` depends on the rows so far",
        "",
        [
            "SELECT id FROM seen ORDER BY n DESC, id LIMIT 3;",
            "SELECT $id, id AS best FROM seen ORDER BY n DESC, id LIMIT 1;",
        ],
    );
}

#[test]
fn a_total_of_only_the_earlier_rows_draws_a_warning_until_a_priority_mends_it() {
    let project = Project::with_table(
        FIELDS,
        &[derived(
            "out",
            "",
            TABLE,
            &[LOAD, "SELECT $id, 100 * $n / (SELECT sum(n) FROM seen) AS share;"],
        )],
    );
    project.flowc("check").noted("give `t0` a higher `priority`");
    project.edit("flow.yaml", "\"name\":\"t0\"", "\"name\":\"t0\",\"priority\":1");
    project.feed(&[&[r#"{"id":1,"n":1}"#, r#"{"id":2,"n":3}"#]]);
    assert_eq!(project.flowc("check").err, "no errors in 2 collections\n");
    assert!(project.ok("run --engine sqlite --fixture in").contains(r#"{"id":1,"share":25}"#));
}

#[test]
fn misnamed_inexact_quoted_and_misordered_values_draw_warnings() {
    warns(
        "name it `visits`",
        "properties: { visits: {} }",
        ["SELECT $id, 1 AS visit_count;", "SELECT $id, 1 AS visits, 2 AS more;"],
    );
    let sum = "reduce: { strategy: merge }, properties: { due: { type: number, reduce: { strategy: sum } } }";
    warns(
        "added up as a float",
        sum,
        [
            "SELECT $id, coalesce($price, 0) AS due;",
            "SELECT $id, coalesce(CAST(round($price * 100) AS INTEGER), 0) AS due;",
        ],
    );
    warns(
        "added up as a float",
        "",
        [
            "SELECT $g AS id, sum(price) AS due FROM seen;",
            "SELECT $g AS id, max(price) AS due FROM seen;",
        ],
    );
    let listed = |wrapper: &str| {
        format!(
            "SELECT json_object('id', $id, 'tags', {wrapper}((SELECT json_group_array(value) FROM json_each($tags))));"
        )
    };
    warns("older versions of SQLite", "", [&listed(""), &listed("json")]);
    warns(
        "orders the date-time `/at` as text",
        "",
        [
            "SELECT $g AS id, max(at) AS last FROM seen;",
            "SELECT $g AS id, max(unixepoch(at, 'subsec')) AS last FROM seen;",
        ],
    );
    let latest = "reduce: { strategy: maximize, key: [/at] }, properties: { at: { type: string, format: date-time } }";
    warns(
        "`maximize` orders the date-time",
        latest,
        ["SELECT $id, $at;", "SELECT $id, strftime('%Y-%m-%dT%H:%M:%fZ', $at) AS at;"],
    );
}

#[test]
fn a_boolean_that_stops_a_run_gets_the_help_that_check_gives() {
    let project = Project::with_table(
        "",
        &[derived(
            "out",
            "properties: { big: { type: boolean } }",
            "",
            &["SELECT $id, $id > 1 AS big;"],
        )],
    );
    project.feed(&[&[r#"{"id":1}"#]]);
    project.flowc("check").noted("json(iif(");
    project.flowc("run --engine sqlite --fixture in").failed_with("json(iif(");
}

#[test]
fn what_estuary_accepts_is_no_error() {
    let project = Project::with_table(
        "more: { type: [object, 'null'], if: { type: object }, then: { reduce: { strategy: merge } } }",
        &[],
    );
    project.edit(
        "flow.yaml",
        "schema: {",
        "projections: { other: /undeclared }, schema: { additionalProperties: { type: string }, \
         reduce: { strategy: merge },",
    );
    assert_eq!(project.flowc("check").err, "no errors in 1 collection\n");

    let retired = derived("old", "", "", &["SELECT $id, $gone;"])
        .replace("\"using\"", "\"shards\":{\"disable\":true},\"using\"");
    let project = Project::with_table("", &[retired, derived("new", "", "", &["SELECT $id;"])]);
    project.feed(&[&[r#"{"id":1}"#]]);
    let outcome = project.run("--fixture in");
    outcome.noted("`a/old` is disabled and cannot run");
    assert_eq!(outcome.out, "[\"a/new\",{\"id\":1}]\n");

    let binding = |name| format!("{{ source: other/{name}, resource: {{ table: {name} }} }}");
    let task = format!(
        "{{ endpoint: {{ connector: {{ image: materialize-sqlite }} }}, bindings: [{}, {}] }}",
        binding("a"),
        binding("b")
    );
    Project::new(&[("flow.yaml", &format!("materializations: {{ a/copy: {task} }}"))])
        .flowc("check")
        .noted("does not define its source");
}

#[test]
fn a_left_join_that_drops_its_padding_is_an_inner_one() {
    let tables = "CREATE TABLE child (id INTEGER PRIMARY KEY, g INT); \
        CREATE TABLE parent (id INTEGER PRIMARY KEY, n INT);";
    let children = "REPLACE INTO child VALUES ($id, $g); \
        SELECT c.id, p.n FROM child AS c LEFT JOIN parent AS p ON p.id = c.g WHERE c.id = $id \
        AND p.id NOTNULL;";
    let parents = "REPLACE INTO parent VALUES ($id, $n); SELECT id, $n FROM child WHERE g = $id;";
    let project = Project::with_table(
        FIELDS,
        &[derived("out", "", tables, &[children, parents]).replacen("[\"/id\"]", "[\"/g\"]", 1)],
    );
    assert_eq!(project.flowc("check").err, "no errors in 2 collections\n");
    project.edit("flow.yaml", " AND p.id NOTNULL", "");
    project.flowc("check").noted("whose match has not come yet");
}

#[test]
fn a_module_reads_an_undefined_source_as_if_it_were_declared() {
    let catalog = "collections: { a/out: { key: [/id], schema: { type: object, properties: { id: \
        { type: integer } } }, derive: { using: { python: { module: out.py } }, transforms: [{ \
        name: all, source: a/in, shuffle: any }] } } }";
    let module = "from a.out import Document, IDerivation

class Derivation(IDerivation):
    async def all(self, read):
        row = read.doc
        yield Document(id=row.id, seen=[row.m_meta.op, row.absent, row.place.town, \
        row.place['town'], getattr(row, 'absent', 7)])
";
    let project = Project::new(&[("flow.yaml", catalog), ("out.py", module)]);
    project.feed(&[&[r#"{"_meta":{"op":"c"},"id":1,"place":{"town":"Ely"}}"#]]);
    assert_eq!(
        project.ok("run --engine sqlite --fixture in"),
        "[\"a/out\",{\"id\":1,\"seen\":[\"c\",null,\"Ely\",\"Ely\",7]}]\n"
    );
}

/// Each of these would take longer than any test is given, if its cost doubled with every link.
#[test]
fn chains_are_checked_or_refused() {
    let chained = |hint: &str| {
        let links = String::from_iter(
            (1..=40).map(|n| format!(", c{n} AS {hint} (SELECT v + v AS v FROM c{})", n - 1)),
        );
        said("", &[&format!("WITH c0 AS (SELECT $n AS v){links} SELECT $id, v FROM c40;")])
    };
    assert!(chained("").contains("more than the limit of 64 MiB"));
    assert_eq!(chained("MATERIALIZED"), "no errors in 2 collections\n");

    let link = |n: usize| {
        let source = if n == 0 { "a/in".into() } else { format!("a/c{}", n - 1) };
        derived(&format!("c{n}"), "$ref: 'flow://inferred-schema'", "", &["SELECT $id, $price;"; 2])
            .replace("a/in", &source)
    };
    Project::with_table(FIELDS, &Vec::from_iter((0..60).map(link)))
        .flowc("check")
        .noted("no errors in 61 collections");
}

#[test]
fn a_float_as_text_draws_a_warning() {
    let labelled = |share: &str| format!("SELECT $id, {share} || '%' AS label;");
    warns(
        "a float is turned into text",
        "",
        [&labelled("($n / 3.0)"), &labelled("round($n / 3.0, 2)")],
    );
}
