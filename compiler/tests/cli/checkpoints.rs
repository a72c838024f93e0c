//! Restarts from a checkpoint, and state beyond `--memory`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use flowc_runtime::run::watch::Measurement;
use testbed::Sql;

use crate::state::{COMMIT, fact, project, row, sum, total};
use crate::{Outcome, Project, derived, root};

/// Adds `lines`. Gives how many documents each source has read, and how many rows each reduction has given.
fn work(project: &Project, lines: &str, flags: &str) -> (Outcome, BTreeMap<String, u64>) {
    project.write("in", lines);
    let outcome = project
        .flowc(&format!("run --state state --fixture in --no-resume --measurements work {flags}"));
    assert_eq!(outcome.status, 0, "{}", outcome.err);
    let mut work = BTreeMap::new();
    for each in serde_json::from_str::<Vec<Measurement>>(&project.read("work")).unwrap() {
        *work.entry(each.collection).or_default() += match &*each.kind {
            "source" => each.rows_in,
            "reduce" => each.rows_out,
            _ => 0,
        };
    }
    (outcome, work)
}

fn rows(count: u64) -> String {
    (0..count).map(|id| row(id, 1)).collect()
}

fn checkpoint_files(project: &Project) -> Vec<PathBuf> {
    let files = std::fs::read_dir(project.path("state/checkpoint")).unwrap();
    let mut paths: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    paths.sort_by_key(|path| path.metadata().unwrap().len());
    paths
}

#[test]
fn a_restart_reads_only_new_input_and_an_edit_only_what_it_changes() {
    let project = project();
    work(&project, &(rows(500) + &fact(1) + &fact(2)), "--changes");
    let (restart, done) = work(&project, &row(1, 5), "--changes");
    assert_eq!((restart.err.as_str(), done["s/rows"], done["s/facts"]), ("", 1, 0));
    assert!(restart.out.contains("\"n\":504"), "{}", restart.out);

    // The final state comes from the operators, even where it stems from a log.
    let (state, done) = work(&project, "", "--sorted");
    assert_eq!((state.out, done["s/rows"], done["s/facts"]), (sum(3) + &total(504), 0, 0));

    project.edit("flow.yaml", r#"0 AS "all", $n"#, r#"0 AS "all", $n * 2 AS n"#);
    let (edited, done) = work(&project, "", "--sorted");
    // The source now has to decode the field.
    edited.noted("computing again `s/rows`, `s/total`\n");
    assert_eq!((edited.out, done["s/facts"]), (sum(3) + &total(1008), 0));
    project.edit("flow.yaml", "$n * 2", "$n * 3");
    let (edited, done) = work(&project, "", "--sorted");
    edited.noted("computing again `s/total`\n");
    assert_eq!((edited.out, done["s/rows"], done["s/facts"]), (sum(3) + &total(1512), 0, 0));
    let (again, done) = work(&project, &row(2, 2), "--sorted");
    assert_eq!((again.out, again.err, done["s/rows"]), (sum(3) + &total(1515), String::new(), 1));
}

#[test]
fn a_checkpoint_that_does_not_serve_is_set_aside_and_made_again() {
    let project = project();
    let run = |flags: &str| work(&project, "", &format!("--sorted {flags}"));
    let is_mended = |flags: &str, reason: &str| {
        let (outcome, _) = run(flags);
        outcome.noted("the checkpoint is set aside, since ");
        outcome.noted(reason);
        assert_eq!(outcome.out, total(20_000));
        let (next, done) = run(flags);
        assert_eq!((next.err, done["s/rows"]), (String::new(), 0));
        project.ok("state check --state state");
    };
    work(&project, &rows(20_000), "--workers 2");
    is_mended("--workers 1", "it is for 2 workers, not 1");

    std::fs::remove_file(&checkpoint_files(&project)[1]).unwrap();
    project.flowc("state check --state state").failed_with("no input is lost");
    is_mended("--workers 1", "is damaged");

    // A page is checked only once it is needed, in the middle of a run.
    let largest = checkpoint_files(&project).pop().unwrap();
    let mut bytes = std::fs::read(&largest).unwrap();
    bytes[40] ^= 1;
    std::fs::write(&largest, bytes).unwrap();
    project.flowc("state check --state state").failed_with("page 0 fails its checksum");
    project.write("again", (0..20_000).map(|id| row(id, 2)).collect::<String>());
    let outcome = project.flowc("run --state state --fixture again --workers 1");
    outcome.noted("page 0 fails its checksum; computing again");
    assert_eq!(outcome.out, total(40_000));
    project.ok("state check --state state");
}

#[test]
fn the_tables_of_the_sqlite_operator_are_restored() {
    let migration = "CREATE TABLE seen (id INTEGER); CREATE TEMP TABLE last (id INTEGER);
        CREATE TRIGGER noted AFTER INSERT ON seen BEGIN SELECT 1; END;";
    let lambda = "INSERT INTO seen VALUES ($id); INSERT INTO last VALUES ($id);
        SELECT $id, (SELECT count(*) FROM seen) + (SELECT sum(id) FROM last) AS n;";
    let project = Project::with_table("", &[derived("out", "", migration, &[lambda])]);
    let add = |ids: &[u64]| {
        let lines: String = ids.iter().map(|id| format!("[\"a/in\",{{\"id\":{id}}}]\n")).collect();
        let (outcome, done) = work(&project, &lines, "--changes");
        (outcome.out, done["a/in"])
    };
    add(&[1, 2, 3]);
    let expected =
        "[\"a/out\",{\"_meta\":{\"op\":\"c\"},\"id\":10,\"n\":20}]\n".to_owned() + COMMIT;
    assert_eq!(add(&[10]), (expected, 1));
}

#[test]
fn a_destination_goes_on_from_the_checkpoint_unless_it_has_lost_its_rows() {
    let project = project();
    let totals = || project.sqlite("out.db").sql("SELECT n FROM total");
    work(&project, &rows(100), "--to out.db");
    let (_, done) = work(&project, &row(1, 5), "--to out.db");
    assert_eq!((totals(), done["s/total"]), ("104".into(), 2));

    std::fs::copy(project.path("out.db"), project.path("old.db")).unwrap();
    work(&project, &row(2, 5), "--to out.db");
    std::fs::rename(project.path("old.db"), project.path("out.db")).unwrap();
    let (_, done) = work(&project, "", "--to out.db");
    assert_eq!((totals(), done["s/rows"]), ("108".into(), 0));

    // The interpreter makes no checkpoints, so the table is now ahead of the last one.
    project.write("in", row(3, 5));
    project.ok("run --engine sqlite --state state --fixture in --to out.db");
    work(&project, &row(4, 5), "--to out.db");
    assert_eq!(totals(), "116");
}

#[test]
fn results_are_the_same_with_hardly_any_memory() {
    let project = Project::example("banking");
    for flags in ["--sorted", "--sorted --changes"] {
        let run = |more: &str| project.ok(&format!("run --fixture fixture.jsonl {flags} {more}"));
        assert_eq!(run("--memory 1KB --workers 2"), run("--engine sqlite"));
    }
    let mut command = project.command("run --fixture fixture.jsonl --memory 1KB");
    let no_room = Outcome::of(command.env("TMPDIR", project.path("none")).output().unwrap());
    no_room.failed_with("give more --memory");
    for size in ["512", "lots", "0MB"] {
        let outcome = project.flowc(&format!("run --fixture fixture.jsonl --memory {size}"));
        assert!(outcome.status == 2 && outcome.err.contains("such as 512MiB"), "{}", outcome.err);
    }
}

#[test]
fn a_first_load_that_waits_on_disk_arrives_whole() {
    let project =
        Project::with_table("text: {}", &[derived("out", "", "", &["SELECT $id, $text;"])]);
    let line = |id: u64, op: &str| {
        format!(
            "[\"a/in\",{{\"_meta\":{{\"op\":\"{op}\"}},\"id\":{id},\"text\":\"{}\"}}]\n",
            op.repeat(100_000)
        )
    };
    let first: String = (0..400).map(|id| line(id, "c")).collect();
    project.write("in", first + COMMIT + &line(1, "d") + &line(2, "u"));
    project.ok("run --fixture in --state state --to out.db");
    let found = project
        .sqlite("out.db")
        .sql("SELECT count(*) || ' ' || sum(flow_document LIKE '%uuu%') FROM out");
    assert_eq!(found, "399 1");
}

#[test]
fn rewriting_the_same_rows_leaves_the_state_no_larger() {
    let (project, mut sizes) = (project(), Vec::new());
    for round in 0..12 {
        let lines: String = (0..3000).map(|id| row(id, round)).collect();
        work(&project, &lines, "--changes --workers 1");
        let status: serde_json::Value =
            serde_json::from_str(&project.ok("status --state state --format json")).unwrap();
        let listed = status["checkpoint"]["bytes"].as_u64().unwrap();
        assert_eq!(
            checkpoint_files(&project)
                .iter()
                .map(|file| file.metadata().unwrap().len())
                .sum::<u64>(),
            listed
        );
        sizes.push(listed + status["input_bytes"].as_u64().unwrap());
    }
    assert!(
        sizes[6..].iter().max() <= sizes[..6].iter().max().map(|most| most * 5 / 4).as_ref(),
        "{sizes:?}"
    );
}

/// The folder is as format 2 was first written, and must never be made again.
#[test]
fn format_2_opens() {
    let project = project();
    let sample = root().join("compiler/tests/cli/state-format-2");
    for folder in ["", "checkpoint"] {
        for file in std::fs::read_dir(sample.join(folder))
            .unwrap()
            .flatten()
            .filter(|file| file.path().is_file())
        {
            let name = format!("state/{folder}/{}", file.file_name().display());
            project.write(&name, std::fs::read(file.path()).unwrap());
        }
    }
    assert!(project.ok("state check --state state").contains("and the checkpoint of commit 3"));
    let (outcome, _) = work(&project, &(row(1, 7) + &fact(100)), "--sorted --workers 1");
    outcome.noted("it is from another build of flowc");
    assert_eq!(outcome.out, sum(111) + &total(27));
}
