//! `flowc preview`.

use crate::Project;

#[test]
fn it_prints_each_publication_unreduced() {
    let project = Project::starter();
    let documents =
        [(500, "north"), (250, "north"), (900, "south"), (100, "north"), (900, "south")].map(
            |(cents, customer)| {
                format!(r#"{{"cents":{cents},"customer":"{customer}","orders":1}}"#)
            },
        );
    let bare =
        project.flowc("preview --source flow.yaml --name shop/spending --fixture fixture.jsonl");
    assert_eq!(Vec::from_iter(bare.out.lines()), documents);
    let named = project.flowc("preview --fixture fixture.jsonl");
    assert_eq!(
        Vec::from_iter(named.out.lines()),
        documents.map(|each| format!(r#"["shop/spending",{each}]"#))
    );
    let table = project.flowc("preview --fixture fixture.jsonl --format table").out;
    assert!(
        table.starts_with(
            "shop/spending (5 rows)\ncustomer  cents  orders\nnorth     500    1\nnorth     250"
        ),
        "{table}"
    );
}

#[test]
fn it_honours_delays_and_self_reads() {
    let catalog = r#"
collections:
  a/in: { key: [/id], schema: &n { type: object, properties: { id: { type: integer }, at: { type: string } } } }
  a/out:
    key: [/id]
    schema: *n
    derive:
      using: { sqlite: {} }
      transforms:
        - { name: start, source: a/in, shuffle: any, readDelay: 1h, lambda: "SELECT $id;" }
        - { name: down, source: a/out, shuffle: any, lambda: "SELECT $id - 1 AS id WHERE $id % 10 > 0;" }
"#;
    let input =
        "{\"id\":2,\"at\":\"2026-01-01T00:00:00Z\"}\n{\"id\":10,\"at\":\"2026-01-01T01:00:00Z\"}";
    let project = Project::new(&[
        ("flow.yaml", catalog),
        ("flowc.toml", "sources.\"a/in\".clock = \"/at\""),
        ("in", input),
    ]);
    let early = project.flowc("preview --name a/out --input a/in=in");
    assert_eq!(early.out, "{\"id\":2}\n{\"id\":1}\n{\"id\":0}\n");
    assert!(early.err.contains("before the time of 1 delayed read"), "{}", early.err);
    let later = project.flowc("preview --name a/out --input a/in=in --now 2026-01-02T00:00:00Z");
    assert!(later.out.contains("{\"id\":10}\n") && later.err.is_empty(), "{}", later.err);
}

#[test]
fn without_data_it_says_how_to_get_some() {
    let outcome = Project::starter().flowc("preview");
    assert!(
        outcome.status == 2 && outcome.err.contains("flowctl collections read"),
        "{}",
        outcome.err
    );
}
