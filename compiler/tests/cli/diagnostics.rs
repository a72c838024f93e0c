//! What `flowc check` says, as it is rendered.

use crate::Project;

const SOURCE: &str = r#"collections:
  a/in:
    key: [/id]
    schema:
      type: object
      required: [id, user, paid, amount]
      properties:
        id: { type: string }
        user: { type: string }
        paid: { type: boolean }
        amount: { type: number }
        tip: { type: [number, "null"] }
  a/out:
    key: [/user]
    schema:
      type: object
      reduce: { strategy: merge }
      properties:
        user: { type: string }
        large: { type: boolean }
        total: { type: number, reduce: { strategy: sum } }
"#;

fn project(rest: &str) -> Project {
    Project::new(&[("flow.yaml", &format!("{SOURCE}{rest}"))])
}

#[test]
fn faults_in_sql_have_their_line_column_and_hint() {
    let project = project(
        r#"    derive:
      using: { sqlite: { migrations: ["CREATE TABLE totals (user PRIMARY KEY, total);"] } }
      transforms:
        - name: block
          source: a/in
          shuffle: any
          lambda: |
            -- é is two bytes.
            SELECT $user, totl FROM totals WHERE $amout > 1;
            SELECT 'é', amount;
            DELETE FROM total;
        - { name: file, source: a/in, shuffle: any, lambda: file.sql }
"#,
    );
    project.write(
        "file.sql",
        "SELECT floor($amount);\r\nSELECT $user,\r\n\tcoalese($tip, 0);\r\nSELECT ‘a’;\r\nSELECT \
         $usr",
    );
    insta::assert_snapshot!(project.flowc("check").err);

    let outcome = project.flowc("check --format json");
    let report: serde_json::Value = serde_json::from_str(&outcome.out).unwrap();
    assert_eq!((outcome.status, &*outcome.err, &report["errors"]), (1, "", &9.into()));
    let misspelt = &report["diagnostics"][1];
    assert_eq!(
        ["file", "line", "column", "end_column", "help"].map(|name| misspelt[name].to_string()),
        ["\"flow.yaml\"", "30", "50", "56", "\"did you mean `$amount`?\""]
    );
}

#[test]
fn a_broken_migration_or_schema_hides_no_other_fault() {
    let project = project(
        r#"        odd: { typ: string }
    derive:
      using: { sqlite: { migrations: ["CREATE TABEL seen (id);"] } }
      transforms:
        - { name: t, source: a/in, shuffle: any, readDelay: soon, lambda: "INSERT INTO seen VALUES ($idd);" }
"#,
    );
    insta::assert_snapshot!(project.flowc("check").err);
}

#[test]
fn each_lint_draws_a_warning() {
    let project = project(
        r#"        name: { type: string, reduce: { strategy: maximize } }
    derive:
      using:
        sqlite:
          migrations:
            - CREATE TABLE recent (id PRIMARY KEY, user); CREATE TABLE seen (id PRIMARY KEY);
      transforms:
        - name: add
          source: a/in
          shuffle: { key: [/user] }
          lambda: |
            INSERT INTO recent VALUES ($id, $user);
            SELECT $user, $paid, $tip * 2 AS total;
            SELECT json_object('user', $user, 'large', $amount > 9);
            SELECT $user, json($flow_document);
        - name: expire
          source: a/in
          shuffle: { key: [/id] }
          readDelay: 1h
          lambda: DELETE FROM recent WHERE id = $id;
        - name: remember
          source: a/in
          shuffle: any
          lambda: INSERT OR IGNORE INTO seen VALUES ($id);
captures:
  a/capture: { endpoint: { connector: { image: source-kafka, config: {} } } }
"#,
    );
    let outcome = project.flowc("check");
    assert_eq!(outcome.status, 0, "{}", outcome.err);
    insta::assert_snapshot!(outcome.err);
    project.flowc("preview --name a/capture").failed_with("`a/capture` is a capture");
}

#[test]
fn the_near_miss_of_each_lint_draws_none() {
    let project = project(
        r#"        last: { type: string, format: date, reduce: { strategy: maximize } }
    derive:
      using:
        sqlite:
          migrations:
            - CREATE TABLE recent (id PRIMARY KEY, user); CREATE TABLE balances (user PRIMARY KEY, total);
      transforms:
        - name: add
          source: a/in
          shuffle: { key: [/user] }
          lambda: |
            INSERT INTO recent VALUES ($id, $user);
            INSERT INTO balances VALUES ($user, $amount) ON CONFLICT DO UPDATE SET total = total + $amount;
            SELECT $user, coalesce($tip, 0) AS total;
            SELECT $user, $tip AS total WHERE $tip IS NOT NULL;
            SELECT json_object('user', $user, 'large', json(iif($paid, 'true', 'false')));
        - { name: expire, source: a/in, shuffle: { key: [/user] }, readDelay: 1h, lambda: "DELETE FROM recent WHERE id = $id;" }
        - { name: credit, source: a/refunds, shuffle: { key: [/to] }, lambda: "UPDATE balances SET total = 0 WHERE user = $to;" }
"#,
    );
    assert_eq!(project.flowc("check").err, "no errors in 3 collections\n");
}

#[test]
fn flowctls_commands_and_flags_are_answered() {
    for (arguments, words) in [
        ("catalog test", "`flowc test`"),
        ("auth login", "use flowctl for that"),
        ("preview --sessions 2,1", "does not have flowctl's `--sessions`"),
        ("preview --timeout=30s", "ends when its input does"),
    ] {
        let outcome = Project::new(&[]).flowc(arguments);
        assert!(outcome.status == 2 && outcome.err.contains(words), "{arguments}: {}", outcome.err);
    }
}
