//! One run as several processes, on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use crate::state::COMMIT;
use crate::{Outcome, Project, root};

/// The banking example, built, with a hosts file and an input of many chunks and commits.
pub fn bank(processes: usize) -> Project {
    let project = Project::new(&[("in.jsonl", &changes())]);
    let built =
        project.command("build -o bank").arg(root().join("examples/banking/flow.yaml")).output();
    assert_eq!(Outcome::of(built.unwrap()).err, "");
    let free: Vec<_> = (0..processes).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let hosts: String =
        free.iter().map(|port| format!("{}\r\n", port.local_addr().unwrap())).collect();
    project.write("hosts", format!("\u{feff}# One a line.\r\n{hosts}\r\n"));
    project
}

pub fn changes() -> String {
    let id = |number: usize| format!("00000000-0000-4000-8000-{number:012}");
    let line = |event: usize| {
        let (op, near) = (if event % 13 == 12 { "d" } else { "u" }, id(event % 11));
        let (table, mut row) = match event % 50 {
            0 => {
                ("customers", serde_json::json!({"customer_id": near, "name": format!("c{event}")}))
            }
            1 => {
                ("merchants", serde_json::json!({"merchant_id": near, "name": format!("m{event}")}))
            }
            2 => {
                ("accounts", serde_json::json!({"account_id": near, "customer_id": id(event % 7)}))
            }
            _ => (
                "payments",
                serde_json::json!({
                    "payment_id": id(event * 7 % 1999), "account_id": near, "merchant_id": id(event % 5),
                    "amount": format!("{}.25", event % 97), "tags": ["a", format!("t{}", event % 3)],
                    "status": if event.is_multiple_of(3) { "pending" } else { "approved" },
                    "paid_at": format!("2026-03-{:02}T{:02}:00:00Z", 1 + event % 28, event % 24),
                }),
            ),
        };
        row["_meta"] = serde_json::json!({"op": op});
        format!("[\"bank/{table}\",{row}]\n{}", if event % 3000 == 2999 { COMMIT } else { "" })
    };
    (0..7000).map(line).collect()
}

fn start(project: &Project, binary: &str, process: usize, flags: &str) -> Child {
    let mut command = Command::new(project.path(binary));
    command.args(format!("--hosts hosts --process {process} {flags}").split(' '));
    command.current_dir(project.path("")).stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(children: impl IntoIterator<Item = Child>) -> Vec<Outcome> {
    let wait = |child: Child| std::thread::spawn(|| Outcome::of(child.wait_with_output().unwrap()));
    let waiting: Vec<_> = children.into_iter().map(wait).collect();
    waiting.into_iter().map(|thread| thread.join().unwrap()).collect()
}

pub fn run_all(project: &Project, flags: &[&str]) -> Vec<Outcome> {
    finish(flags.iter().enumerate().map(|(process, flags)| start(project, "bank", process, flags)))
}

/// Each line of all the outputs, after the number of its commit.
fn together(outcomes: &[Outcome]) -> Vec<(usize, &str)> {
    let commits = outcomes.iter().flat_map(|outcome| outcome.out.split(COMMIT).enumerate());
    let mut lines: Vec<_> =
        commits.flat_map(|(number, text)| text.lines().map(move |line| (number, line))).collect();
    lines.sort_unstable();
    lines
}

#[test]
fn the_shares_together_are_the_interpreters_result() {
    for (processes, workers, mode) in
        [(2, 1, ""), (2, 2, " --changes"), (3, 2, ""), (3, 1, " --changes")]
    {
        let (project, flags) =
            (bank(processes), format!("--fixture in.jsonl --sorted --workers {workers}{mode}"));
        let mut interpreter = project.command(&format!("run --engine sqlite {flags}"));
        let whole = [Outcome::of(
            interpreter.arg(root().join("examples/banking/flow.yaml")).output().unwrap(),
        )];
        let shares = run_all(&project, &vec![&*flags; processes]);
        for share in &shares {
            assert_eq!((share.status, &*share.err), (0, ""));
            assert!(share.out.lines().count() > 1000);
        }
        assert!(together(&shares) == together(&whole), "{processes} processes, {flags}");
    }
}

#[test]
fn a_missing_peer_is_named() {
    for outcome in run_all(&bank(3), &["--fixture in.jsonl --hosts-timeout 2"; 2]) {
        outcome.failed_with("error: process 2 at 127.0.0.1:");
        outcome.failed_with("did not answer within 2 s");
    }
}

#[test]
fn a_peer_that_dies_ends_the_others() {
    let project = bank(3);
    let mut children: Vec<_> =
        (0..3).map(|process| start(&project, "bank", process, "--fixture - --changes")).collect();
    // Held open, so that the processes are waiting for more input.
    let mut inputs: Vec<_> = children.iter_mut().map(|child| child.stdin.take().unwrap()).collect();
    inputs.iter_mut().for_each(|input| input.write_all(COMMIT.as_bytes()).unwrap());
    let (mut victim, mut first) = (children.remove(1), String::new());
    BufReader::new(victim.stdout.as_mut().unwrap()).read_line(&mut first).unwrap();
    assert_eq!(first, COMMIT);
    victim.kill().and_then(|()| victim.wait()).unwrap();
    finish(children)
        .iter()
        .for_each(|outcome| outcome.failed_with("lost the connection to process"));
}

#[test]
fn another_build_is_refused_by_all() {
    let project = bank(3);
    let other = project
        .command("build -o other")
        .arg(root().join("examples/banking/approved.flow.yaml"))
        .status();
    assert!(other.unwrap().success());
    let binaries = ["bank", "other", "bank"].into_iter().enumerate();
    for outcome in finish(
        binaries.map(|(process, binary)| start(&project, binary, process, "--fixture in.jsonl")),
    ) {
        outcome.failed_with("runs another build");
    }
}

#[test]
fn processes_that_disagree_write_nothing() {
    let project = bank(2);
    project.write("short.jsonl", changes().split_inclusive('\n').take(2000).collect::<String>());
    project.write("edited.jsonl", changes().replacen("96.25", "96.26", 1));
    project.write("bad.jsonl", changes().replacen("96.25", "lots", 1));
    for (flags, words) in [
        (["--fixture in.jsonl", "--fixture short.jsonl"], "were given different input"),
        (["--fixture edited.jsonl", "--fixture in.jsonl"], "were given different input"),
        (["--fixture in.jsonl", "--fixture in.jsonl --changes"], "differs in --changes"),
        (["--fixture bad.jsonl"; 2], "bad.jsonl:97: invalid document"),
    ] {
        for outcome in run_all(&project, &flags) {
            outcome.failed_with(words);
            assert_eq!(outcome.out, "");
        }
    }
}

#[test]
fn two_processes_cannot_overwrite_each_others_files() {
    let outcomes = run_all(&bank(2), &["--fixture in.jsonl --out results"; 2]);
    assert!(outcomes.iter().all(|outcome| outcome.status == 1));
    assert!(outcomes.iter().any(|outcome| outcome.err.contains("give each process its own --out")));
}

#[test]
fn a_wrong_hosts_file_is_explained() {
    let project = bank(1);
    for (hosts, words) in [
        ("", "there is no process 0: `hosts` lists 0 hosts"),
        ("127.0.0.1:2101\n127.0.0.1\n", "hosts:2: `127.0.0.1` is not HOST:PORT"),
        ("127.0.0.1:2101\n127.0.0.1:2101\n", "hosts:2: `127.0.0.1:2101` is listed twice"),
    ] {
        project.write("hosts", hosts);
        run_all(&project, &["--fixture in.jsonl"])[0].failed_with(words);
    }
    assert_eq!(
        project.flowc("run --engine sqlite --fixture in.jsonl --hosts hosts --process 0").status,
        2
    );
}
