//! CSV and TSV, as spreadsheets, databases and people save them.

use serde_json::{Value, json};
use testbed::{Postgres, Sql};

use crate::Project;
use crate::files::{gzip, utf16, zstd};

const FIELDS: &str = "zip_code: { type: string }, name: { type: string }, price: { type: number }, \
    paid: { type: boolean }, day: { type: string, format: date }";
const HEADER: &str = "id,zip_code,name,price,paid,day";
const ROWS: &str =
    "1,01234,\"Zoë \"\"Z\"\" Ng\",1234.5,true,2026-03-04\n2,500,,0.25,false,2026-12-31\n";

fn expected() -> Value {
    json!([
        {"id": 1, "zip_code": "01234", "name": "Zoë \"Z\" Ng", "price": 1234.5, "paid": true, "day": "2026-03-04"},
        {"id": 2, "zip_code": "500", "price": 0.25, "paid": false, "day": "2026-12-31"},
    ])
}

#[test]
fn every_saved_form_gives_the_same_rows() {
    let (project, clean) = (Project::copying(FIELDS), format!("{HEADER}\n{ROWS}"));
    let with = |changes: &[(&str, &str)]| {
        changes.iter().fold(clean.clone(), |text, (from, to)| text.replace(from, to))
    };
    let dated = |first, second| with(&[("2026-03-04", first), ("2026-12-31", second)]);
    let (first, second) = ROWS.split_at(ROWS.find("2,500").unwrap());
    let texts = [
        clean.clone(),
        clean.trim_end().into(),
        format!("\u{feff}{}", with(&[("\n", "\r\n")])),
        with(&[("\n", "\r")]),
        with(&[("\n", "\r\r\n")]),
        with(&[(",", ";")]),
        with(&[(",", "\t")]),
        with(&[(",", "|")]),
        format!("sep=;\n{}", with(&[(",", ";")])),
        with(&[(",", ";"), ("1234.5", "1.234,5"), ("0.25", "0,25")]),
        with(&[(",", ";"), ("1234.5", "1\u{202f}234,50"), ("0.25", "0,25")]),
        with(&[("1234.5", "\"1,234.50\"")]),
        with(&[("1234.5", "1.2345E+03"), ("0.25", ".25")]),
        with(&[("\n1,", "\n1.0,"), ("\n2,", "\n2.00,")]),
        with(&[(HEADER, "ID,ZIP_CODE,NAME,PRICE,PAID,DAY")]),
        with(&[(HEADER, "Id,Zip Code,Name ,Price,Paid?,Day")]),
        with(&[(HEADER, r#""id","zipCode","name","price","paid","day""#)]),
        with(&[(",", ", ")]),
        with(&[("\n", ",,\n")]),
        with(&[("\n", "\n\n,,,,,\n")]),
        format!("Orders, by day\nExported 2026-12-31\n\n{clean}"),
        format!("\u{feff}Orders;;;;;\r\n;;;;;\r\n{}", with(&[(",", ";"), ("\n", "\r\n")])),
        format!("\u{feff}{HEADER}\n{first}\u{feff}{HEADER}\n{second}"),
        format!(",{HEADER}\n0,{first}1,{second}"),
        with(&[("1,01234", "\"1\",\"01234\""), ("false", "\"false\"")]),
        with(&[("500,,", "500,\\N,")]),
        with(&[("true", "TRUE"), ("false", "False")]),
        with(&[("true", "t"), ("false", "f")]),
        with(&[("true", "Yes"), ("false", "No")]),
        with(&[("true", "1"), ("false", "0")]),
        dated("3/4/2026", "12/31/2026"),
        dated("04/03/2026", "31/12/2026"),
        dated("04.03.2026", "31.12.2026"),
        dated("2026/03/04", "2026/12/31"),
        dated("4-Mar-2026", "31-Dec-2026"),
        dated("\"March 4, 2026\"", "\"December 31, 2026\""),
        dated("20260304", "20261231"),
        dated("2026-03-04 00:00:00", "2026-12-31T00:00:00Z"),
    ];
    let others = [
        ("in.TSV", with(&[(",", "\t")]).into()),
        ("in.tsv", utf16(&with(&[(",", "\t"), ("\n", "\r\n")]))),
        ("in.csv.gz", gzip(&clean)),
        ("in.csv.zst", zstd(&clean)),
    ];
    for (name, bytes) in texts.map(|text| ("in.csv", text.into_bytes())).into_iter().chain(others) {
        project.write(name, &bytes);
        let outcome = project.load(name);
        assert!(
            outcome.status == 0 && outcome.rows() == expected(),
            "{:?} gave\n{}{}",
            String::from_utf8_lossy(&bytes),
            outcome.out,
            outcome.err
        );
    }
    project.write("in.txt", &clean);
    assert_eq!(project.load("in.txt --input-format csv").rows(), expected());
    project.load("in.txt").failed_with("--input-format");
}

#[test]
fn what_is_ambiguous_or_damaged_names_its_cause() {
    let project = Project::copying(FIELDS);
    let cases: [(&[u8], &str); 18] = [
        (b"id,day\n1,03/04/2026\n", "give --date-order dmy or mdy"),
        (b"id,day\n1,31/12/26\n", "a year of two digits"),
        (b"id,day\n1,46085\n", "in.csv:2: column `day`: \"46085\" is not a date"),
        (b"id,day\n1,2026-02-30\n", "\"2026-02-30\" is not a date"),
        (b"id,day\n1,2026-02-03 09:30\n", "has a time of day, but the field is a date"),
        (b"id;price\n1;1.234\n", "give --decimal-mark point or comma"),
        (b"id,price\n1,$5\n", "column `price`: \"$5\" is not a number"),
        (b"id,name\n1.23457E+15,a\n", "has been rounded, as a spreadsheet does"),
        (b"id,name\n1,\"a\nb\"\nx,c\n", "in.csv:4: column `id`: \"x\" is not an integer"),
        (b"id,name\n1,caf\xe9\n", "save the file as \"CSV UTF-8\""),
        (b"id,name\n1,Ng, Zoe\n", "the row has 3 cells, but the header has 2"),
        (b"id,name,price\n1,a,2\n2,b", "may have been cut short"),
        (b"id,name\n1,\"a\n2,b\n", "a quote opens a cell in this row, and is never closed"),
        (b"1,01234\n2,500\n", "the file has no header"),
        (b"name,price\na,1\n", "no column is named after `/id`"),
        (b"id,Name,NAME\n1,a,b\n", "two columns are named after `name`"),
        (b"", "the file is empty"),
        (b"{\"id\":1}\n", "this is JSON, and not CSV"),
    ];
    for (bytes, words) in cases {
        project.write("in.csv", bytes);
        project.load("in.csv").failed_with(words);
    }
    project.write("in.csv", "id;day;price\n1;03/04/2026;1.234\n");
    assert_eq!(
        project.load("in.csv --date-order dmy --decimal-mark comma").rows(),
        json!([{"id": 1, "day": "2026-04-03", "price": 1234}])
    );
    project.write("in.csv", "id,prize\n1,2\n");
    project.load("in.csv").noted("the schema does not declare `prize`");
}

#[test]
fn every_worker_reads_a_part_and_a_misfit_goes_to_the_rejects() {
    let project = Project::deriving("", "SELECT $id, length($text) AS text;");
    let row = |id: usize| match id {
        7_000 => "seven,x\n".to_owned(),
        _ => format!("{id},\"{}\n,\"\"\"\n", "x".repeat(id % 301)),
    };
    project.write("in.csv", format!("id,text\n{}", String::from_iter((1..=9_000).map(row))));
    let kept = (1..=9_000).filter(|id| *id != 7_000);
    let expected = Value::from_iter(kept.map(|id| json!({"id": id, "text": id % 301 + 3})));
    project.run("--input a/in=in.csv").failed_with("in.csv:14000: column `id`: \"seven\"");
    assert!(project.run("--input a/in=in.csv --rejects bad").rows() == expected);
    let rejected: Value = serde_json::from_str(&project.read("bad")).unwrap();
    assert!(rejected["line"] == 14_000 && rejected.to_string().contains("seven,x"), "{rejected}");
}

#[test]
fn a_folder_is_read_in_order_of_name() {
    let project = Project::copying(FIELDS);
    project.write("days/02.csv", "name;id\nlater;1\n");
    project.write("days/01.jsonl", "{\"id\":1,\"name\":\"first\"}\n{\"id\":2}\n");
    ["_SUCCESS", ".DS_Store"].iter().for_each(|name| project.write(&format!("days/{name}"), "?"));
    let expected = json!([{"id": 1, "name": "later"}, {"id": 2}]);
    assert_eq!(project.load("days --state state").rows(), expected);
    project.write("days/03.csv", "id,_meta/op\n2,d\nx,c\n");
    project.load("days --state state").failed_with("days/03.csv:3: column `id`");
    project.edit("days/03.csv", "x,c\n", "");
    let outcome = project.load("days --state state");
    outcome.noted("skipped what the state already has of 2 files");
    assert_eq!(outcome.rows(), json!([expected[0]]));
}

#[test]
fn what_postgres_copies_out_is_read_back() {
    let project = Project::copying(
        "text: { type: [string, 'null'] }, exact: { type: string, format: number }, yes: { type: boolean }, \
         at: { type: string, format: date-time }, list: { type: array, items: { type: string } }, data: { type: object }",
    );
    let server = Postgres::new().unwrap();
    server.sql(
        r#"CREATE TABLE t (id int, text text, exact numeric, yes bool, at timestamptz, list text[], data jsonb);
        INSERT INTO t VALUES (1, '', 12345678901234567890.10, true, '2026-02-03 04:05:06.5Z', '{"a,b",c}', '{"a": "b\""}'), (2, NULL, NULL, NULL, NULL, '{}', NULL)"#,
    );
    let mut psql = server.program("psql");
    psql.env("PGTZ", "Asia/Kolkata").args(["-c", "COPY t TO STDOUT CSV HEADER"]);
    project.write("in.csv", psql.output().unwrap().stdout);
    assert_eq!(
        project.load("in.csv").rows(),
        json!([
            {"id": 1, "text": "", "exact": "12345678901234567890.10", "yes": true, "at": "2026-02-03T09:35:06.5+05:30", "list": ["a,b", "c"], "data": {"a": "b\""}},
            {"id": 2, "text": null, "list": []},
        ])
    );
}
