//! A run that is cut off anywhere, and started again, loses nothing and repeats nothing.
//!
//! `cargo xtask crashes` tries every write, and kills a thousand times.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use rand::prelude::*;
use testbed::{Network, Running, Sql};

use crate::followers::SECRET;
use crate::state::{CATALOG, COMMIT, fact, format_1_input};
use crate::{Project, root};

/// A derivation that keeps whole rows, so that there are documents to spill.
const COPIES: &str = r#"
  s/copies:
    key: [/n]
    schema: { type: object, properties: { n: { type: integer } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: rows, source: s/rows, shuffle: any, lambda: 'SELECT $n, $id, $pad;' }]
"#;
const OUTPUTS: [&str; 3] = ["s/copies.jsonl", "s/sum.jsonl", "s/total.jsonl"];
const RUN: &str = "--fixture in --changes --sorted --checkpoint-every 0 --workers 2";

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

struct Pipeline {
    project: Project,
    binary: String,
}

impl Pipeline {
    /// Its input starts with what the sample of format 1 holds, and goes on for so many `commits`.
    fn new(commits: usize, rows: u64) -> Pipeline {
        let (project, mut rng) = (
            Project::new(&[("flow.yaml", &format!("{CATALOG}{COPIES}"))]),
            StdRng::seed_from_u64(1),
        );
        let mut input = format_1_input() + COMMIT;
        for _ in 0..commits {
            for _ in 0..rows {
                let (id, n, pad) = (
                    rng.random_range(0..20 * rows),
                    rng.random_range(0..1000),
                    rng.random::<u128>(),
                );
                let op = if rng.random_bool(0.1) { "d" } else { "u" };
                input += &format!(
                    "[\"s/rows\",{{\"_meta\":{{\"op\":\"{op}\"}},\"id\":{id},\"n\":{n},\"pad\":\"x{pad}\"}}]\n"
                );
            }
            input += &(fact(rng.random_range(0..9)) + COMMIT);
        }
        project.write("in", input);
        Pipeline { binary: project.ok("build").trim_end().to_owned(), project }
    }

    /// Empties `folder`, and gives it a state of format 1 if it `is_old`.
    fn prepare(&self, folder: &str, is_old: bool) {
        drop(std::fs::remove_dir_all(self.project.path(folder)));
        let sample = std::fs::read(root().join("compiler/tests/cli/state-format-1.db")).unwrap();
        self.project.write(
            &format!("{folder}/{}", if is_old { "state/state.db" } else { "unused" }),
            sample,
        );
    }

    fn flags(folder: &str) -> String {
        format!("{RUN} --state {folder}/state --out {folder}/out --to {folder}/out.db")
    }

    fn command(&self, more: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(format!("{} {more}", Pipeline::flags("tried")).split_whitespace());
        command.current_dir(self.project.path("")).stderr(Stdio::piped());
        command
    }

    /// All that the runs in `folder` have left: the printed changes, the tables, and the final state.
    fn results(&self, folder: &str, mut engine: Command) -> Vec<String> {
        let mut results =
            OUTPUTS.map(|file| self.project.read(&format!("{folder}/out/{file}"))).to_vec();
        let tables = self.project.sqlite(&format!("{folder}/out.db"));
        results.extend(
            ["copies", "sum", "total"]
                .map(|table| tables.sql(&format!("SELECT flow_document FROM {table} ORDER BY 1"))),
        );
        engine
            .args(["--sorted", "--workers", "2", "--state"])
            .arg(self.project.path(folder).join("state"));
        results.push(String::from_utf8(engine.output().unwrap().stdout).unwrap());
        results
    }

    fn expected(&self, is_old: bool) -> Vec<String> {
        self.prepare("expected", is_old);
        self.project.ok(&format!("run --engine sqlite {}", Pipeline::flags("expected")));
        self.results("expected", self.project.command("run --engine sqlite"))
    }

    #[track_caller]
    fn recovers(&self, expected: &[String], after: &str) {
        let again = self.command("").output().unwrap();
        let said = String::from_utf8_lossy(&again.stderr);
        assert!(again.status.success() && !said.contains("set aside"), "{after}: {said}");
        assert!(self.results("tried", Command::new(&self.binary)) == expected, "{after}: {said}");
        self.project.ok("state check --state tried/state");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn each_write_sync_and_rename_may_fail_or_be_torn() {
    let (pipeline, step) = (Pipeline::new(4, 5), setting("FLOWC_FAULT_STEP", 24));
    let (library, mut rng) = (pipeline.project.path("faulty_disk.so"), StdRng::seed_from_u64(2));
    let source = root().join("compiler/tests/cli/faulty_disk.c");
    assert!(
        Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    for (is_old, tears) in [(true, true), (true, false), (false, true), (false, false)] {
        let (expected, mut at) = (pipeline.expected(is_old), 0);
        loop {
            pipeline.prepare("tried", is_old);
            let mut command = pipeline.command("--memory 64KB");
            command
                .env("LD_PRELOAD", &library)
                .env("FAULT_IN", "tried")
                .env("FAULT_AT", at.to_string());
            let broken = command.envs(tears.then_some(("FAULT_TEARS", ""))).output().unwrap();
            let said = String::from_utf8_lossy(&broken.stderr);
            assert!(!said.contains("internal error"), "{said}");
            pipeline
                .recovers(&expected, &format!("call {at}, old: {is_old}, torn: {tears}\n{said}"));
            if !said.contains("fault\n") {
                break;
            }
            at += rng.random_range(1..=step);
        }
        assert!(at > 100, "only {at} calls were seen");
        eprintln!("old: {is_old}, torn: {tears}: {at} calls");
    }
}

#[test]
fn kills_at_any_moment_lose_and_repeat_nothing() {
    let (pipeline, mut rng) = (Pipeline::new(150, 300), StdRng::seed_from_u64(3));
    let (expected, mut kills) = (pipeline.expected(true), 0);
    while kills < setting("FLOWC_KILLS", 20) {
        pipeline.prepare("tried", true);
        // The runs get longer, so that on a slow machine too one of them reaches the end.
        for tries in 0.. {
            let mut child = pipeline.command(["", "--memory 4MB"][kills % 2]).spawn().unwrap();
            // Some die as they open the state and migrate it, and others well into their work.
            std::thread::sleep(Duration::from_millis(
                rng.random_range(0..[30, 400 + 50 * tries][kills % 4 / 2]),
            ));
            child.kill().unwrap();
            let ended = child.wait_with_output().unwrap();
            if ended.status.code().is_some() {
                assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
                break;
            }
            kills += 1;
        }
        pipeline.recovers(&expected, &format!("{kills} kills"));
    }
    eprintln!("{kills} kills");
}

/// Starts a process on each of the first hosts of `network`. Only the first has more than a share.
fn start_on(network: &Network, pipeline: &Pipeline, processes: usize, more: &str) -> Vec<Running> {
    let hosts = (0..processes).map(|host| format!("{}:2101\n", Network::address(host)));
    pipeline.project.write("hosts", String::from_iter(hosts));
    let start = |process: usize| {
        let folder = if process == 0 { "tried".into() } else { format!("tried/{process}") };
        let own = format!("--hosts hosts --hosts-secret secret --process {process} {more}");
        let mut command = network.command(process, &pipeline.binary);
        command.args(Pipeline::flags(&folder).split(' ')).args(own.split_whitespace());
        Running(
            command.current_dir(pipeline.project.path("")).stderr(Stdio::piped()).spawn().unwrap(),
        )
    };
    (0..processes).map(start).collect()
}

/// Waits for a process, and gives whether it ended well, with what it said.
fn end_of(Running(child): &mut Running) -> (bool, String) {
    let mut said = String::new();
    child.stderr.take().unwrap().read_to_string(&mut said).unwrap();
    assert!(!said.contains("internal error") && !said.contains("is damaged"), "{said}");
    (child.wait().unwrap().success(), said)
}

#[test]
fn kills_and_cut_links_in_namespaces_lose_and_repeat_nothing() {
    let (pipeline, network) = (Pipeline::new(150, 300), Network::new(3).unwrap());
    pipeline.project.write("secret", SECRET);
    let (expected, mut rng) = (pipeline.expected(true), StdRng::seed_from_u64(4));
    let (mut kills, mut cuts) = (0, 0);
    while kills < setting("FLOWC_KILLS", 80) / 10 {
        pipeline.prepare("tried", true);
        for tries in 0.. {
            let (processes, memory) =
                (if kills % 7 == 6 { 2 } else { 3 }, ["", "--memory 4MB"][kills % 2]);
            let mut all =
                start_on(&network, &pipeline, processes, &format!("--hosts-timeout 2 {memory}"));
            std::thread::sleep(Duration::from_millis(rng.random_range(100..1500 + 300 * tries)));
            let victim = rng.random_range(0..processes);
            let is_cut = kills % 4 == 1;
            network.set_cut(victim, is_cut).unwrap();
            // The others have to find out by themselves, which across a cut takes half a minute.
            if kills % 20 != 1 {
                std::thread::sleep(Duration::from_millis(if is_cut { 300 } else { 0 }));
                all[victim].0.kill().unwrap();
                network.set_cut(victim, false).unwrap();
            }
            let ends = Vec::from_iter(all.iter_mut().map(end_of));
            network.set_cut(victim, false).unwrap();
            if ends[0].0 {
                break;
            }
            for (_, (_, said)) in
                ends.iter().enumerate().filter(|(at, end)| *at != victim && !end.0)
            {
                assert!(
                    said.contains("lost the connection") || said.contains("did not answer"),
                    "{said}"
                );
            }
            (kills, cuts) = (kills + 1, cuts + usize::from(is_cut));
        }
        let results = pipeline.results("tried", Command::new(&pipeline.binary));
        assert!(results == expected, "after {kills} kills");
    }
    eprintln!("{kills} kills of one of several processes, {cuts} of them with its link cut");
}
