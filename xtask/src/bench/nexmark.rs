//! Nexmark as views, against Pathway.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;
use serde_json::{Value, json};

use super::contenders::{Lab, with};
use super::measure::{once, race};
use super::report::{machine, rounded, runs};
use crate::fixture::COMMIT;
use crate::root;

const EVENTS: usize = 1_000_000;
/// Pathway's answers are checked on this many events, and flowc's on all.
const CHECKED_EVENTS: usize = 100_000;
const EVENTS_IN_A_COMMIT: usize = 10_000;
const WORKERS: usize = 1;

fn document(number: usize, event: Event) -> (&'static str, Value) {
    match event {
        Event::Person(own) => (
            "person",
            json!({
                "id": own.id, "name": own.name, "email": own.email_address, "card": own.credit_card,
                "city": own.city, "state": own.state, "time": own.date_time, "extra": own.extra,
            }),
        ),
        Event::Auction(own) => (
            "auction",
            json!({
                "id": own.id, "item": own.item_name, "description": own.description, "initial": own.initial_bid,
                "reserve": own.reserve, "time": own.date_time, "expires": own.expires, "seller": own.seller,
                "category": own.category, "extra": own.extra,
            }),
        ),
        Event::Bid(own) => (
            "bid",
            json!({
                "id": number, "auction": own.auction, "bidder": own.bidder, "price": own.price,
                "channel": own.channel, "url": own.url, "time": own.date_time, "extra": own.extra,
            }),
        ),
    }
}

/// Writes `events.jsonl` for flowc, and for each kind of event a file for Pathway and one for DuckDB.
fn generate(folder: &Path, count: usize) -> Result<()> {
    let mut files = BTreeMap::new();
    let mut write = |name: String, line: &str| {
        if !files.contains_key(&name) {
            files.insert(name.clone(), BufWriter::new(File::create(folder.join(&name))?));
        }
        files.get_mut(&name).map_or(Ok(()), |file| writeln!(file, "{line}"))
    };
    let events = EventGenerator::new(NexmarkConfig {
        base_time: 1_700_000_000_000,
        ..NexmarkConfig::default()
    });
    let mut kinds = Vec::new();
    for (number, event) in events.take(count).enumerate() {
        let (kind, Value::Object(mut fields)) = document(number, event) else { continue };
        if !kinds.contains(&kind) {
            kinds.push(kind);
            write(
                format!("{kind}.csv"),
                &Vec::from_iter(fields.keys().map(String::as_str)).join("|"),
            )?;
        }
        write(
            format!("{kind}.csv"),
            &Vec::from_iter(fields.values().map(Value::to_string)).join("|"),
        )?;
        write("events.jsonl".into(), &json!([kind, fields]).to_string())?;
        if (number + 1) % EVENTS_IN_A_COMMIT == 0 {
            write("events.jsonl".into(), COMMIT.trim_end())?;
        }
        let key = fields.remove("id").map(|id| ("key".to_owned(), id));
        write(
            format!("{kind}.jsonl"),
            &Value::from_iter(fields.into_iter().chain(key)).to_string(),
        )?;
    }
    files.into_values().try_for_each(|file| Ok(file.into_inner()?.sync_all()?))
}

pub fn table(lab: &Lab, rounds: u32) -> Result<String> {
    let (catalog, names) = (
        root().join("xtask/bench/nexmark/flow.yaml"),
        Vec::from_iter((0..9).map(|number| format!("q{number}"))),
    );
    let (folder, results) = (lab.clear("scratch/tables")?, lab.clear("scratch/results")?);
    let built = lab.build(catalog.clone(), folder.join("events.jsonl"))?;
    let pathway = |name: &str| with(with(lab.peer("nexmark_pathway.py"), [&folder]), [name]);
    let check = || {
        once(
            &mut with(
                lab.peer("views_duckdb.py"),
                [&catalog.with_file_name("flowc.toml"), &folder, Path::new("--check"), &results],
            ),
            None,
        )
    };

    eprintln!("comparing Nexmark with DuckDB");
    generate(&folder, CHECKED_EVENTS)?;
    names
        .iter()
        .try_for_each(|name| once(pathway(name).arg("--out").arg(&results), None).map(drop))?;
    check()?;
    generate(&folder, EVENTS)?;
    once(built.native(&[], WORKERS).arg("--out").arg(lab.clear("scratch/results")?), None)?;
    check()?;

    let mut table = format!(
        "{EVENTS} events on one thread; {}; {}.\n\n\
         | Query | Final state | Pathway | Ratio | `--changes`, {} commits |\n|---|--:|--:|--:|--:|\n",
        runs(rounds),
        machine(),
        EVENTS / EVENTS_IN_A_COMMIT
    );
    for (number, name) in names.iter().enumerate() {
        eprintln!("timing {name}");
        let [ours, changes] = race(
            rounds,
            [built.native(&[name], WORKERS), with(built.native(&[name], WORKERS), ["--changes"])],
        )?;
        let theirs = once(&mut pathway(name), None)?;
        let [ratio, ours, theirs, changes] =
            [theirs.seconds / ours.seconds, ours.seconds, theirs.seconds, changes.seconds]
                .map(rounded);
        writeln!(table, "| {number} | {ours} s | {theirs} s | {ratio}× | {changes} s |")?;
    }
    Ok(table)
}
