//! Runs the banking example on its bundled changes, and shows what each commit does.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const STORY: [&str; 4] = [
    "Three payments arrive, and two are approved.",
    "The 250.00 payment is declined after all: its row goes, and the total and the maximum fall back.",
    "The pending payment is approved, and its amount corrected.",
    "The first payment is deleted.",
];

pub fn run() -> Result<()> {
    let example = crate::root().join("examples/banking");
    // Neither flowc nor the pipeline is optimised much, which saves minutes. The tests share the cache.
    let mut pipeline = crate::cargo("run");
    pipeline
        .envs(testbed::cache_settings())
        .args(["--package", "flowc", "--", "run"])
        .arg(&example);
    pipeline.args([
        "--changes",
        "--sorted",
        "--name",
        "bank/approved",
        "--name",
        "bank/account-totals",
        "--fixture",
    ]);
    let changes = output(pipeline.arg(example.join("fixture.jsonl")))?;

    for (story, commit) in STORY.iter().zip(changes.split("{\"commit\":true}\n")) {
        println!("\n{story}");
        for line in commit.lines() {
            let (collection, row): (String, Value) = serde_json::from_str(line)?;
            let verb = match row["_meta"]["op"].as_str() {
                Some("c") => "added",
                Some("u") => "corrected",
                _ => "taken back",
            };
            let shown =
                ["payment_id", "amount", "payments", "total_cents", "largest_cents"].into_iter();
            let fields: Vec<_> =
                shown.filter_map(|name| Some(format!("{name} {}", row.get(name)?))).collect();
            println!("  {verb:<10}  {collection:<19}  {}", fields.join(", "));
        }
    }
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let finished = command.stderr(Stdio::inherit()).output().context("cannot start the demo")?;
    ensure!(finished.status.success(), "the demo ended with {}", finished.status);
    Ok(String::from_utf8(finished.stdout)?)
}
