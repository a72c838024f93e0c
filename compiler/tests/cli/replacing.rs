//! `--replace`: whole exports as a stream of changes.

use serde_json::json;

use crate::Project;

#[test]
fn only_the_differences_flow() {
    let project = Project::starter();
    for engine in ["native", "sqlite"] {
        let night = |rows: &str| {
            project.write("orders.csv", format!("id,customer,cents\n{rows}"));
            project.flowc(&format!(
                "run --engine {engine} --state {engine} --input shop/orders=orders.csv --replace --changes --sorted"
            ))
        };
        night("1,north,500\n2,south,900\n3,west,5\n").noted("3 added, 0 changed, 0 removed");
        let second = night("4,north,1\n3,west,5\n1,north,100\n");
        second.noted("`shop/orders`: 1 added, 1 changed, 1 removed");
        assert_eq!(
            second.rows(),
            json!([
                {"_meta": {"op": "u"}, "customer": "north", "orders": 2, "cents": 101},
                {"_meta": {"op": "d"}, "customer": "south"},
            ])
        );
        assert_eq!(night("4,north,1\n3,west,5\n1,north,100\n").rows(), json!([]));
        night("1,north,500\n2,south,900\n3,west,5\n").noted("1 added, 1 changed, 1 removed");
        night("").noted("0 added, 0 changed, 3 removed");
    }
}

#[test]
fn a_cut_or_damaged_file_deletes_nothing() {
    let project = Project::copying("n: { type: integer }");
    let replace = |name: &str, bytes: &[u8], flags: &str| {
        project.write(name, bytes);
        project.load(&format!("{name} --replace --state state {flags}"))
    };
    let whole = "id,n\n1,10\n2,20\n3,30\n";
    let before = replace("in.csv", whole.as_bytes(), "").rows();
    let compressed = crate::files::gzip(whole);
    let cases: [(&str, &[u8], &str); 7] = [
        ("in.csv", b"id,n\n1,10\n2,2", "may have been cut short"),
        ("in.csv", b"id,n\n1,10\n2", "may have been cut short"),
        ("in.csv", b"", "the file is empty"),
        ("in.csv.gz", &compressed[..compressed.len() - 9], "cannot read `in.csv.gz`"),
        ("in.jsonl", b"", "may have been cut short"),
        ("in.jsonl", b"{\"id\":1,\"n\":10}\n{\"id\":2,", "may have been cut short"),
        ("in.parquet", b"PAR1", "not a whole Parquet file"),
    ];
    for (name, bytes, words) in cases {
        replace(name, bytes, "--rejects bad").failed_with(words);
        assert_eq!(project.flowc("run --engine sqlite --sorted --state state").rows(), before);
    }
    replace("in.csv", b"id,n\n1,10\n2,x\n", "").failed_with("\"x\" is not an integer");
    let unknown = replace("in.csv", b"id,n\n1,10\nx,20\n", "--rejects bad");
    unknown.noted("no row of `a/in` is deleted");
    assert_eq!(unknown.rows(), before);
    let kept = replace("in.csv", b"id,n\n1,10\n2,x\n", "--rejects bad");
    assert_eq!(kept.rows(), json!([before[0], before[1]]));
}

#[test]
fn a_row_that_merges_ends_as_the_file_has_it() {
    let project = Project::copying("n: { type: integer }");
    project.edit("flow.yaml", "required: [id],", "required: [id], reduce: { strategy: merge },");
    for row in [json!({"id": 1, "n": 1}), json!({"id": 1})] {
        project.write("in", format!("{row}\n"));
        assert_eq!(project.load("in --replace --state state").rows(), json!([row]));
    }
    project.write("flowc.toml", "[sources.\"a/in\"]\nkind = \"log\"");
    project.load("in --replace --state other").failed_with("log");
}
