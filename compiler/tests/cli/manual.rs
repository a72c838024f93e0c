//! What the manual and the skills show does work.

use std::process::Command;

use testbed::{ClickHouse, PASSWORD, Postgres, Sql};

use crate::{Outcome, Project, root};

/// Each fenced block of a page: what follows its opening fence, and its text.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("\n```")
        .skip(1)
        .step_by(2)
        .map(|block| block.split_once('\n').unwrap_or((block, "")))
        .collect()
}

/// Writes each block that is labelled with a file's name, and runs each `console` block, whose
/// commands follow a `$ ` and must print the lines below them.
fn follow(project: &Project, page: &str, prepare: impl Fn(&mut Command)) -> usize {
    let (flowc, mut folder, mut commands) =
        (std::path::Path::new(env!("CARGO_BIN_EXE_flowc")), String::new(), 0);
    let path = format!("{}:{}", flowc.parent().unwrap().display(), std::env::var("PATH").unwrap());
    for (label, text) in blocks(page) {
        if let Some((_, file)) = label.split_once(' ') {
            project.write(&format!("{folder}{file}"), format!("{text}\n"));
        }
        for step in format!("\n{text}").split("\n$ ").skip(1).filter(|_| label == "console") {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            if let Some(into) = command.strip_prefix("cd ") {
                folder += &format!("{into}/");
                continue;
            }
            let mut shell = Command::new("sh");
            shell
                .args(["-c", command])
                .current_dir(project.path(&folder))
                .env("PATH", &path)
                .envs(testbed::cache_settings());
            shell.envs(
                page.contains("typescript").then(|| ("FLOWC_DENO", testbed::deno().unwrap())),
            );
            prepare(&mut shell);
            let outcome = Outcome::of(shell.output().unwrap());
            let trimmed = |text: &str| {
                text.trim_end().lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
            };
            assert_eq!(outcome.status, 0, "{command}\n{}{}", outcome.out, outcome.err);
            assert!(
                expected.is_empty() || trimmed(&outcome.out) == trimmed(expected),
                "{command} gave\n{}",
                outcome.out
            );
            commands += 1;
        }
    }
    commands
}

fn page(path: &str) -> String {
    std::fs::read_to_string(root().join(path)).unwrap()
}

/// Pages are written for the usual ports.
fn follow_on(postgres: &Postgres, project: &Project, page: &str) -> usize {
    let server = postgres.program("psql");
    follow(
        project,
        &page.replace("localhost:5432", &format!("127.0.0.1:{}", postgres.port)),
        |shell| {
            shell.envs(server.get_envs().filter_map(|(name, value)| Some((name, value?))));
        },
    )
}

#[test]
fn the_readme_works() {
    assert!(follow(&Project::new(&[]), &page("README.md"), |_| {}) >= 3);
}

#[test]
fn the_page_on_views_works() {
    assert_eq!(follow(&Project::starter(), &page("docs/views.md"), |_| {}), 1);
}

#[test]
fn the_page_on_files_works() {
    assert_eq!(follow(&Project::new(&[]), &page("docs/files.md"), |_| {}), 5);
}

#[test]
fn the_cookbook_works_on_both_engines() {
    let page = page("docs/cookbook.md");
    for page in [page.replace("flowc run", "flowc run --engine sqlite"), page] {
        assert_eq!(follow(&Project::new(&[]), &page, |_| {}), 13);
    }
}

#[test]
fn the_page_on_moving_works() {
    assert_eq!(follow(&Project::starter(), &page("docs/moving.md"), |_| {}), 5);
}

#[test]
fn the_tutorial_works_on_postgres() {
    assert!(
        follow_on(&Postgres::new().unwrap(), &Project::new(&[]), &page("docs/tutorial.md")) >= 12
    );
}

#[test]
fn every_skill_is_installed_and_works_on_postgres_and_deno() {
    let (home, postgres) = (Project::new(&[]), Postgres::new().unwrap());
    home.ok("skills install");
    let skills: Vec<_> = std::fs::read_dir(home.path(".claude/skills"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    assert_eq!(skills.len(), 12);
    for name in &skills {
        let (skill, project) =
            (home.read(&format!(".claude/skills/{name}/SKILL.md")), Project::new(&[]));
        let header: serde_json::Value =
            serde_yaml::from_str(skill.split("---\n").nth(1).unwrap()).unwrap();
        assert!(
            header["name"] == **name && header["description"].as_str().unwrap().len() <= 1024,
            "{name}"
        );
        assert!(follow_on(&postgres, &project, &skill) >= 4, "{name}");
        assert!(
            ["op: u", "op: d"].iter().all(|change| project.read("flow.yaml").contains(change)),
            "{name}"
        );
    }

    let edited = format!(".claude/skills/{}/SKILL.md", skills[0]);
    home.write(&edited, "mine");
    assert!(home.flowc("skills install").err.contains("is kept") && home.read(&edited) == "mine");
    home.ok("skills install .claude/skills --force");
    assert_ne!(home.read(&edited), "mine");
}

#[test]
fn banking_runs_seven_patterns_from_postgres_to_clickhouse() {
    let (project, postgres, clickhouse) =
        (Project::example("banking"), Postgres::new().unwrap(), ClickHouse::new().unwrap());
    assert!(project.ok("test categories.flow.yaml").ends_with("1 passed, 0 failed\n"));
    project.edit("capture.flow.yaml", "localhost:5432", &format!("127.0.0.1:{}", postgres.port));
    project.write(
        "flowc.toml",
        format!(
            "{}[materializations.\"bank/clickhouse\"]\nurl = \"http://127.0.0.1:{}\"",
            project.read("flowc.toml"),
            clickhouse.port
        ),
    );
    project.ok("build warehouse.flow.yaml -o pipeline");
    let follow = |sql: &str| {
        postgres.sql(sql);
        let mut pipeline = Command::new(project.path("pipeline"));
        pipeline
            .args(["--live", "--once", "--state"])
            .arg(project.path("state"))
            .envs(testbed::cache_settings());
        assert!(
            pipeline
                .envs([("PGPASSWORD", PASSWORD), ("CLICKHOUSE_PASSWORD", PASSWORD)])
                .status()
                .unwrap()
                .success()
        );
        for (ours, theirs) in [
            (
                "count(), toInt64(sum(amount) * 100) FROM flow.approved",
                "count(*), sum(amount * 100)::int FROM payments WHERE status = 'approved'",
            ),
            (
                "sum(total_cents), max(largest_cents) FROM flow.account_totals",
                "sum(amount * 100)::int, max(amount * 100)::int FROM payments WHERE status = 'approved'",
            ),
            (
                "toInt64(sum(average_cents)) FROM flow.account_averages",
                "floor(avg(amount * 100)) FROM payments WHERE status = 'approved'",
            ),
            ("count() FROM flow.payment_tags", "sum(cardinality(tags)) FROM payments"),
            (
                "count(), max(JSONExtractString(flow_document, 'merchant')) FROM flow.payment_details",
                "count(*), max(name) FROM payments JOIN merchants USING (merchant_id)",
            ),
            (
                "sum(day_payments) FROM flow.velocity",
                "count(*) FROM payments AS a, payments AS b WHERE b.paid_at > a.paid_at - \
                 interval '24 hours' AND b.paid_at <= a.paid_at",
            ),
        ] {
            assert_eq!(
                clickhouse.sql(&format!("SELECT {ours} FINAL")),
                postgres.sql(&format!("SELECT {theirs}")),
                "{ours}"
            );
        }
        clickhouse.sql("SELECT name, category FROM flow.merchant_categories FINAL ORDER BY name")
    };
    let load =
        "INSERT INTO customers VALUES (gen_random_uuid(), 'Customer 1', 'c1@example.com', 'Graz');
        INSERT INTO accounts SELECT gen_random_uuid(), customer_id, 'current', 0 FROM customers;
        INSERT INTO merchants VALUES (gen_random_uuid(), 'Whole Foods Market', 'a'), \
        (gen_random_uuid(), 'Shell Gas Station', 'b');
        INSERT INTO payments SELECT gen_random_uuid(), account_id, merchant_id, n, 'approved', \
        '', now() - n * interval '5 hours', '{food,tap}'
            FROM accounts, merchants, generate_series(1, 30) AS n WHERE trade = 'a';";
    assert_eq!(
        follow(&(project.read("schema.sql") + load)),
        "Shell Gas Station|gas\nWhole Foods Market|grocery"
    );
    let change = "UPDATE merchants SET name = 'Delta Air Lines' WHERE trade = 'a'; DELETE FROM \
        merchants WHERE trade = 'b';
        UPDATE payments SET status = 'declined', tags = '{food}' WHERE amount > 25; DELETE FROM \
        payments WHERE amount < 4;";
    assert_eq!(follow(change), "Delta Air Lines|travel");
}
