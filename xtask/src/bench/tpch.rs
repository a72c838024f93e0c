//! TPC-H as views: what a small commit costs, against DuckDB running the whole query again.

use std::fmt::{Display, Write as _};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use tpchgen::csv;
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};

use super::contenders::{Lab, with};
use super::measure::{latencies, once, quantile};
use super::report::{machine, rounded};
use crate::fixture::COMMIT;
use crate::root;

const SCALE: f64 = 1.0;
/// A commit changes one order in this many. Half of those it deletes, and half it inserts.
const ORDERS_FOR_EACH_CHANGE: usize = 1000;
const COMMITS: usize = 21;
const WORKERS: usize = 2;
const QUERIES: usize = 22;

/// The data as it is being written: flowc's first commit and its later ones, and the final tables for DuckDB.
struct Data {
    folder: PathBuf,
    commits: Vec<String>,
}

/// The commit that inserts or deletes an order, if any does. Keys use the first 8 of every 32 numbers.
fn change_of(order: usize) -> Option<(usize, bool)> {
    let place = (order / 32 * 8 + order % 32) % (2 * ORDERS_FOR_EACH_CHANGE);
    (place < 2 * COMMITS).then_some((place / 2, place.is_multiple_of(2)))
}

impl Data {
    /// Each row is its fields, with a `|` after each.
    fn add(
        &mut self,
        table: &str,
        header: &str,
        rows: impl Iterator<Item = impl Display>,
    ) -> Result<()> {
        let create = |ending| {
            File::create(self.folder.join(table).with_extension(ending)).map(BufWriter::new)
        };
        let (mut first, mut last) = (create("jsonl")?, create("csv")?);
        writeln!(last, "{}", header.replace(',', "|"))?;
        for row in rows.map(|row| row.to_string()) {
            let field = |(name, text): (&str, &str)| {
                (name.to_owned(), text.parse().map_or_else(|_| json!(text), Value::Number))
            };
            let mut document: Map<_, _> =
                header.split(',').zip(row.split('|')).map(field).collect();
            let order =
                ["o_orderkey", "l_orderkey"].iter().find_map(|key| document.get(*key)?.as_u64());
            let change = order.and_then(|order| change_of(order as usize));
            let mut line = |op: &str| {
                document.insert("_meta".into(), json!({"op": op}));
                serde_json::to_string(&(table, &document)).map(|line| line + "\n")
            };
            if let Some((commit, is_inserted)) = change {
                self.commits[commit] += &line(if is_inserted { "c" } else { "d" })?;
            }
            if change.is_none_or(|(_, is_inserted)| !is_inserted) {
                first.write_all(line("c")?.as_bytes())?;
            }
            if change.is_none_or(|(_, is_inserted)| is_inserted) {
                writeln!(last, "{}", row.trim_end_matches('|'))?;
            }
        }
        [first, last].into_iter().try_for_each(|file| Ok(file.into_inner()?.sync_all()?))
    }

    fn generate(folder: PathBuf) -> Result<Data> {
        let mut data = Data { folder, commits: vec![String::new(); COMMITS] };
        data.add("region", csv::RegionCsv::header(), RegionGenerator::new(SCALE, 1, 1).iter())?;
        data.add("nation", csv::NationCsv::header(), NationGenerator::new(SCALE, 1, 1).iter())?;
        data.add(
            "supplier",
            csv::SupplierCsv::header(),
            SupplierGenerator::new(SCALE, 1, 1).iter(),
        )?;
        data.add(
            "customer",
            csv::CustomerCsv::header(),
            CustomerGenerator::new(SCALE, 1, 1).iter(),
        )?;
        data.add("part", csv::PartCsv::header(), PartGenerator::new(SCALE, 1, 1).iter())?;
        data.add(
            "partsupp",
            csv::PartSuppCsv::header(),
            PartSuppGenerator::new(SCALE, 1, 1).iter(),
        )?;
        data.add("orders", csv::OrderCsv::header(), OrderGenerator::new(SCALE, 1, 1).iter())?;
        data.add(
            "lineitem",
            csv::LineItemCsv::header(),
            LineItemGenerator::new(SCALE, 1, 1).iter(),
        )?;
        Ok(data)
    }

    /// The files of the first commit, for the tables that `sql` names.
    fn tables_of(&self, sql: &str) -> Vec<PathBuf> {
        let all =
            ["region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem"]
                .into_iter();
        let is_read = |table: &&str| {
            sql.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == *table)
        };
        all.filter(is_read).map(|table| self.folder.join(table).with_extension("jsonl")).collect()
    }
}

/// Writes the rows that are left by all the `changes` of a run, given the pointers of their `key`.
fn settle(changes: &str, key: &[Value], path: &Path) -> Result<()> {
    let mut rows = std::collections::BTreeMap::new();
    for line in changes.lines().filter(|line| *line != COMMIT.trim_end()) {
        let row = serde_json::from_str::<Value>(line)?[1].take();
        let parts = Vec::from_iter(key.iter().map(|part| {
            part.as_str()
                .and_then(|part| row.pointer(part))
                .filter(|_| key != ["/flowc_key"])
                .map(Value::to_string)
        }));
        if row["_meta"]["op"] == "d" {
            rows.remove(&parts)
        } else {
            rows.insert(parts, format!("{row}\n"))
        };
    }
    Ok(fs::write(path, String::from_iter(rows.into_values()))?)
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub fn table(lab: &Lab, rounds: u32) -> Result<String> {
    let (folder, results) = (lab.clear("scratch/tpch")?, lab.clear("scratch/results")?);
    let [catalog, settings] = ["flow.yaml", "flowc.toml"].map(|name| folder.join(name));
    for path in [&catalog, &settings] {
        fs::copy(root().join("xtask/bench/tpch").join(path.strip_prefix(&folder)?), path)?;
    }
    let (queries, built) =
        (fs::read_to_string(&settings)?, lab.build(catalog.clone(), lab.scratch("tpch-stream"))?);
    let plan: Value =
        serde_json::from_str(&output(lab.flowc("explain", &catalog).arg("--format=json"))?)?;
    let views = Vec::from_iter(
        plan["collections"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|each| each["role"] == "derivation"),
    );
    let lowered = views.iter().filter(|view| view["engine"] == "native").count();

    eprintln!("generating TPC-H");
    let (data, mut ours) = (Data::generate(lab.clear("scratch/tables")?)?, Vec::new());
    for (view, sql) in views.iter().zip(queries.split("[views.").skip(1)) {
        let name = view["name"].as_str().unwrap_or_default();
        eprintln!("timing {name}");
        let mut command = with(built.reading("-").native(&[name], WORKERS), ["--changes"]);
        let (seconds, changes) =
            latencies(&mut command, &data.tables_of(sql), &data.commits, true)?;
        settle(
            &changes,
            view["key"].as_array().map_or(&[], Vec::as_slice),
            &results.join(name).with_extension("jsonl"),
        )?;
        ours.push(quantile(seconds, 0.5));
    }
    let mut duckdb = with(
        lab.peer("views_duckdb.py"),
        [&settings, &data.folder, Path::new("--check"), &results],
    );
    let theirs = output(duckdb.arg(format!("--rounds={rounds}")))?;
    let theirs: Vec<f64> = theirs.lines().map(str::parse).collect::<Result<_, _>>()?;

    let rebuilds = (1..=rounds).map(|round| {
        // The cache must not have seen the edit before.
        let edit = format!("'ASIA {round} {:?}'", std::time::SystemTime::now());
        fs::write(&settings, queries.replace("'ASIA'", &edit))?;
        Ok(once(&mut lab.flowc("build", &catalog), None)?.seconds)
    });
    let rebuild = quantile(rebuilds.collect::<Result<Vec<_>>>()?, 0.5);

    let ratios = || ours.iter().zip(&theirs).map(|(ours, theirs)| theirs / ours);
    let mean = (ratios().map(f64::ln).sum::<f64>() / QUERIES as f64).exp();
    let mut table = format!(
        "{}. {lowered} of {QUERIES} queries are lowered. A commit is **{}×** as fast as DuckDB's query, as the\n\
         geometric mean. A rebuild after editing one of the views takes {} s.\n\n\
         | Query | A commit | DuckDB | Ratio |\n|---|--:|--:|--:|\n",
        machine(),
        rounded(mean),
        rounded(rebuild)
    );
    for (number, ((ours, theirs), ratio)) in (1..).zip(ours.iter().zip(&theirs).zip(ratios())) {
        let [ours, theirs, ratio] = [ours * 1e3, theirs * 1e3, ratio].map(rounded);
        writeln!(table, "| {number} | {ours} ms | {theirs} ms | {ratio}× |")?;
    }
    Ok(table)
}
