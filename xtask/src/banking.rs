//! A seeded change stream for the banking example.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use rand::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Shape {
    /// How many payment events to write. A fifth are updates or deletes
    #[arg(long, default_value_t = 1000)]
    events: usize,
    /// How many lines make a commit
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    commit_every: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

const TAGS: &[&str] = &[
    "abroad",
    "app",
    "bills",
    "card-present",
    "commute",
    "family",
    "food",
    "holiday",
    "home",
    "instalment",
    "late-night",
    "leisure",
    "points",
    "refundable",
    "subscription",
    "tap",
    "web",
    "work",
];
const CITIES: &[&str] = &["Bergen", "Évora", "Graz", "Kraków", "Leeds", "Turku"];
const TRADES: &[&str] =
    &["entertainment", "gas", "grocery", "online", "restaurant", "retail", "travel"];
const STATUSES: [(&str, u32); 3] = [("approved", 80), ("pending", 12), ("declined", 8)];

/// 2026-03-01. The stream covers the thirty days from then.
const START: u64 = 1_772_323_200;
const SPAN: u64 = 30 * 86_400;

struct Bank<W> {
    rng: Xoshiro256PlusPlus,
    out: W,
    lines: u64,
    commit_every: u64,
}

impl<W: Write> Bank<W> {
    fn write(&mut self, table: &str, op: &str, row: &Value) -> io::Result<()> {
        let mut document = row.clone();
        document["_meta"] = json!({"op": op, "source": {"schema": "public", "table": table}});
        writeln!(self.out, "{}", json!([format!("bank/{table}"), document]))?;
        self.lines += 1;
        if self.lines.is_multiple_of(self.commit_every) {
            writeln!(self.out, r#"{{"commit":true}}"#)?;
        }
        Ok(())
    }

    /// Creates `count` rows, and gives them.
    fn table(
        &mut self,
        table: &str,
        count: usize,
        mut row: impl FnMut(&mut Self, usize) -> Value,
    ) -> io::Result<Vec<Value>> {
        let rows: Vec<_> = (0..count.max(3)).map(|number| row(self, number)).collect();
        rows.iter().try_for_each(|row| self.write(table, "c", row))?;
        Ok(rows)
    }

    fn pick<T: Clone>(&mut self, from: &[T]) -> T {
        from[self.rng.random_range(0..from.len())].clone()
    }

    fn id_among(&mut self, rows: &[Value], name: &str) -> Value {
        rows[self.rng.random_range(0..rows.len())][name].clone()
    }

    fn id(&mut self) -> String {
        let bits: u128 = self.rng.random();
        let part = |shift: u32, width: u32| bits >> shift & ((1 << width) - 1);
        format!(
            "{:08x}-{:04x}-4{:03x}-8{:03x}-{:012x}",
            part(88, 32),
            part(72, 16),
            part(60, 12),
            part(48, 12),
            part(0, 48)
        )
    }

    fn money(&mut self, most: u32) -> String {
        format!("{}.{:02}", self.rng.random_range(0..most), self.rng.random_range(1..100))
    }

    fn status(&mut self) -> &'static str {
        STATUSES
            .choose_weighted(&mut self.rng, |(_, weight)| *weight)
            .map_or("approved", |(status, _)| status)
    }

    fn tags(&mut self) -> Value {
        let count = self.rng.random_range(4..12);
        TAGS.sample(&mut self.rng, count).copied().collect()
    }
}

pub fn generate(shape: &Shape, out: impl Write) -> io::Result<()> {
    let mut bank = Bank {
        rng: Xoshiro256PlusPlus::seed_from_u64(shape.seed),
        out,
        lines: 0,
        commit_every: shape.commit_every,
    };
    let customers = bank.table("customers", shape.events / 100, |bank, number| {
        json!({"customer_id": bank.id(), "name": format!("Customer {number}"), "email": format!("c{number}@example.com"), "city": bank.pick(CITIES)})
    })?;
    let mut accounts = bank.table("accounts", shape.events / 50, |bank, _| {
        let product = bank.pick(&["credit", "current", "savings"]);
        json!({"account_id": bank.id(), "customer_id": bank.id_among(&customers, "customer_id"), "product": product, "balance": bank.money(20_000)})
    })?;
    let merchants = bank.table("merchants", shape.events / 500, |bank, number| {
        let city = bank.rng.random_bool(0.9).then(|| bank.pick(CITIES));
        json!({"merchant_id": bank.id(), "name": format!("Merchant \"{number}\""), "trade": bank.pick(TRADES), "city": city})
    })?;

    let mut live: Vec<Value> = Vec::new();
    for event in 0..shape.events {
        if live.is_empty() || bank.rng.random_bool(0.8) {
            let lateness =
                if bank.rng.random_bool(0.05) { bank.rng.random_range(0..3600) } else { 0 };
            let time = UNIX_EPOCH
                + Duration::from_secs(START + SPAN * event as u64 / shape.events as u64 - lateness);
            let holders = if bank.rng.random_bool(0.02) { &accounts[..1] } else { &accounts[..] };
            let payment = json!({
                "payment_id": bank.id(),
                "account_id": bank.id_among(holders, "account_id"),
                "merchant_id": bank.id_among(&merchants, "merchant_id"),
                "amount": bank.money(500),
                "status": bank.status(),
                "reference": format!("Card payment number {event}"),
                "paid_at": humantime::format_rfc3339_seconds(time).to_string(),
                "tags": bank.tags(),
            });
            bank.write("payments", "c", &payment)?;
            live.push(payment);
            continue;
        }
        // Changes fall on recent payments.
        let at = bank.rng.random_range(live.len().saturating_sub(50_000)..live.len());
        match bank.rng.random_range(0..100) {
            0..15 => {
                bank.write(
                    "payments",
                    "d",
                    &json!({"payment_id": live.swap_remove(at)["payment_id"]}),
                )?;
                continue;
            }
            15..70 => live[at]["status"] = bank.pick(&STATUSES).0.into(),
            70..85 => live[at]["amount"] = bank.money(500).into(),
            85..97 => live[at]["tags"] = bank.tags(),
            _ => live[at]["account_id"] = bank.id_among(&accounts, "account_id"),
        }
        bank.write("payments", "u", &live[at])?;
        if bank.rng.random_bool(0.01) {
            let at = bank.rng.random_range(1..accounts.len());
            accounts[at]["balance"] = bank.money(20_000).into();
            bank.write("accounts", "u", &accounts[at])?;
        }
    }
    bank.out.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(seed: u64) -> String {
        let mut out = Vec::new();
        generate(&Shape { events: 2000, commit_every: 500, seed }, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_seed_fixes_the_stream_and_a_fifth_of_it_is_changes() {
        assert_eq!(stream(1), stream(1));
        assert_ne!(stream(1), stream(2));
        let changes = stream(1)
            .lines()
            .filter(|line| line.contains("bank/payments") && !line.contains(r#""op":"c""#))
            .count();
        assert!((340..460).contains(&changes), "{changes}");
    }
}
