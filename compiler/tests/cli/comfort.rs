//! Starting out: `init`, help, tables, summaries, and a machine without Rust.

use crate::{Outcome, Project};

#[test]
fn init_writes_a_clean_project_and_overwrites_nothing() {
    let project = Project::starter();
    assert_eq!(project.flowc("check").err, "no errors in 2 collections\n");
    project.write("flow.yaml", "mine");
    project.flowc("init").failed_with("is already there");
    assert_eq!(project.read("flow.yaml"), "mine");
    assert_eq!(project.flowc("init new/shop").status, 0);
    assert_eq!(project.flowc("test new/shop").status, 0);
}

#[test]
fn results_can_be_shown_as_tables() {
    let project = Project::starter();
    assert_eq!(
        project.run("--fixture fixture.jsonl --format table").out,
        "shop/spending (1 row)\ncustomer  cents  orders\nnorth     350    2\n\n"
    );
    insta::assert_snapshot!(project.run("--fixture fixture.jsonl --format table --changes").out);
}

#[test]
fn a_long_replay_ends_with_a_summary_on_standard_error() {
    let project = Project::starter();
    project.write("in", "{\"id\":1,\"customer\":\"a\",\"cents\":1}\n".repeat(100_000));
    let outcome = project.flowc("run --input shop/orders=in");
    assert_eq!(outcome.out.lines().count(), 1);
    assert!(
        outcome.err.starts_with("read 100,000 lines and wrote 56 B in ")
            && outcome.err.lines().count() == 1,
        "{}",
        outcome.err
    );
}

#[test]
fn every_command_has_an_example_and_a_completion() {
    let project = Project::new(&[]);
    let (help, completions) = (project.flowc("--help").out, project.flowc("completions bash").out);
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert_eq!(commands.len(), 17);
    for command in commands {
        assert!(
            project
                .flowc(&format!("{command} --help"))
                .out
                .contains(&format!(":\n  flowc {command}")),
            "{command}"
        );
        assert!(completions.contains(command));
    }
    assert_eq!(project.flowc("--version").out, format!("flowc {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn a_module_that_another_release_laid_out_differently_is_replaced() {
    let project = Project::starter();
    let former = ["crate/runtime/src/spec.rs", "crate/runtime/src/error/mod.rs"];
    former.iter().for_each(|file| project.write(file, "// An earlier release's."));
    project.write("crate/src/mine.rs", "// The user's.");
    project.ok("build --emit crate");
    assert_eq!(former.map(|file| project.path(file).exists()), [false; 2]);
    for kept in ["runtime/src/spec/mod.rs", "runtime/src/error.rs", "src/mine.rs"] {
        assert!(project.path(&format!("crate/{kept}")).exists(), "{kept}");
    }
}

#[test]
fn cargo_is_needed_only_for_a_catalog_that_has_changed() {
    let project = Project::starter();
    let without_rust = || {
        Outcome::of(
            project.command("run --fixture fixture.jsonl").env("PATH", "").output().unwrap(),
        )
    };
    let built = project.flowc("run --fixture fixture.jsonl");
    assert_eq!((built.status, without_rust().out), (0, built.out));
    project.write("flow.yaml", project.read("flow.yaml").replace("1 AS orders", "2 AS orders"));
    without_rust().failed_with("`--engine sqlite`");
}

#[test]
fn no_connector_has_the_runtime_compiled_again() {
    let [alone, with_connectors] = ["flowc-runtime", "flowc-connectors"].map(|package| {
        let mut tree = std::process::Command::new(env!("CARGO"));
        tree.args(["tree", "--locked", "--all-features", "--edges=normal,build", "--prefix=none"]);
        tree.args(["--format={p} {f}", "--package=flowc-runtime", "--package", package])
            .current_dir(crate::root());
        Outcome::of(tree.output().unwrap()).out.replace(" (*)", "")
    });
    let changed = alone.lines().filter(|line| with_connectors.lines().all(|other| other != *line));
    assert_eq!(Vec::from_iter(changed), [""; 0], "runtime/Cargo.toml lacks features of these");
    assert!(alone.contains("timely"));
}

#[test]
fn the_cache_is_shown_and_cleaned_once_no_build_has_it() {
    use std::io::BufRead;
    let ours = ["bin/pipeline-0a", "crate/runtime/Cargo.toml", "target/a"];
    let theirs = ["bin/pipeline-mine", "python/a", "notes"];
    let project = Project::new(&[]);
    ours.iter().chain(&theirs).for_each(|name| project.write(name, "12345"));
    let cache = |arguments| {
        let mut command = project.command(arguments);
        command.env("FLOWC_CACHE", project.path("")).stderr(std::process::Stdio::piped());
        command
    };
    let shown = Outcome::of(cache("cache").output().unwrap()).out;
    assert!(
        shown.contains("5 B  1 pipeline\n") && shown.contains("10 B  compiled crates\n"),
        "{shown}"
    );
    Outcome::of(cache("cache").env("FLOWC_CACHE_LIMIT", "much").output().unwrap())
        .failed_with("not a size");

    let lock = std::fs::File::create(project.path("lock")).unwrap();
    lock.lock().unwrap();
    let mut cleaning = cache("cache clean").spawn().unwrap();
    let mut said = std::io::BufReader::new(cleaning.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().starts_with("waiting for another build"));
    assert!(project.path(ours[0]).exists());
    drop(lock);
    assert!(cleaning.wait().unwrap().success());
    let exists = |name| project.path(name).exists();
    assert_eq!((ours.map(exists), theirs.map(exists)), ([false; 3], [true; 3]));
}
