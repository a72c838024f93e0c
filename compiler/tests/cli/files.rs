//! Files as people save them.

use std::io::Write;

use serde_json::Value;

use crate::Project;

pub fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

pub fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

/// The same values, each form under the name of its file.
fn saved_forms(values: &[Value]) -> Vec<(&'static str, Vec<u8>)> {
    let lines: String = values.iter().map(|value| format!("{value}\n")).collect();
    let pretty: String = values.iter().map(|value| format!("{value:#}\n")).collect();
    let (head, tail) = lines.split_at(lines.find('\n').unwrap() + 1);
    vec![
        ("windows", format!("\u{feff}{}", lines.replace('\n', "\r\n\r\n").trim_end()).into()),
        ("joined", format!("\u{feff}{head}\u{feff}{tail}").into()),
        ("utf16", utf16(&lines)),
        ("pretty", pretty.clone().into()),
        ("indented", format!("\t{}", pretty.replace('\n', "\r\n\t")).into()),
        ("wrapped", lines.replace(",\"c", ",\n\"c").into()),
        ("données.GZ", [gzip(head), gzip(tail)].concat()),
        ("a.jsonl.zst", [zstd(head), zstd(tail)].concat()),
    ]
}

fn values(text: &str) -> Vec<Value> {
    serde_json::Deserializer::from_str(text).into_iter().map(Result::unwrap).collect()
}

#[test]
fn every_form_of_a_fixture_gives_the_same_changes() {
    let project = Project::starter();
    let clean = project.run("--fixture fixture.jsonl --changes").out;
    assert_eq!(clean.lines().count(), 6);
    for (name, bytes) in saved_forms(&values(&project.read("fixture.jsonl"))) {
        project.write(name, bytes);
        assert_eq!(project.run(&format!("--fixture {name} --changes")).out, clean, "{name}");
    }
}

#[test]
fn every_form_of_a_dump_gives_the_same_changes() {
    let project = Project::starter();
    let acknowledgement = || serde_json::json!({"_meta": {"ack": true}});
    let document = |line: &Value| line.get(1).cloned().unwrap_or_else(acknowledgement);
    let mut documents: Vec<_> =
        values(&project.read("fixture.jsonl")).iter().map(document).collect();
    documents.pop();
    let clean = project.run("--fixture fixture.jsonl --changes").out;
    let array = Value::from(&documents[..]);
    let arrays = [
        ("array", array.to_string().into()),
        ("array.gz", gzip(&format!("\n{array:#}\n"))),
        (
            "arrays",
            format!("[]{}\n{}", Value::from(&documents[..2]), Value::from(&documents[2..])).into(),
        ),
    ];
    for (name, bytes) in saved_forms(&documents).into_iter().chain(arrays) {
        project.write(name, bytes);
        let outcome =
            project.run(&format!("--input shop/orders={name} --commit-every 3 --changes"));
        assert_eq!(outcome.out, clean, "{name}: {}", outcome.err);
    }
}

#[test]
fn anything_else_names_its_cause_and_line() {
    let project = Project::starter();
    let good = "{\"id\":1,\"customer\":\"a\",\"cents\":1}";
    let cases: [(&str, Vec<u8>, &str); 12] = [
        (
            "in",
            format!("[\n{good},\n{good}\n").into(),
            "in:4: the file ends before its array is closed",
        ),
        ("in", format!("[{good},\n]").into(), "in:2: the array has a trailing comma"),
        ("in", format!("[{good}\n{good}]").into(), "in:2: expected `,` or `]`"),
        ("in", format!("[{good},\n{{\n\"id\" 2}}]").into(), "in:3: malformed JSON: expected `:`"),
        ("in", format!("[\n{good},\n{{\n\"id\":\"x\"}}]").into(), "in:3: invalid document"),
        ("in", project.read("fixture.jsonl").into(), "with --fixture, not --input"),
        (
            "in",
            format!("{good}\n{{\n  \"id\": 2,\n  “cents”: 1\n}}").into(),
            "in:2: malformed JSON at line 4, column 3",
        ),
        ("in", b"{\"id\":1,\"customer\":\"caf\xe9\"}".into(), "the text is not UTF-8"),
        ("in", utf16(good)[2..].into(), "UTF-16 without a byte-order mark"),
        ("in", gzip(good), "must end in `.gz`"),
        ("in.gz", gzip(good)[..30].into(), "cannot read `in.gz` at line 1"),
        ("in.zst", good.into(), "cannot read `in.zst` at line 1"),
    ];
    for (name, bytes, words) in cases {
        project.write(name, bytes);
        project.run(&format!("--input shop/orders={name}")).failed_with(words);
    }
}

#[test]
fn a_line_that_was_cut_short_takes_no_other_with_it() {
    let project = Project::starter();
    project.write(
        "in",
        "{\"id\":1,\n{\"id\":2,\"customer\":\"a\",\"cents\":7}\n{\"id\":3,\"cus\n\n{\"id\":\"x\"}",
    );
    let outcome = project.run("--input shop/orders=in --rejects bad");
    assert_eq!(outcome.out, "[\"shop/spending\",{\"cents\":7,\"customer\":\"a\",\"orders\":1}]\n");
    assert_eq!(
        Vec::from_iter(values(&project.read("bad")).iter().map(|each| each["line"].as_i64())),
        [1, 3, 5].map(Some)
    );
}

#[test]
fn a_catalog_can_be_saved_on_windows_in_any_folder() {
    let project = Project::starter();
    let catalog = project.read("flow.yaml").replace('\n', "\r\n");
    for bytes in [format!("\u{feff}{catalog}").into(), utf16(&catalog)] {
        project.write("my café #1 100%/flow.yaml", bytes);
        let passed = project.command("test").arg("my café #1 100%").output().unwrap();
        assert!(passed.status.success(), "{}", String::from_utf8_lossy(&passed.stderr));
    }
    project.write("flow.yaml", b"# one\n# caf\xe9\n");
    project.flowc("check").failed_with("line 2 is not UTF-8");
}

/// A compressed file is read in order, and a plain one by ranges until a line is unusual.
#[test]
fn a_file_that_is_read_by_ranges_gives_what_it_gives_in_order() {
    let project = Project::deriving("", "SELECT $id, length($text) AS text;");
    let line = |id: usize| match id % 1000 {
        0 => "{\"commit\": true}\n".to_owned(),
        _ => format!("[\"a/in\",{{\"id\":{id},\"text\":\"{}\"}}]\r\n", "x".repeat(id % 301)),
    };
    let [head, tail] = [1..5_000, 5_000..9_001].map(|ids| String::from_iter(ids.map(line)));
    let long = format!("[\"a/in\",{{\"id\":0,\"text\":\"{}\"}}]\n", "x".repeat(700_000));
    for middle in
        ["", "\n", "[\"a/in\", {\n  \"id\": 0\n}]\n", &long, "[\"a/in\",{\"id\":\"zero\"}]\n"]
    {
        let text = [&head, middle, &tail].concat();
        let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        compressed.write_all(text.as_bytes()).unwrap();
        project.write("in.gz", compressed.finish().unwrap());
        project.write("in", text);
        let [ranged, in_order] = ["in", "in.gz"].map(|file| {
            project.flowc(&format!("run --fixture {file} --changes --sorted --workers 3"))
        });
        assert!(
            ranged.out.lines().count() >= 4_000 && ranged.out == in_order.out,
            "{}",
            ranged.err
        );
        assert_eq!(ranged.err, in_order.err.replace("in.gz", "in"));
        assert_eq!(ranged.err.contains("in:5000"), middle.contains("zero"), "{}", ranged.err);
    }
}
