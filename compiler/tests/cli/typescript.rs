//! TypeScript derivations, on both engines.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use anyhow::Context;
use serde_json::{Value, json};
use testbed::{Running, eventually};

use crate::{Outcome, Project};

const CATALOG: &str = r##"
collections:
  ts/rows:
    key: [/id]
    schema:
      type: object
      required: [id]
      $defs: { place: { $anchor: Place, type: object, properties: { within: { $ref: "#Place" } } } }
      properties:
        _meta: { type: object, properties: { op: { enum: [c, u, d] } } }
        id: { type: integer }
        n: { type: integer, default: 0 }
        "a \"b\"": { type: array, items: { $ref: "#Place" } }
  ts/out:
    key: [/id]
    schema: { type: object, required: [id], properties: { id: { type: integer }, n: { type: integer } } }
    derive:
      using: { typescript: { module: out.ts } }
      transforms: [{ name: from-rows, source: ts/rows, shuffle: { key: [/n] } }]
  ts/total:
    key: [/id]
    schema: { type: object, reduce: { strategy: merge }, properties: { id: { type: integer }, n: { type: integer, reduce: { strategy: sum } } } }
    derive:
      using: { sqlite: {} }
      transforms: [{ name: t, source: ts/out, shuffle: any, lambda: "SELECT 0 AS id, coalesce($n, 0) AS n;" }]
"##;
const INTERPRET: &str = "run --engine sqlite --sorted --fixture in --name ts/out";

struct Module(Project);

impl Module {
    fn new(body: &str, others: &str) -> Module {
        let module = Module(Project::new(&[("flow.yaml", CATALOG)]));
        module.write(body, others);
        module.feed(&[&[json!({"id": 1, "n": 1})]]);
        module
    }

    /// `body` has the document as `doc`, and `others` are more members of the class.
    fn write(&self, body: &str, others: &str) {
        let head = "import { Document, IDerivation, SourceFromRows } from 'flow/ts/out.ts';\n\
            export class Derivation extends IDerivation {\n  fromRows({ doc }: { doc: SourceFromRows }): Document[] {";
        self.0.write("out.ts", format!("{head}\n{body}\n  }}\n{others}\n}}\n"));
    }

    fn feed(&self, commits: &[&[Value]]) {
        let commit = |rows: &&[Value]| {
            String::from_iter(rows.iter().map(|row| format!("[\"ts/rows\",{row}]\n")))
                + "{\"commit\":true}\n"
        };
        self.0.write("in", String::from_iter(commits.iter().map(commit)));
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.0.command(arguments);
        command.env("FLOWC_DENO", testbed::deno().unwrap()).env("COLOUR", "red");
        command
    }

    fn flowc(&self, arguments: &str) -> Outcome {
        Outcome::of(self.command(arguments).output().unwrap())
    }

    /// The member `name` of each document of a run that must succeed.
    #[track_caller]
    fn values(&self, arguments: &str, name: &str) -> Value {
        let outcome = self.flowc(arguments);
        outcome.noted("");
        let rows = outcome.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        rows.filter(Value::is_array).map(|row| row[1][name].clone()).collect()
    }
}

fn deletion(id: u64) -> Value {
    json!({"_meta": {"op": "d"}, "id": id})
}

#[test]
fn on_deno_what_a_row_published_is_taken_back_whatever_the_module_prints() {
    let body = "console.log('+[]'); Deno.stdout.writeSync(new TextEncoder().encode('half a line'));
        return [{ id: Math.floor(Math.random() * 2 ** 50), n: doc.n }];";
    let module = Module::new(body, "");
    module.feed(&[
        &[json!({"id": 1, "n": 1}), json!({"id": 2, "n": 2})],
        &[json!({"id": 1, "n": 10}), deletion(2)],
    ]);
    for engine in ["sqlite", "native --workers 3"] {
        assert_eq!(
            module.values(
                &format!("run --engine {engine} --fixture in --changes --name ts/total"),
                "n"
            ),
            json!([3, 10])
        );
    }
    let printed = module.flowc("run --fixture in --changes").err;
    assert_eq!(printed.matches("half a line").count(), 3, "{printed}");
    module.flowc("verify --fixture in").noted("agrees with SQLite");
    assert!(module.flowc("drift --fixture in").out.contains("ts/total"));
    assert_eq!(module.flowc("preview --fixture in --name ts/out").out.lines().count(), 4);
}

#[test]
fn on_deno_each_shuffle_key_has_one_worker_of_the_pool() {
    let module = Module::new(
        "return [{ id: doc.id, n: doc.n, by: `${Deno.pid} ${doc.n}` } as Document];",
        "",
    );
    module.feed(&[&Vec::from_iter((0..3000).map(|id| json!({"id": id, "n": id % 30})))]);
    for (flags, workers) in
        [("--workers 1", 1), ("--workers 3", 3), ("--workers 3 --as-written", 3)]
    {
        let all = module.values(&format!("{INTERPRET} {flags}"), "by");
        let pairs = BTreeSet::from_iter(
            all.as_array().unwrap().iter().filter_map(|each| each.as_str()?.split_once(' ')),
        );
        assert_eq!(
            (pairs.len(), BTreeSet::from_iter(pairs.iter().map(|pair| pair.0)).len()),
            (30, workers)
        );
    }
}

#[test]
fn on_deno_state_is_saved_in_either_form_and_replayed_after_a_retraction() {
    let open = "total: number; constructor(open: { state: unknown }) { super(open); this.total = (open.state as any).total ?? 0; }";
    let older = "override async flush() { return [{ id: 99, n: this.total }]; }
        override startCommit() { return { state: { updated: { total: this.total }, mergePatch: true } }; }";
    let later = "override async flush(patches: any[] = []) {
        return patches.length ? [{ id: 99, n: patches[0].total }] : { state: { updated: { total: this.total } }, more: true }; }";
    for form in [older, later] {
        let module = Module::new(
            "return [{ id: doc.id, n: this.total += doc.n! }];",
            &format!("{open}\n{form}"),
        );
        module.flowc("check --types").noted("no errors");
        for (change, expected) in [
            (json!({"id": 1, "n": 1}), json!([1, 1])),
            (json!({"id": 2, "n": 2}), json!([1, 3, 3])),
            (deletion(1), json!([2, 2])),
        ] {
            module.feed(&[&[change]]);
            assert_eq!(module.values(&format!("{INTERPRET} --state state"), "n"), expected);
        }
    }
}

#[test]
fn on_deno_a_fault_shows_its_place_and_publishes_nothing() {
    let module = Module::new("if (doc.n === 3) throw new Error('three');\nreturn [doc];", "");
    module.feed(&[
        &[json!({"id": 1, "n": 1})],
        &[json!({"id": 2, "n": 2}), json!({"id": 7, "n": 3})],
    ]);
    let outcome = module.flowc(&format!("{INTERPRET} --changes"));
    outcome.failed_with("key [7]: TypeScript raised an exception:\nError: three\n    at Derivation.fromRows (out.ts:4:");
    assert!(
        !outcome.err.contains("worker.ts") && outcome.out.lines().count() == 2,
        "{}",
        outcome.err
    );
    assert_eq!(module.values(&format!("{INTERPRET} --rejects aside"), "id"), json!([1, 2]));
    for (body, words) in [
        ("return Promise.resolve([]);", "must return an array"),
        ("return [{ id: 'x' }];", "/id"),
        ("return [7];", "must be an object"),
        ("return [;", "out.ts:4"),
        ("Deno.exit(3);", "the TypeScript worker died (exit status: 3)"),
    ] {
        module.write(body, "");
        module.flowc(INTERPRET).failed_with(words);
    }
    let absent = module.command(INTERPRET).env("FLOWC_DENO", "./no-such-deno").output();
    Outcome::of(absent.unwrap()).failed_with("pip install deno");
}

#[test]
fn on_deno_an_integer_past_53_bits_is_kept_or_refused() {
    let module = Module::new("return [doc];", "");
    module.0.write(
        "in",
        r#"["ts/rows",{"id":9007199254740993,"far":[-123456789012345678901],"float":2.5e17}]"#,
    );
    let expected =
        r#"["ts/out",{"far":[-123456789012345678901],"float":2.5e+17,"id":9007199254740993}]"#;
    assert_eq!(module.flowc(INTERPRET).out.trim(), expected);
    for body in [
        "return [{ id: doc.id + 1 }];",
        "return [{ id: Number(doc.id) }];",
        "return [{ id: 2 ** 53 + 1 }];",
    ] {
        module.write(body, "");
        module.flowc(INTERPRET).failed_with("past 53 bits");
    }
}

#[test]
fn on_deno_a_module_has_only_what_it_is_granted() {
    let (module, server) =
        (Module::new("", ""), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, private) = (server.local_addr().unwrap(), module.0.path("private.json"));
    module.0.write("private.json", "7");
    let fetch = format!("Number(await (await fetch('http://{address}')).text())");
    let publishing = |value: &str| {
        module
            .write("return [];", &format!("async flush() {{ return [{{ id: 1, n: {value} }}]; }}"));
    };
    for (value, words) in [
        (format!("Deno.readTextFileSync({private:?})"), "NotCapable"),
        (format!("Deno.writeTextFileSync({private:?}, '')"), "NotCapable"),
        (
            format!("(await import({private:?}, {{ with: {{ type: 'json' }} }})).default"),
            "only the `files`",
        ),
        ("new Deno.Command('true').outputSync().code".into(), "NotCapable"),
        ("Deno.env.get('COLOUR').length".into(), "`variables`"),
        (fetch.clone(), "`hosts`"),
    ] {
        publishing(&value);
        module.flowc("check").noted("no errors");
        module.flowc(INTERPRET).failed_with(words);
    }
    std::thread::spawn(move || {
        let mut client = server.accept().unwrap().0;
        assert!(client.read(&mut [0; 1024]).unwrap() > 0);
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n40").unwrap();
    });
    module.0.write(
        "flowc.toml",
        format!("[derivations.\"ts/out\"]\nhosts = [\"{address}\"]\nvariables = [\"COLOUR\"]"),
    );
    publishing(&format!("{fetch} + Deno.env.get('COLOUR').length"));
    let granted = module
        .command(INTERPRET)
        .env("NO_PROXY", "127.0.0.1")
        .env("no_proxy", "127.0.0.1")
        .output();
    assert_eq!(Outcome::of(granted.unwrap()).out, "[\"ts/out\",{\"id\":1,\"n\":43}]\n");
    module.0.edit("flowc.toml", "COLOUR", "A,B");
    module.flowc("check").failed_with("is not the name of a variable");
}

#[test]
fn on_deno_a_worker_that_hangs_leaves_no_process() {
    let module = Module::new("console.error(Deno.pid); for (;;);", "");
    let has_ended = |said: &str| {
        let stat = format!("/proc/{}/stat", said.lines().next().unwrap().parse::<u32>().unwrap());
        let is_alive = || std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "));
        eventually(|| (!is_alive()).then_some(()).context("it still runs")).unwrap();
    };
    let mut running = Running(module.command(INTERPRET).stderr(Stdio::piped()).spawn().unwrap());
    let mut said = String::new();
    std::io::BufRead::read_line(
        &mut std::io::BufReader::new(running.0.stderr.take().unwrap()),
        &mut said,
    )
    .unwrap();
    drop(running);
    has_ended(&said);

    module.0.write("flowc.toml", "[derivations.\"ts/out\"]\ntimeout = 1");
    let outcome = module.flowc(INTERPRET);
    outcome.failed_with("key [1]: TypeScript did not answer in 1 s");
    has_ended(&outcome.err);
}

#[test]
fn on_deno_a_project_is_generated_checked_configured_and_tested() {
    let module = Module::new("", "");
    let using = "files: [deno.json, out/mod.ts, out/scale.ts], config: { times: 2 }, environment: { UNIT: cm }, \
        spec: { configSchema: { type: object, required: [times, token], properties: { times: { type: integer }, token: { type: string } } } } } }
      secrets: { /token: ts/api-token }
      egress: { hosts: [] }";
    module.0.edit("flow.yaml", "module: out.ts } }", using);
    let test = "tests: { ts/test: [{ ingest: { collection: ts/out, documents: [{ id: 0 }] } }, \
        { ingest: { collection: ts/rows, documents: [{ id: 1, n: 4 }] } }, \
        { verify: { collection: ts/out, documents: [{ id: 0 }, { id: 1, n: 8, text: cm hush }] } }] }";
    module.0.write("flow.yaml", module.0.read("flow.yaml") + test);
    module.flowc("check").failed_with("`flowc generate` writes one");
    module.flowc("generate").noted("out/mod.ts");
    insta::assert_snapshot!(module.0.read("flow_generated/typescript/ts/out.ts"));
    module.flowc("check --types").noted("ignores this setting");

    module.0.write("out/scale.ts", "export const scale = (n: number, times: number) => n * times;");
    let source = "import { scale } from './scale.ts';
import { Document, EndpointConfig, IDerivation, Open, SourceFromRows } from 'flow/ts/out.ts';
export class Derivation extends IDerivation {
  constructor(open: Open, readonly config: EndpointConfig) { super(open, config); }
  fromRows({ doc }: { doc: SourceFromRows }): Document[] {
    const text = `${Deno.env.get('UNIT')} ${this.config.token}`;
    return [{ id: doc.id, n: scale(doc.n ?? 0, this.config.times), ...{ text } }];
  }
  override async reset() { console.log('was reset'); }
}";
    module.0.write("out/mod.ts", source);
    module.flowc("check --types").noted("no errors");
    assert!(module.flowc("test").out.contains("set FLOWC_SECRET_TS_API_TOKEN to it"));
    let tested = module.command("test").env("FLOWC_SECRET_TS_API_TOKEN", "hush").output();
    Outcome::of(tested.unwrap()).noted("was reset");

    module.0.edit("out/mod.ts", "doc.id,", "doc.idd,");
    module.flowc("check").noted("no errors");
    module.flowc("check --types").failed_with("at out/mod.ts:7:");
    module.0.edit("flow.yaml", "out/scale.ts", "../scale.ts");
    module.flowc("check").failed_with("cannot be a file of a project");
    module.0.edit("flow.yaml", "environment", "enviroment");
    module.flowc("check").failed_with("enviroment");
}

#[test]
fn on_deno_the_banking_example_passes_its_test() {
    let example = Module(Project::example("banking"));
    example.flowc("check --types typescript.flow.yaml").noted("no errors");
    let tested = example.flowc("test typescript.flow.yaml --name bank/tests/a-removed-tag-goes");
    assert!(tested.out.ends_with("1 passed, 0 failed\n"), "{}{}", tested.out, tested.err);
}
