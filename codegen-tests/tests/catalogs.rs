//! The catalogs of `catalogs/` and the examples: their plans, their code, and their results.

use std::path::PathBuf;

use codegen_tests::restarts::edited;
use codegen_tests::stream::{busy_stream, random_stream};
use codegen_tests::{Suite, catalogs, on_workers};
use flowc::testing::Compilation;
use flowc_runtime::run::flags::InputFlags;

/// The catalog in each folder within `folder`, by name.
fn catalogs_in(folder: PathBuf) -> Vec<(String, PathBuf)> {
    let folders = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir());
    let mut found: Vec<_> = folders
        .map(|path| {
            (path.file_name().unwrap().to_string_lossy().into_owned(), path.join("flow.yaml"))
        })
        .collect();
    found.sort();
    found
}

fn compile(path: &std::path::Path, as_written: bool) -> Compilation {
    Compilation::new(path, as_written).unwrap_or_else(|diagnostics| panic!("{diagnostics}"))
}

#[test]
fn plans_and_code_are_as_recorded() {
    for (name, path) in catalogs_in(catalogs()) {
        // Relative, since a plan can name the place of a statement.
        let compilation = compile(path.strip_prefix(env!("CARGO_MANIFEST_DIR")).unwrap(), false);
        insta::assert_snapshot!(format!("{name}.plan"), compilation.explain());
        insta::assert_snapshot!(format!("{name}.rust"), compilation.rust());
    }
}

#[test]
fn compiled_catalogs_agree_with_the_interpreter_on_random_streams() {
    let found = catalogs_in(catalogs());
    let plain = found.iter().map(|(_, path)| compile(path, false));
    let edits = found.iter().map(|(_, path)| edited(path, &catalogs().join("sources.flow.yaml")));
    let suite = Suite::build(plain.chain(edits).collect());
    let mut faults = Vec::new();
    for (index, (name, _)) in found.iter().enumerate() {
        for seed in 0..12 {
            let now = (seed % 4 == 3).then(|| {
                flowc_runtime::semantics::clock::parse_rfc3339(b"2026-02-03T00:00:00Z").unwrap()
            });
            let memory = (seed % 5 == 4).then_some(1);
            let flags = InputFlags { now, memory, ..on_workers([1, 3][seed as usize % 2]) };
            let stream = random_stream(seed, 150);
            let restarted = match seed % 4 {
                0 | 1 => suite.verify_restarts([index, found.len() + index], &stream, &flags, seed),
                _ => Ok(()),
            };
            match restarted.and_then(|()| suite.verify(index, &stream, flags)) {
                Ok(verdict) if verdict.stopped.is_none() && verdict.rows > 0 => continue,
                Ok(verdict) => faults.push(format!(
                    "{name}, seed {seed}: {} rows, then {:?}",
                    verdict.rows, verdict.stopped
                )),
                Err(error) => faults.push(format!("{name}, seed {seed}: {error}")),
            }
            break;
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// The short streams never give a key enough events to need several chunks, a distant seek or a saved point.
#[test]
fn a_busy_key_agrees_with_the_interpreter() {
    let names = ["groups", "sqlite-operator"];
    let suite = Suite::build(
        names.map(|name| compile(&catalogs().join(name).join("flow.yaml"), false)).into(),
    );
    for (index, name) in names.iter().enumerate() {
        for (seed, workers) in [(0, 1), (1, 3)] {
            let verdict = suite
                .verify(index, &busy_stream(seed, 600, 40), on_workers(workers))
                .unwrap_or_else(|error| panic!("{name}, seed {seed}: {error}"));
            assert_eq!((verdict.commits, verdict.stopped), (40, None));
        }
    }
}

#[test]
fn the_examples_agree_with_the_interpreter() {
    let found = catalogs_in(catalogs().join("../../examples"));
    let suite = Suite::build(found.iter().map(|(_, path)| compile(path, false)).collect());
    for (index, (name, path)) in found.iter().enumerate() {
        let fixture = std::fs::read_to_string(path.with_file_name("fixture.jsonl")).unwrap();
        let verdict = suite
            .verify(index, &fixture, on_workers(2))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(
            (verdict.commits, verdict.stopped),
            (fixture.matches("\"commit\"").count(), None),
            "{name}"
        );
    }
}

/// The binary is built from one catalog and the interpreter runs another.
#[test]
fn verify_names_the_commit_the_key_and_the_field_that_differ() {
    let music = catalogs().join("../../examples/music");
    let folder = tempfile::tempdir().unwrap();
    let altered = std::fs::read_to_string(music.join("flow.yaml"))
        .unwrap()
        .replace("titles, $plays", "titles, min($plays, 950) AS plays");
    std::fs::write(folder.path().join("flow.yaml"), altered).unwrap();

    let mut suite = Suite::build(vec![compile(&folder.path().join("flow.yaml"), false)]);
    suite.compilations[0] = compile(&music.join("flow.yaml"), false);
    let error = suite
        .verify(0, &std::fs::read_to_string(music.join("fixture.jsonl")).unwrap(), on_workers(1))
        .err()
        .unwrap();
    let expected = "commit 2, `music/discographies`, key [1], field `/plays`: the compiled \
        pipeline has 1350, but SQLite has 1400";
    assert_eq!(error.to_string(), format!("the two engines differ: {expected}"));
}
