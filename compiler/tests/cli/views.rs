//! Collections that flowc.toml defines by a query.

use serde_json::json;
use testbed::Sql;

use crate::{Project, derived};

const FIELDS: &str = "g: { type: integer }, n: { type: integer }, up: { type: [integer, 'null'] }, \
    ok: { type: boolean }, note: { type: string }, price: { type: string, format: number }, tags: { type: array }";

/// `a/in`, and each view by its name, the columns of its key and its query.
fn with_views(views: &[(&str, &[&str], &str)], derivations: &[String]) -> Project {
    let project = Project::with_table(FIELDS, derivations);
    let view = |(name, key, sql): &(&str, &[&str], &str)| {
        let key = (!key.is_empty()).then(|| {
            format!("key = {}\n", json!(Vec::from_iter(key.iter().map(|part| format!("/{part}")))))
        });
        format!(
            "[views.\"a/{name}\"]\n{}sql = {}\n",
            key.unwrap_or_default(),
            json!(sql.replace("@", "\"a/in\""))
        )
    };
    project.write("flowc.toml", String::from_iter(views.iter().map(view)));
    project
}

fn checked(key: &[&str], sql: &str) -> crate::Outcome {
    with_views(&[("v", key, sql)], &[]).flowc("check")
}

#[test]
fn fields_keep_their_types_and_money_its_digits() {
    let project = with_views(
        &[
            ("all", &[], "SELECT count(*) AS rows, decimal_sum(price) AS due FROM @"),
            (
                "kept",
                &[],
                "SELECT id, ok, NOT ok AS not_ok, note, note || '' AS made, tags FROM @ WHERE id = 1",
            ),
            (
                "money",
                &[],
                "SELECT id, decimal_mul(price, '3') AS triple, decimal_sub(price, '0.2') AS less FROM @ WHERE decimal_cmp(price, '1') < 0",
            ),
            (
                "slow",
                &["id"],
                "SELECT id, ok, sum(id) OVER (ORDER BY id ROWS 1 PRECEDING EXCLUDE CURRENT ROW) AS last FROM @",
            ),
            ("whole", &[], "SELECT id, flow_document ->> 'other' AS other FROM @ WHERE id = 1"),
        ],
        &[derived("reader", "", "", &["SELECT $id, $triple;"]).replace("a/in", "a/money")],
    );
    project.feed(&[
        &[
            r#"{"id":1,"ok":true,"note":"[1]","tags":[1],"price":"0.10","other":7}"#,
            r#"{"id":2,"price":"5.555"}"#,
            r#"{"id":3,"ok":false,"price":"12345678901234567890.20"}"#,
        ],
        &[r#"{"_meta":{"op":"d"},"id":2}"#],
    ]);
    let expected = r#"["a/all",{"due":"12345678901234567890.30","rows":2}]
["a/kept",{"id":1,"made":[1],"not_ok":0,"note":"[1]","ok":true,"tags":[1]}]
["a/money",{"id":1,"less":"-0.10","triple":"0.3"}]
["a/reader",{"id":1,"triple":0.3}]
["a/slow",{"id":1,"last":null,"ok":true}]
["a/slow",{"id":3,"last":1,"ok":false}]
["a/whole",{"id":1,"other":7}]
"#;
    assert_eq!(project.run("--fixture in").out, expected);
    project.flowc("verify --fixture in").noted("a/slow");
    project.flowc("run --fixture in --native-only").failed_with("EXCLUDE");
    assert_eq!(
        project.run("--fixture in --name a/reader").out,
        "[\"a/reader\",{\"id\":1,\"triple\":0.3}]\n"
    );
}

#[test]
fn a_star_gives_the_declared_fields_and_an_undefined_source_any_that_are_named() {
    let project = with_views(
        &[("v", &["id"], "SELECT i.*, o.town FROM @ i JOIN \"b/other\" o ON o.id = i.g")],
        &[],
    );
    project.flowc("check").failed_with("[sources.\"b/other\"]");
    project.write(
        "flowc.toml",
        project.read("flowc.toml") + "[sources.\"b/other\"]\nkind = \"table\"\nkey = [\"/id\"]\n",
    );
    project.write(
        "in",
        "[\"a/in\",{\"id\":1,\"g\":2,\"more\":3}]\n[\"b/other\",{\"id\":2,\"town\":\"Ely\"}]",
    );
    let out = project.ok("run --engine sqlite --fixture in");
    assert!(
        out.contains(r#""g":2,"id":1,"n":null"#)
            && out.contains(r#""town":"Ely""#)
            && !out.contains("more"),
        "{out}"
    );
}

#[test]
fn a_fault_in_a_view_has_a_place_and_a_fix() {
    for (key, sql, words) in [
        (&[][..], "SELECT id FROM \"a/inn\"", ["there is no collection `a/inn`", "a/in"]),
        (&[], "SELECT id FROM a/in", ["syntax error", ""]),
        (&[], "SELECT id, prise FROM @", ["no such column: prise", "`price`"]),
        (&[], "SELECT g FROM @", ["cannot work out a key", "key = [\"/g\"]"]),
        (&["idd"], "SELECT id FROM @", ["no result column `idd`", "`id`"]),
        (&[], "SELECT id FROM \"a/v\"", ["`a/v` reads `a/v`", "WITH RECURSIVE"]),
        (&[], "SELECT $id FROM @", ["has no parameters", "leave out the `$`"]),
        (&[], "DELETE FROM @", ["has to be a SELECT", "only the query"]),
        (&[], "SELECT 1; SELECT 2", ["only one statement", "WITH"]),
    ] {
        let outcome = checked(key, sql);
        words.into_iter().chain(["flowc.toml:"]).for_each(|word| outcome.failed_with(word));
    }
    let cycle = with_views(
        &[("x", &[], "SELECT * FROM \"a/y\""), ("y", &[], "SELECT * FROM \"a/x\"")],
        &[],
    );
    cycle.flowc("check").failed_with("`a/x` reads `a/y` reads `a/x`");
}

#[test]
fn an_open_order_and_a_cross_product_draw_warnings() {
    for (words, wrong, mended) in [
        (
            "leaves open",
            "SELECT id FROM @ ORDER BY n LIMIT 2",
            "SELECT id FROM @ ORDER BY n, id LIMIT 2",
        ),
        (
            "leaves open",
            "SELECT id, row_number() OVER (ORDER BY n) AS place FROM @",
            "SELECT id, rank() OVER (ORDER BY n) AS place FROM @",
        ),
        (
            "pairs every row",
            "SELECT x.id, y.id AS other FROM @ x, @ y WHERE x.n + y.n = 4",
            "SELECT x.id, y.id AS other FROM @ x, @ y WHERE x.n = 4 - y.n",
        ),
    ] {
        checked(&[], wrong).noted(words);
        assert_eq!(checked(&[], mended).err, "no errors in 2 collections\n");
    }
}

#[test]
fn a_repeated_key_or_an_endless_recursion_publishes_nothing_of_its_commit() {
    let depth = "WITH RECURSIVE down (id, depth) AS (SELECT 1, 0 UNION ALL \
        SELECT i.id, depth + 1 FROM down JOIN @ i ON i.up = down.id) SELECT max(depth) AS depth FROM down";
    let project =
        with_views(&[("depth", &[], depth), ("groups", &["g"], "SELECT g, id FROM @")], &[]);
    let first: &[&str] = &[r#"{"id":1,"g":1}"#, r#"{"id":2,"g":2,"up":1}"#];
    project.feed(&[first]);
    let published = project.run("--fixture in --changes").out;
    for (change, words) in [
        (r#"{"id":3,"g":2,"up":2}"#, "`a/groups`, key [2]: the query gives two rows"),
        (r#"{"id":1,"g":1,"up":2}"#, "`a/depth`, in its query: "),
    ] {
        project.feed(&[first, &[change]]);
        for engine in ["native", "sqlite"] {
            let outcome =
                project.flowc(&format!("run --sorted --fixture in --changes --engine {engine}"));
            [words, "help: "].into_iter().for_each(|word| outcome.failed_with(word));
            assert_eq!(outcome.out, published);
        }
    }
}

#[test]
fn views_are_kept_in_a_state_and_a_destination_across_edits() {
    let project = Project::example("couriers");
    let totals = "[views.\"city/all\"]\nsql = 'SELECT sum(metres) AS metres FROM \"city/trips\"'\n";
    project.write("flowc.toml", project.read("flowc.toml") + totals);
    assert!(project.ok("test").ends_with("1 passed, 0 failed\n"));
    let replay = |fixture: &str| {
        project.ok(&format!("run --fixture {fixture} --state state --to out.db"));
        [
            "SELECT name, fees FROM earnings ORDER BY id",
            "SELECT name FROM leaders ORDER BY depot",
            "SELECT metres FROM \"all\"",
        ]
        .map(|sql| project.sqlite("out.db").sql(sql).replace('\n', " "))
    };
    assert_eq!(replay("fixture.jsonl"), ["Fox|4.1 Hare|0 Wren|6.2", "Fox Wren", "6500"]);

    project.edit("flowc.toml", "km DESC", "km");
    project.write(
        "more",
        r#"["city/trips", {"_meta": {"op": "c"}, "id": 4, "rider": 1, "metres": 1, "fee": "0.9"}]"#,
    );
    assert_eq!(replay("more"), ["Fox|5 Hare|0 Wren|6.2", "Hare Wren", "6501"]);
    assert_eq!(
        project.ok("show city/idle --state state").trim(),
        r#"["city/idle",{"id":2,"name":"Hare"}]"#
    );
}

#[test]
fn a_warning_about_rows_that_stay_shows_a_view_in_which_they_do_not() {
    let table = "CREATE TABLE seen (id INTEGER PRIMARY KEY, g INT, n INT); CREATE TABLE parent (id INTEGER PRIMARY KEY, n INT);";
    let load = |query: &str| vec![format!("REPLACE INTO seen VALUES ($id, $g, $n); {query}")];
    let padded = [
        "REPLACE INTO seen VALUES ($id, $g, $n); SELECT c.id, p.n FROM seen AS c LEFT JOIN parent AS p ON p.id = c.g WHERE c.id = $id;",
        "REPLACE INTO parent VALUES ($id, $n); SELECT id, $n FROM seen WHERE g = $id;",
    ];
    for (lambdas, expected) in [
        (
            padded.map(String::from).to_vec(),
            r#"{"id":1,"n":6} {"id":2,"n":6} {"id":3,"n":6} {"id":4,"n":null}"#,
        ),
        (
            load("SELECT $g AS id, count(*) AS n FROM seen WHERE g = $g HAVING count(*) < 3;"),
            r#"{"id":9,"n":1}"#,
        ),
        (load("SELECT id FROM seen ORDER BY n DESC, id LIMIT 2;"), r#"{"id":3} {"id":4}"#),
        (
            load("SELECT id, n FROM seen WHERE g = $g ORDER BY n DESC, id LIMIT 2;"),
            r#"{"id":2,"n":5} {"id":3,"n":6} {"id":4,"n":8}"#,
        ),
        (
            load("SELECT $id, 100 * $n / (SELECT sum(n) FROM seen) AS n;"),
            r#"{"id":1,"n":5} {"id":2,"n":25} {"id":3,"n":30} {"id":4,"n":40}"#,
        ),
    ] {
        let project = with_views(
            &[],
            &[derived("out", "", table, &Vec::from_iter(lambdas.iter().map(String::as_str)))],
        );
        let report: serde_json::Value =
            serde_json::from_str(&project.ok("check --format json")).unwrap();
        let mut helps = report["diagnostics"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|each| each["help"].as_str());
        let view = helps
            .find_map(|help| Some(&help[help.find("[views.")?..]))
            .unwrap_or_else(|| panic!("{report:#}"));
        project.write("flowc.toml", view);
        project.feed(&[&[
            r#"{"id":1,"g":3,"n":1}"#,
            r#"{"id":2,"g":3,"n":5}"#,
            r#"{"id":3,"g":3,"n":6}"#,
            r#"{"id":4,"g":9,"n":8}"#,
        ]]);
        let rows = project.ok("run --engine sqlite --fixture in --sorted --name a/out-view");
        assert_eq!(
            rows.replace("[\"a/out-view\",", "").replace("]\n", " ").trim(),
            expected,
            "{view}"
        );
    }
}

#[test]
fn rows_that_are_used_twice_can_have_one_use_shared() {
    let second =
        "SELECT * FROM (SELECT id, rank() OVER (ORDER BY id DESC) AS place FROM @) WHERE place = 2";
    let sql = format!(
        "SELECT l.id, r.id AS other, total FROM (SELECT id, sum(id) OVER (ORDER BY id + 2 GROUPS 1 PRECEDING) AS total FROM ({second})) l \
         FULL JOIN @ r ON l.id = r.n"
    );
    assert_eq!(checked(&["id", "other"], &sql).err, "no errors in 2 collections\n");
}
