//! Random scalar expressions, compiled, against SQLite.

use codegen_tests::expressions::{edge_rows, expression_catalog};
use codegen_tests::{Suite, on_workers};
use flowc::testing::Compilation;
use flowc_runtime::run::flags::InputFlags;
use rand::prelude::*;
use serde_json::json;

#[test]
fn expressions_give_sqlites_values() {
    const COUNT: usize = 100;
    let seeds = std::env::var("FLOWC_SEEDS").ok().and_then(|seeds| seeds.parse().ok()).unwrap_or(8);
    let folder = tempfile::tempdir().unwrap();
    let catalogs: Vec<_> = (0..seeds)
        .map(|seed| expression_catalog(&mut StdRng::seed_from_u64(seed), COUNT))
        .collect();
    let compile = |catalog: &String| {
        std::fs::write(folder.path().join("flow.yaml"), catalog).unwrap();
        Compilation::new(&folder.path().join("flow.yaml"), false).unwrap()
    };
    let suite = Suite::build(catalogs.iter().map(compile).collect());

    let (mut compared, mut faults) = (0, Vec::new());
    for (index, catalog) in catalogs.iter().enumerate() {
        let fixture: String = edge_rows(&mut StdRng::seed_from_u64(index as u64))
            .iter()
            .map(|row| format!("{}\n", json!(["t/values", row])))
            .collect();
        // One at a time, since an expression that fails on some row stops its run.
        for (name, _) in suite.compilations[index]
            .fallbacks()
            .into_iter()
            .filter(|(_, fallback)| fallback.is_none())
        {
            match suite.verify(
                index,
                &fixture,
                InputFlags { names: vec![name.to_owned()], ..on_workers(1) },
            ) {
                Ok(verdict) => compared += usize::from(verdict.stopped.is_none()),
                Err(error) => faults.push(format!(
                    "{error}\n{}",
                    catalog
                        .split(&format!("{name}:"))
                        .nth(1)
                        .unwrap()
                        .lines()
                        .next()
                        .unwrap()
                        .split("lambda:")
                        .last()
                        .unwrap()
                )),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    assert!(
        compared * 10 >= catalogs.len() * COUNT * 8,
        "only {compared} expressions were compiled and ran to the end"
    );
}
