//! What the compiler must not conclude from a schema, a constraint or a collation.

use crate::{Project, derived};

#[test]
fn defaults_settings_conflicts_and_ties_give_what_sqlite_gives() {
    let fields = "note: { allOf: [{ type: string }, { default: null }] }, tag: { type: [string, \
        'null'] }, x: { type: number }, n: { type: integer }";
    let extremes = |column: &str| {
        format!(
            "INSERT INTO seen VALUES ($id, ${column}); SELECT 0 AS id, min(v) AS least, max(v) AS most FROM seen;"
        )
    };
    let project = Project::with_table(
        fields,
        &[
            derived(
                "default",
                "",
                "",
                &[
                    "SELECT $id, coalesce($note, 'none') AS note, $note IS NULL AS absent WHERE $id = 1;",
                ],
            ),
            derived(
                "flowc-runtime",
                "",
                "",
                &["SELECT $id, $n / 3 AS third, $n, $x WHERE $id = 4;"],
            ),
            derived(
                "pragma",
                "",
                "PRAGMA case_sensitive_like = true;",
                &["SELECT $id WHERE $tag LIKE 'oak';"],
            ),
            derived(
                "replaced",
                "",
                "CREATE TABLE sums (tag TEXT NOT NULL ON CONFLICT REPLACE DEFAULT 'oak' PRIMARY KEY, n INT);",
                &["INSERT INTO sums VALUES ($tag, $n) ON CONFLICT DO UPDATE SET n = n + $n \
                    RETURNING iif(tag = 'oak', 1, 0) AS id, n;"],
            ),
            derived("tied-numbers", "", "CREATE TABLE seen (id INT, v);", &[&extremes("x")]),
            derived(
                "tied-text",
                "",
                "CREATE TABLE seen (id INT, v TEXT COLLATE NOCASE);",
                &[&extremes("tag")],
            ),
        ],
    );
    project.feed(&[
        &[
            r#"{"id":1,"tag":null,"n":1,"x":2.0}"#,
            r#"{"id":2,"tag":"oak","n":5,"x":2}"#,
            r#"{"id":3,"tag":"OAK","n":0,"x":2}"#,
        ],
        &[
            r#"{"id":1,"tag":null,"n":4,"x":2.0}"#,
            r#"{"id":4,"tag":"Oak","n":500.0,"x":2.00000000000000000001}"#,
        ],
    ]);
    let expected = r#"["a/default",{"absent":1,"id":1,"note":"none"}]
["a/flowc-runtime",{"id":4,"n":500,"third":166,"x":2.0}]
["a/pragma",{"id":2}]
["a/replaced",{"id":0,"n":500}]
["a/replaced",{"id":1,"n":9}]
["a/tied-numbers",{"id":0,"least":2.0,"most":2.0}]
["a/tied-text",{"id":0,"least":"oak","most":"oak"}]
"#;
    assert_eq!(project.run("--fixture in").out, expected);
    let verified = project.flowc("verify --fixture in");
    verified.noted("`a/pragma` ran on SQLite on both sides, because a migration runs `PRAGMA case_sensitive_like`");
    verified.noted("agrees with SQLite");
}

#[test]
fn verify_allows_for_rounding_only_in_sums() {
    let lambda = "INSERT INTO seen VALUES ($x); SELECT $id, $x * 2 AS twice, (SELECT sum(x) FROM seen) / 2 AS half;";
    let reader =
        derived("reader", "", "", &["SELECT $id, $twice, $half + 1 AS more, random() AS luck;"])
            .replace("a/in", "a/sums");
    let sums = derived(
        "sums",
        "properties: { twice: {}, half: {} }",
        "CREATE TABLE seen (x REAL);",
        &[lambda],
    );
    let project = Project::with_table("x: { type: number }", &[sums, reader]);
    project.feed(&[&[r#"{"id":1,"x":0.1}"#]]);
    let verified = project.flowc("verify --fixture in");
    verified.noted("compared any floats in `/half` of `a/sums` to");
    verified.noted("compared any floats in `/more` of `a/reader` to");
    verified.noted("skipped `/luck` of `a/reader`");
}

#[test]
fn a_result_that_nests_too_deep_names_the_limit() {
    let project = Project::with_table(
        "text: { type: string }",
        &[derived("out", "", "", &["SELECT $id, $text;"])],
    );
    let nested = |depth: usize| {
        project.feed(&[&[&format!(
            r#"{{"id":1,"text":"{}{}"}}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        )]]);
        project.run("--fixture in")
    };
    assert!(nested(126).out.contains("\"text\":[["));
    [127, 500]
        .map(nested)
        .iter()
        .for_each(|outcome| outcome.failed_with("deeper than the limit of 127 levels"));
}

#[test]
fn keys_with_one_hash_are_both_updated() {
    // These two have the same 32-bit hash, as some pair among 80,000 keys is likely to.
    let [one, other] = [128_041, 166_513];
    let hash = |id: u32| xxhash_rust::xxh3::xxh3_64(format!("[{id}]").as_bytes()) as u32;
    assert_eq!(hash(one), hash(other));
    let schema = "reduce: { strategy: merge }, properties: { n: { type: integer, reduce: { strategy: sum } } }";
    let project = Project::with_table("n: {}", &[derived("out", schema, "", &["SELECT $id, $n;"])]);
    let [first, second] =
        [1, 2].map(|n| [one, other].map(|id| format!(r#"{{"id":{id},"n":{n}}}"#)));
    project.feed(&[&[&first[0], &first[1]], &[&second[0], &second[1]]]);
    let totals = project.run("--fixture in --changes").rows();
    assert_eq!(
        Vec::from_iter(totals.as_array().unwrap().iter().map(|row| &row["n"])),
        [1, 1, 2, 2]
    );
}
