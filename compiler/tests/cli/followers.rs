//! Several processes with a state or a destination, of which process 0 leads.

use testbed::{Sql, free_port};

use crate::cluster::{bank, changes, run_all};
use crate::state::COMMIT;
use crate::{Outcome, Project, root};

pub const SECRET: &str = "0123456789abcdef-only-for-tests\n";

/// Writes a hosts file for so many processes on loopback.
pub fn list_hosts(project: &Project, processes: usize) {
    let hosts = (0..processes).map(|_| format!("127.0.0.1:{}\n", free_port()));
    project.write("hosts", String::from_iter(hosts));
}

/// Runs a process on each of the `states`.
fn run_on(project: &Project, states: &[&str], flags: &str) -> Vec<Outcome> {
    list_hosts(project, states.len());
    let flags = Vec::from_iter(states.iter().map(|state| format!("--state {state} {flags}")));
    run_all(project, &Vec::from_iter(flags.iter().map(String::as_str)))
}

/// The leader's outcome, once all have succeeded.
#[track_caller]
fn lead(project: &Project, states: &[&str], flags: &str) -> Outcome {
    let mut outcomes = run_on(project, states, flags);
    for follower in outcomes.drain(1..) {
        follower.noted("process 0 reads the input and writes the output");
        assert_eq!(follower.out, "");
    }
    outcomes[0].noted("");
    outcomes.remove(0)
}

fn interpret(project: &Project, flags: &str) -> Outcome {
    let mut command = project.command(&format!("run --engine sqlite {flags}"));
    Outcome::of(command.arg(root().join("examples/banking/flow.yaml")).output().unwrap())
}

fn files_of(project: &Project, state: &str) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(project.path(state).join("checkpoint")).unwrap();
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn processes_and_workers_may_change_from_run_to_run() {
    let (project, input) = (bank(1), changes());
    project.write("secret", SECRET);
    let (lines, mut printed) = (Vec::from_iter(input.split_inclusive('\n')), String::new());
    let shapes: [(&[&str], _, _); 7] = [
        (&["a", "b", "c"], 2, ""),
        (&["a", "b", "c"], 2, ""),
        (&["a", "b"], 2, "it is for 3 processes, not 2"),
        (&["a", "b"], 1, "it is for 2 workers, not 1"),
        (&["a"], 1, "it is for 2 processes, not 1"),
        (&["a", "c", "b"], 1, "it is for 1 process, not 3"),
        (&["a", "c", "b"], 1, ""),
    ];
    let mut whole = String::new();
    for ((states, workers, reason), part) in shapes.into_iter().zip(lines.chunks(1001)) {
        whole += &(part.concat() + COMMIT);
        project.write("grown", &whole);
        let flags = "--fixture grown --changes --sorted --to out.db --hosts-secret secret";
        let outcome = lead(&project, states, &format!("{flags} --workers {workers}"));
        assert_eq!(outcome.err.contains("set aside"), !reason.is_empty(), "{}", outcome.err);
        outcome.noted(reason);
        printed += &outcome.out;
    }
    assert!(printed == interpret(&project, "--fixture grown --changes --sorted --to whole.db").out);
    let tables = project
        .sqlite("whole.db")
        .sql("SELECT name FROM sqlite_schema WHERE sql LIKE '%flow_document%'");
    assert_eq!(tables.lines().count(), 6);
    for table in tables.lines() {
        let rows = |file| {
            project.sqlite(file).sql(&format!("SELECT flow_document FROM \"{table}\" ORDER BY 1"))
        };
        assert!(rows("out.db") == rows("whole.db"), "{table}");
    }

    let state = lead(&project, &["a", "c", "b"], "--sorted --workers 1");
    assert_eq!(state.err, "");
    assert!(state.out == interpret(&project, "--fixture grown --sorted").out);
    let size = |file: std::path::PathBuf| file.metadata().unwrap().len();
    let sizes =
        ["a", "b", "c"].map(|state| files_of(&project, state).into_iter().map(size).sum::<u64>());
    assert!(sizes.iter().all(|own| *own > sizes[0] / 2), "{sizes:?}");
    let status: serde_json::Value =
        serde_json::from_str(&project.ok("status --state a --format json")).unwrap();
    assert_eq!(status["checkpoint"]["bytes"], sizes.iter().sum::<u64>());
    assert!(project.ok("state check --state b").contains("the checkpoint of commit"));
    let shown = project.ok("show bank/account-totals --state a");
    assert!(!shown.is_empty() && state.out.contains(&shown));
}

#[test]
fn a_checkpoint_counts_only_if_every_process_has_its_share() {
    let (project, flags) = (bank(1), "--fixture in.jsonl --sorted --workers 1 --memory 1MB");
    let expected = lead(&project, &["a", "b"], flags).out;
    std::fs::remove_dir_all(project.path("b")).unwrap();
    let outcome = lead(&project, &["a", "b"], flags);
    outcome.noted("the checkpoint is set aside, since on process 1, ");
    assert!(outcome.out == expected);

    // A page is checked only once it is needed. The last file is the manifest.
    let mut files = files_of(&project, "b");
    files.sort();
    for file in &files[..files.len() - 1] {
        let mut bytes = std::fs::read(file).unwrap();
        bytes[0] ^= 1;
        std::fs::write(file, bytes).unwrap();
    }
    let outcomes = run_on(&project, &["a", "b"], flags);
    outcomes[0].failed_with("lost the connection to process 1");
    outcomes[1].failed_with("start all the processes again");
    assert!(lead(&project, &["a", "b"], flags).out == expected);
}

#[test]
fn a_folder_in_the_wrong_place_is_refused_and_kept() {
    let (project, flags) = (bank(1), "--fixture in.jsonl --workers 1 --sorted");
    let expected = lead(&project, &["a", "b"], flags).out;
    for (states, words) in [
        (["b", "new"], "`b` holds only process 1's share"),
        (["empty", "a"], "the state in `a` has the stored input"),
        (["empty", "b"], "`b` holds a share of another state"),
        (["a", "a"], "in use by another process"),
    ] {
        run_on(&project, &states, flags).iter().for_each(|outcome| outcome.failed_with(words));
    }
    interpret(&project, "--state b").failed_with("the input is in the state of process 0");
    project.flowc("status --state b").failed_with("holds only process 1's share");
    let again = lead(&project, &["a", "b"], flags);
    assert!(again.out == expected && !again.err.contains("set aside"), "{}", again.err);
}

#[test]
fn the_leader_reports_what_any_process_refuses() {
    let project = bank(1);
    project.write(
        "bad",
        changes().replace("\"96.25\"", "\"lots\"").replace("bank/merchants", "other"),
    );
    for outcome in run_on(&project, &["a", "b", "c"], "--fixture bad --workers 1") {
        outcome.failed_with("bad:97: invalid document");
    }
    let flags = "--fixture bad --workers 1 --sorted --rejects";
    let found = lead(&project, &["a", "b", "c"], &format!("{flags} found"));
    let expected = interpret(&project, &format!("--state whole {flags} expected"));
    assert!(found.out == expected.out && project.read("found") == project.read("expected"));
    assert_eq!(found.err, expected.err.replace("`expected`", "`found`"));
    assert!(lead(&project, &["a", "b"], "--sorted").out == expected.out);

    let flags = ["--to out.db --fixture in.jsonl", "--to out.db --fixture bad"];
    run_all(&project, &flags)
        .iter()
        .for_each(|outcome| outcome.failed_with("differs in --fixture"));
}

#[test]
fn a_process_without_the_secret_cannot_join() {
    let project = bank(2);
    project.write("secret", SECRET);
    project.write("saved", format!("\u{feff}{}\r\n", SECRET.trim()));
    project.write("other", SECRET.replace('0', "1"));
    project.write("short", "hunter2");
    let run = |secrets: [&str; 2]| {
        let flags = secrets.map(|secret| format!("--fixture in.jsonl --hosts-timeout 2 {secret}"));
        run_all(&project, &flags.each_ref().map(|flags| flags.trim_end()))
    };
    run(["--hosts-secret secret", "--hosts-secret saved"]).iter().for_each(|each| each.noted(""));
    for outcome in run(["--hosts-secret secret", "--hosts-secret other"]) {
        outcome.failed_with("refused for not having the same secret");
    }
    for (secrets, holder) in
        [(["--hosts-secret secret", ""], 0), (["", "--hosts-secret secret"], 1)]
    {
        let outcomes = run(secrets);
        outcomes[holder].failed_with("refused for not having the same secret");
        assert!(outcomes.iter().all(|outcome| outcome.status == 1 && outcome.out.is_empty()));
    }
    run_all(&project, &["--state a --hosts-secret short"])[0].failed_with("under 16 characters");

    // Process 0 calls no one, so this address is never tried.
    project.write("hosts", format!("127.0.0.1:{}\n192.0.2.1:2101\n", free_port()));
    run_all(&project, &["--state a"])[0].failed_with("listens only on loopback");
    assert!(!project.path("a").exists());
}
