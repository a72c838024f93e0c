//! Plans that keep a change cheap give the right values, and `explain` says what a change costs.

use crate::{Project, derived};

const FIELDS: &str = "g: { type: integer }, n: { type: integer }, price: { type: string }";
const TABLE: &str = "CREATE TABLE seen (id INTEGER PRIMARY KEY, g INT, n INT);";

#[test]
fn explain_opens_with_what_a_change_costs() {
    let stateful = |name, query: &str| {
        derived(
            name,
            "",
            TABLE,
            &[&format!("INSERT INTO seen SELECT $id, $g, $n ON CONFLICT DO NOTHING; {query}")],
        )
    };
    let project = Project::with_table(
        FIELDS,
        &[
            derived("copy", "", "", &["SELECT $id;"]),
            stateful("larger", "SELECT $id, count(*) AS c FROM seen WHERE g = $g AND n > $n;"),
            stateful(
                "ranked",
                "SELECT id, row_number() OVER (ORDER BY n + random()) AS place FROM seen;",
            ),
            stateful("values", "SELECT $id, count(DISTINCT n) AS c FROM seen WHERE g = $g;"),
        ],
    );
    let expected = "\
derivation  kind   runs as  state         a change costs
a/copy      table  native   none          its own row
a/larger    table  native   for each row  every row of its group
a/ranked    table  sqlite   for each row  every row
a/values    table  native   for each row  the reads that see it";
    assert_eq!(project.ok("explain").split("\n\n").next(), Some(expected));
}

#[test]
fn group_totals_and_nested_reductions_fall_back_as_rows_go() {
    let totals = "INSERT INTO seen VALUES ($id, $g, $n); \
        SELECT g AS id, count(DISTINCT n) AS kinds FROM seen WHERE g = $g GROUP BY g;";
    let strategies = "reduce: { strategy: merge }, properties: {
        top: { type: object, reduce: { strategy: maximize, key: [/n] } },
        sums: { type: object, reduce: { strategy: merge }, additionalProperties: { type: string, \
        format: number, reduce: { strategy: sum } } } }";
    let nested = "SELECT $g AS id, json_object('n', $n, 'row ' || $id, 1) AS top, \
        json_object('of ' || $n, $price) AS sums;";
    let project = Project::with_table(
        FIELDS,
        &[derived("nested", strategies, "", &[nested]), derived("totals", "", TABLE, &[totals])],
    );
    let plan = project.ok("explain");
    assert!(plan.contains("only the last read") && plan.contains("top: max by /n"), "{plan}");

    let rows = [
        r#"{"id":1,"g":7,"n":2,"price":"0.1"}"#,
        r#"{"id":2,"g":7,"n":2,"price":"0.2"}"#,
        r#"{"id":3,"g":7,"n":5,"price":"9"}"#,
    ];
    project.feed(&[&rows, &[r#"{"_meta":{"op":"d"},"id":3}"#]]);
    let changes = project.run("--fixture in --changes").out;
    let expected = r#"["a/nested",{"_meta":{"op":"u"},"id":7,"sums":{"of 2":"0.3"},"top":{"n":2,"row 1":1,"row 2":1}}]
["a/totals",{"_meta":{"op":"u"},"id":7,"kinds":1}]
{"commit":true}
"#;
    assert!(changes.ends_with(expected), "{changes}");

    project.feed(&[&rows, &[r#"{"id":4,"g":7,"n":2,"price":"NaN"}"#]]);
    project.run("--fixture in").failed_with("`/sums/of 2`");
}
