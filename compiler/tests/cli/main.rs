//! flowc as its users meet it: by its command line.

mod capture;
mod capture_settings;
mod catalog_tests;
mod catalogs;
mod chaos;
mod checkpoints;
mod cluster;
mod comfort;
mod costs;
mod crashes;
mod csv;
mod debezium;
mod destinations;
mod diagnostics;
mod discovery;
mod drift;
mod exactness;
mod files;
mod followers;
mod inspection;
mod limits;
mod live;
mod losses;
mod manual;
mod meanings;
mod migrations;
mod parquet;
mod plans;
mod previews;
mod python;
mod rejects;
mod replacing;
mod runs;
mod scenarios;
mod services;
mod snapshots;
mod state;
mod tables;
mod text;
mod typescript;
mod upstream;
mod views;

use std::path::{Path, PathBuf};
use std::process::Command;

/// A folder of a user's files.
struct Project(tempfile::TempDir);

struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Outcome {
    fn of(finished: std::process::Output) -> Outcome {
        let [out, err] =
            [finished.stdout, finished.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let said = err.lines().filter(|line| {
            ![
                "compiling the pipeline",
                "built the pipeline",
                "waiting for another build",
                "making a Python environment",
            ]
            .iter()
            .any(|note| line.starts_with(note))
        });
        let err = said.map(|line| format!("{line}\n")).collect();
        Outcome { status: finished.status.code().unwrap(), out, err }
    }

    /// Checks that it succeeded, and that what it said has these words.
    #[track_caller]
    fn noted(&self, words: &str) {
        assert!(
            self.status == 0 && self.err.contains(words),
            "status {}: {}",
            self.status,
            self.err
        );
    }

    /// Checks that it succeeded, and gives the documents that it printed.
    #[track_caller]
    fn rows(&self) -> serde_json::Value {
        self.noted("");
        let document = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()[1].clone();
        self.out.lines().map(document).filter(|document| !document.is_null()).collect()
    }

    /// Checks that it failed, and that its message has these words.
    #[track_caller]
    fn failed_with(&self, words: &str) {
        assert!(
            self.status == 1 && self.err.contains(words),
            "status {}: {}",
            self.status,
            self.err
        );
    }
}

/// `a/{name}`, keyed by `id`, with a transform of `a/in` for each lambda. `schema` adds to its schema.
fn derived(name: &str, schema: &str, migration: &str, lambdas: &[&str]) -> String {
    let transform = |(at, lambda)| serde_json::json!({"name": format!("t{at}"), "source": "a/in", "shuffle": {"key": ["/id"]}, "lambda": lambda});
    let derive = serde_json::json!({"using": {"sqlite": {"migrations": [format!("{migration} ")]}}, "transforms": Vec::from_iter(lambdas.iter().enumerate().map(transform))});
    format!(
        "  a/{name}: {{ key: [/id], schema: {{ type: object, allOf: [{{ properties: {{ id: {{ \
         type: integer }} }} }}], {schema} }}, derive: {derive} }}\n"
    )
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

impl Project {
    fn new(files: &[(&str, &str)]) -> Project {
        let project = Project(tempfile::tempdir().unwrap());
        files.iter().for_each(|(name, text)| project.write(name, text));
        project
    }

    /// What `flowc init` writes.
    fn starter() -> Project {
        let project = Project::new(&[]);
        assert_eq!(project.flowc("init").status, 0);
        project
    }

    /// A source `a/in`, and `a/out` derived from it. The texts are put in as JSON strings.
    fn deriving(migration: &str, lambda: &str) -> Project {
        let schema = serde_json::json!({"type": "object", "properties": {"id": {"type": "integer"}, "text": {}}});
        let transform = serde_json::json!({"name": "t", "source": "a/in", "shuffle": {"key": ["/id"]}, "lambda": lambda});
        let derive = serde_json::json!({"using": {"sqlite": {"migrations": [format!("{migration} ")]}}, "transforms": [transform]});
        let collections = serde_json::json!({
            "a/in": {"key": ["/id"], "schema": schema},
            "a/out": {"key": ["/id"], "schema": schema, "derive": derive},
        });
        Project::new(&[
            ("flow.yaml", &format!("collections: {collections:#}")),
            ("in", "{\"id\":1}"),
        ])
    }

    /// A table `a/in` with these fields, and what is `derived` from it. Both are YAML, in flow style.
    fn with_table(fields: &str, derived: &[String]) -> Project {
        let source = format!(
            "{{ key: [/id], schema: {{ type: object, required: [id], properties: {{ _meta: {{ \
             properties: {{ op: {{}} }} }}, id: {{ type: integer }}, {fields} }} }} }}"
        );
        Project::new(&[(
            "flow.yaml",
            &format!("collections:\n  a/in: {source}\n{}", derived.concat()),
        )])
    }

    /// A table `a/in` with these fields, and `a/out`, which is a copy of it.
    fn copying(fields: &str) -> Project {
        let lambda = "SELECT json_remove($flow_document, '$._meta');";
        let schema = format!("properties: {{ {fields} }}");
        Project::with_table(fields, &[derived("out", &schema, "", &[lambda])])
    }

    /// What the interpreter makes of a `file` of `a/in`. Flags may follow its name.
    fn load(&self, file: &str) -> Outcome {
        self.flowc(&format!("run --engine sqlite --sorted --input a/in={file}"))
    }

    /// Writes the fixture `in`, from each commit's documents of `a/in`.
    fn feed(&self, commits: &[&[&str]]) {
        let commit = |documents: &&[&str]| {
            String::from_iter(documents.iter().map(|document| format!("[\"a/in\",{document}]\n")))
                + "{\"commit\":true}\n"
        };
        self.write("in", String::from_iter(commits.iter().map(commit)));
    }

    /// A copy of one of the examples.
    fn example(name: &str) -> Project {
        let project = Project::new(&[]);
        for file in std::fs::read_dir(root().join("examples").join(name)).unwrap().flatten() {
            std::fs::copy(file.path(), project.0.path().join(file.file_name())).unwrap();
        }
        project
    }

    #[track_caller]
    fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from), "{text}");
        self.write(name, text.replace(from, to));
    }

    fn sqlite(&self, name: &str) -> testbed::SqliteFile {
        testbed::SqliteFile(self.path(name))
    }

    fn duckdb(&self) -> testbed::DuckDb {
        testbed::DuckDb(self.path(""))
    }

    /// Runs a command that must succeed, and gives its output.
    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        let outcome = self.flowc(arguments);
        assert_eq!(outcome.status, 0, "{}", outcome.err);
        outcome.out
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flowc"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path())
            .envs(testbed::cache_settings());
        command
    }

    fn flowc(&self, arguments: &str) -> Outcome {
        Outcome::of(self.command(arguments).output().unwrap())
    }

    /// Runs on both engines, which must say just the same.
    fn run(&self, arguments: &str) -> Outcome {
        let [native, sqlite] = ["native --workers 3", "sqlite"]
            .map(|engine| self.flowc(&format!("run --sorted --engine {engine} {arguments}")));
        assert_eq!(
            (native.status, &native.out, &native.err),
            (sqlite.status, &sqlite.out, &sqlite.err)
        );
        native
    }
}
