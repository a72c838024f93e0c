//! Python derivations, on both engines.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::Context;
use serde_json::{Value, json};
use testbed::{Running, eventually};

use crate::Project;

const CATALOG: &str = r#"
collections:
  py/rows:
    key: [/id]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [id]
      properties: { id: { type: integer }, n: { type: integer }, _meta: { type: object, properties: { op: { type: string } } } }
  py/doubled:
    key: [/id]
    schema: { type: object, required: [id], properties: { id: { type: integer }, n: { type: integer } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: py/rows, shuffle: any, lambda: "SELECT $id, 2 * $n AS n;" }]
  py/out-put:
    key: [/id]
    schema: { type: object, required: [id], properties: { id: { type: integer }, n: { type: integer }, maybe: { type: [string, "null"] } } }
    derive:
      using: { python: { module: module.py } }
      transforms: [{ name: fromRows, source: py/doubled, shuffle: any, lambda: { readOnly: true } }]
  py/total:
    key: [/id]
    schema: { type: object, reduce: { strategy: merge }, properties: { id: { type: integer }, n: { type: integer, reduce: { strategy: sum } } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: py/out-put, shuffle: any, lambda: "SELECT 0 AS id, coalesce($n, 0) AS n;" }]
"#;
const HEAD: &str = "import os, random, subprocess, time
from py.out_put import Document, IDerivation, Request, Response

def note(text):
    with open('calls', 'a') as file:
        file.write(f'{text} ')

class Derivation(IDerivation):
    async def from_rows(self, read: Request.ReadFromRows):
        note(read.doc.n)
";
const RUNNING_TOTAL: &str = "        self.total += read.doc.n
        yield Document(id=read.doc.id, n=self.total)
    def __init__(self, open):
        self.total = open.state.get('total', 0)
    async def flush(self):
        yield Document(id=99, n=self.total)
    def start_commit(self, start_commit):
        return Response.StartedCommit(state=Response.StartedCommit.State(updated={'total': \
    self.total}, merge_patch=True))
";
const ENGINES: [&str; 2] = ["sqlite", "native --workers 3"];
const COMMIT: &str = "{\"commit\":true}\n";

fn project(body: &str) -> Project {
    Project::new(&[("flow.yaml", CATALOG), ("module.py", &format!("{HEAD}{body}")), ("calls", "")])
}

/// Each commit's rows, as an id and a number. A number of 0 deletes the row.
fn fixture(commits: &[&[(u64, u64)]]) -> String {
    let line = |(id, n): &(u64, u64)| {
        format!(
            "{}\n",
            json!(["py/rows", {"id": id, "n": n, "_meta": {"op": if *n == 0 { "d" } else { "u" }}}])
        )
    };
    commits.iter().map(|rows| rows.iter().map(line).collect::<String>() + COMMIT).collect()
}

/// The arguments that Python has had since the last time.
fn calls(project: &Project) -> String {
    let calls = project.read("calls");
    project.write("calls", "");
    calls
}

fn numbers(output: &str) -> Vec<Value> {
    output
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()[1]["n"].clone())
        .collect()
}

#[test]
fn what_a_row_published_is_taken_back_without_asking_again() {
    let project = project(
        "        print('noise'); os.write(1, b'more\\n')\n        \
         yield Document(id=random.getrandbits(50), n=read.doc.n)\n",
    );
    project.write("in", fixture(&[&[(1, 1), (2, 2), (3, 3)], &[(1, 10), (2, 0), (3, 3)]]));
    for engine in ENGINES {
        let changes =
            project.ok(&format!("run --engine {engine} --fixture in --changes --name py/total"));
        assert_eq!(
            (numbers(&changes), calls(&project)),
            (vec![json!(12), Value::Null, json!(26), Value::Null], "2 4 6 20 ".into())
        );
    }
    assert!(project.flowc("verify --fixture in").err.contains("agrees with SQLite"));
    assert_eq!(calls(&project), "2 4 6 20 ");
    assert!(project.ok("explain").contains("the module keeps no state"));
    assert_eq!((project.flowc("check").status, calls(&project)), (0, String::new()));
}

#[test]
fn a_restart_repeats_no_call_unless_the_module_has_changed() {
    for history in ["", "[derivations.\"py/doubled\"]\nhistory = [\"t\"]"] {
        let project = project("        yield Document(id=read.doc.id, n=random.getrandbits(40))\n");
        project.write("flowc.toml", history);
        let run = |engine: &str, rows: &[&[(u64, u64)]]| {
            project.write("in", fixture(rows));
            (
                project.ok(&format!("run --engine {engine} --sorted --state state --fixture in")),
                calls(&project),
            )
        };
        assert_eq!(run("sqlite", &[&[(1, 1), (2, 2)]]).1, "2 4 ");
        let (second, asked) = run("native", &[&[(1, 5)], &[(3, 3)]]);
        assert_eq!(asked, "10 6 ");
        for engine in ENGINES {
            assert_eq!(run(engine, &[]), (second.clone(), String::new()));
        }
        project.edit("module.py", "40", "41");
        let (third, asked) = run("sqlite", &[]);
        assert_eq!(asked, if history.is_empty() { "10 4 6 " } else { "2 4 10 6 " });
        assert_eq!(run("sqlite", &[]), (third, String::new()));
        assert_eq!(
            testbed::Sql::sql(&project.sqlite("state/state.db"), "SELECT count(*) FROM results"),
            if history.is_empty() { "3" } else { "4" }
        );
    }
}

#[test]
fn a_module_with_state_is_replayed_after_a_retraction_and_resumed_after_a_restart() {
    let project = project(RUNNING_TOTAL);
    assert!(project.ok("explain").contains("replays every row"));
    for (state, engine) in ENGINES.iter().enumerate() {
        let run = |rows: &[&[(u64, u64)]]| {
            project.write("in", fixture(rows));
            (
                json!(numbers(&project.ok(&format!(
                    "run --engine {engine} --sorted --name py/out-put --state {state} --fixture in"
                )))),
                calls(&project),
            )
        };
        assert_eq!(run(&[&[(1, 1)], &[(2, 2)]]), (json!([2, 6, 6]), "2 4 ".into()));
        assert_eq!(run(&[&[(3, 3)]]), (json!([2, 6, 12, 12]), "6 ".into()));
        assert_eq!(run(&[&[(1, 0)], &[(4, 4)]]), (json!([4, 10, 18, 18]), "4 6 8 ".into()));
        assert_eq!(run(&[]), (json!([4, 10, 18, 18]), String::new()));
    }
    project.write("in", fixture(&[&[(1, 1), (2, 2)], &[(3, 3)], &[(2, 7)], &[(4, 1)]]));
    project.ok("verify --fixture in");
    // As Estuary would run it, each change is added, and each commit is flushed.
    let previewed = project.ok("preview --fixture in --name py/out-put");
    assert_eq!(previewed.lines().nth(6), Some(r#"{"id":99,"maybe":null,"n":26}"#));
}

#[test]
fn an_exception_shows_its_traceback_and_key_and_publishes_nothing() {
    let project = project("        yield Document(id=read.doc.id, n=12 // (read.doc.n - 6))\n");
    project.write("in", fixture(&[&[(1, 1)], &[(2, 2), (7, 3)]]));
    let outcome = project.run("--fixture in --changes --name py/out-put");
    outcome.failed_with(
        "reading `py/doubled` key [7]: Python raised an exception:\nTraceback (most recent call \
         last):\n  File \"module.py\", line 11, in from_rows\n    yield Document(",
    );
    assert!(
        outcome.err.contains("ZeroDivisionError") && !outcome.err.contains("worker"),
        "{}",
        outcome.err
    );
    assert_eq!(numbers(&outcome.out), [json!(-3), Value::Null]);
    for (body, words) in [
        ("        yield {}", "must yield a Document"),
        ("        return []", "that yields each Document"),
        ("        oops(", "SyntaxError"),
        ("        yield Document(id='x')", "validation error"),
    ] {
        project.write("module.py", format!("{HEAD}{body}"));
        project.flowc("run --engine sqlite --fixture in").failed_with(words);
    }
}

#[test]
fn a_worker_that_dies_or_hangs_leaves_no_process() {
    let is_alive = |pid: &str| {
        std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
    };
    for (action, words) in [
        ("os.kill(os.getpid(), 9)", Some("the Python worker died")),
        ("time.sleep(600)", Some("did not answer in 1 s")),
        ("2 ** 2 ** 34", None),
    ] {
        let project = project(&format!(
            "        note(f'{{os.getpid()}} {{subprocess.Popen([\"sleep\", \
             \"600\"]).pid}}')\n        {action}\n        yield\n"
        ));
        project.write("in", fixture(&[&[(1, 1)]]));
        let run = "run --engine sqlite --fixture in";
        if let Some(words) = words {
            project.write("flowc.toml", "[derivations.\"py/out-put\"]\ntimeout = 1");
            project.flowc(run).failed_with(words);
        } else {
            let _killed = Running(project.command(run).stderr(Stdio::null()).spawn().unwrap());
            eventually(|| {
                project.read("calls").split_whitespace().nth(2).map(drop).context("no call yet")
            })
            .unwrap();
        }
        let pids = project.read("calls");
        eventually(|| {
            (!pids.split_whitespace().skip(1).any(is_alive)).then_some(()).context(action)
        })
        .unwrap();
    }
}

const AWKWARD: &str = r##"
collections:
  class/2nd:
    key: [/id]
    schema: &schema
      type: object
      required: [id, from]
      $defs:
        place: { $anchor: Place, type: object, properties: { city: { type: string }, within: { $ref: "#Place" } } }
      properties:
        id: { type: integer }
        from: { $ref: "#Place" }
        _meta: { type: object, properties: { source: { type: object, properties: { schema: { type: string } } } } }
        "a \"b\"\n": { enum: ["x\"\n", 1, null] }
        str: { type: string, format: date-time }
        typing: { type: [number, string] }
        Lines: { type: array, items: { type: object, properties: { n: { type: number } }, additionalProperties: false } }
        counts: { type: object, additionalProperties: { type: integer } }
  class/out:
    key: [/id]
    schema: *schema
    derive:
      using: { python: { module: out.py } }
      transforms: [{ name: copy-all, source: class/2nd, shuffle: any }]
tests:
  class/test:
    - ingest: { collection: class/out, documents: [{ id: 5, from: {} }] }
    - ingest: { collection: class/2nd, documents: [&whole { id: 6, from: { within: { city: a } }, _meta: { source: { schema: s } }, "a \"b\"\n": 1,
        str: "2026-01-01T00:00:00Z", typing: 1, Lines: [{ n: 1.5 }], counts: { a: 1 }, other: [true] }] }
    - verify: { collection: class/out, documents: [{ id: 5 }, *whole] }
"##;

#[test]
fn generated_types_take_any_schema_and_a_stub_is_written_once() {
    let project = Project::new(&[("flow.yaml", AWKWARD)]);
    project.flowc("check").failed_with("`flowc generate` writes one");
    project.ok("generate");
    insta::assert_snapshot!(project.read("flow_generated/python/class_/out/__init__.py"));
    assert!(project.flowc("test").out.contains("NotImplementedError"));
    let body = "doc = read.doc
        assert (doc.from_.within.city, doc.m_meta.source.schema, doc.Lines[0].n, doc.other) == ('a', 's', 1.5, [True])
        yield Document(**doc.model_dump(by_alias=True))
    async def reset(self):
        open('was-reset', 'w')";
    project.edit("out.py", "raise NotImplementedError\n        yield Document()", body);
    project.ok("generate");
    for engine in ["sqlite", "native"] {
        let outcome = project.flowc(&format!("test --engine {engine}"));
        assert_eq!((outcome.status, outcome.err.as_str()), (0, ""), "{}", outcome.out);
        std::fs::remove_file(project.path("was-reset")).unwrap();
    }
}

#[test]
fn a_dependency_is_a_package_and_never_an_option() {
    let project = project("        yield Document(id=1)\n");
    project.edit(
        "flow.yaml",
        "module.py }",
        "module.py, dependencies: { --index-url: x, six: 1.16 } }",
    );
    let outcome = project.flowc("check");
    outcome.failed_with("is not the name of a package");
    outcome.failed_with("expected a version specifier");
}

#[test]
fn a_project_has_its_files_its_config_and_workers_by_shuffle_key() {
    let project = project("");
    let using = "files: [pyproject.toml, out-put/__init__.py, out-put/scale.py], config: { add: 1 }, \
        spec: { configSchema: { properties: { times: { default: 10 } } } }";
    project.edit("flow.yaml", "module: module.py", using);
    project.edit("flow.yaml", "py/doubled, shuffle: any", "py/doubled, shuffle: { key: [/n] }");
    project.ok("generate");
    project.write(
        "out-put/scale.py",
        "def scaled(n, config):\n    return n * config.times + config.add\n",
    );
    let module = "import os
from py.out_put import ConnectorState, Document, IDerivation
from .scale import scaled

class Derivation(IDerivation):
    def __init__(self, open, config):
        self.config, self.commits = config, open.state.get('commits', 0)
        assert open.resources[0].readOnly
    async def from_rows(self, read):
        yield Document(id=read.doc.id, n=scaled(read.doc.n, self.config), maybe=str(os.getpid()))
";
    project.write("out-put/__init__.py", module);
    project.write("in", fixture(&[&Vec::from_iter((0..40).map(|id| (id, 1 + id % 8)))]));
    let run =
        || project.ok("run --engine sqlite --workers 4 --sorted --fixture in --name py/out-put");
    let processes = |output: String| {
        let rows =
            output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[1].take());
        let pairs: BTreeSet<_> =
            rows.map(|row| (row["maybe"].to_string(), row["n"].as_u64())).collect();
        assert_eq!((pairs.len(), pairs.iter().filter_map(|pair| pair.1).min()), (8, Some(21)));
        BTreeSet::from_iter(pairs.into_iter().map(|pair| pair.0)).len()
    };
    assert_eq!(processes(run()), 1);
    project.write("flowc.toml", "[derivations.\"py/out-put\"]\nworkers = 2");
    assert_eq!(processes(run()), 2);

    let flush = "    async def flush(self, patches, flushed):
        flushed.state, flushed.more = ConnectorState(updated={'commits': self.commits + 1}), not patches
        yield Document(id=100 + len(patches), n=self.commits)
";
    project.write("out-put/__init__.py", format!("{module}{flush}"));
    for commits in [0, 1] {
        project.write("in", fixture(&[&[(commits, 1)]]));
        let output =
            project.ok("run --engine sqlite --sorted --fixture in --name py/out-put --state state");
        assert!(numbers(&output).ends_with(&[json!(commits), json!(commits)]), "{output}");
    }
}
