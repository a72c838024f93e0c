//! A seeded change stream for the banking example.

use std::fmt::{self, Arguments, Display};
use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use rand::prelude::*;

use crate::fixture::{Fixture, Shape};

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

#[derive(Clone, Copy)]
struct Uuid(u128);

impl Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e] = [(88, 32), (72, 16), (60, 12), (48, 12), (0, 48)]
            .map(|(shift, width): (u32, u32)| (self.0 >> shift) as u64 & ((1 << width) - 1));
        write!(f, "{a:08x}-{b:04x}-4{c:03x}-8{d:03x}-{e:012x}")
    }
}

#[derive(Clone, Copy)]
struct Cents(u32);

impl Display for Cents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0 / 100, self.0 % 100)
    }
}

#[derive(Clone, Copy)]
struct Account {
    id: Uuid,
    customer: Uuid,
    product: &'static str,
}

struct Payment {
    id: Uuid,
    account: Uuid,
    merchant: Uuid,
    amount: Cents,
    status: &'static str,
    number: usize,
    second: u64,
    tags: Box<[u8]>,
}

struct Bank<'w> {
    fixture: Fixture<'w>,
    accounts: Vec<Account>,
    merchants: Vec<Uuid>,
    live: Vec<Payment>,
}

impl Bank<'_> {
    fn write(&mut self, table: &str, op: char, members: Arguments) -> io::Result<()> {
        let source = format_args!(r#"{{"schema":"public","table":"{table}"}}"#);
        let members = format_args!(r#""_meta":{{"op":"{op}","source":{source}}},{members}"#);
        self.fixture.write(format_args!("bank/{table}"), members)
    }

    fn id(&mut self) -> Uuid {
        Uuid(self.fixture.rng.random())
    }

    fn below(&mut self, end: usize) -> usize {
        self.fixture.rng.random_range(0..end)
    }

    fn amount(&mut self) -> Cents {
        Cents(self.fixture.rng.random_range(1..50_000))
    }

    fn tags(&mut self) -> Box<[u8]> {
        let count = 4 + self.below(8);
        let chosen = rand::seq::index::sample(&mut self.fixture.rng, TAGS.len(), count);
        chosen.iter().map(|tag| tag as u8).collect()
    }

    fn open(&mut self, payments: usize) -> io::Result<()> {
        let mut customers = Vec::new();
        for number in 0..(payments / 100).max(3) {
            let (id, city) = (self.id(), self.fixture.pick(CITIES));
            let person =
                format_args!(r#""email":"c{number}@example.com","name":"Customer {number}""#);
            self.write(
                "customers",
                'c',
                format_args!(r#""city":"{city}","customer_id":"{id}",{person}"#),
            )?;
            customers.push(id);
        }
        for _ in 0..(payments / 50).max(3) {
            let product = self.fixture.pick(&["credit", "current", "savings"]);
            let account =
                Account { id: self.id(), customer: self.fixture.pick(&customers), product };
            self.write_account('c', account)?;
            self.accounts.push(account);
        }
        self.merchants = (0..(payments / 500).max(3)).map(|_| self.id()).collect();
        (1..self.merchants.len()).try_for_each(|number| self.write_merchant(number))
    }

    fn write_account(&mut self, op: char, account: Account) -> io::Result<()> {
        let (Account { id, customer, product }, balance) = (account, Cents(40 * self.amount().0));
        let holder = format_args!(r#""customer_id":"{customer}","product":"{product}""#);
        self.write(
            "accounts",
            op,
            format_args!(r#""account_id":"{id}","balance":"{balance}",{holder}"#),
        )
    }

    fn write_merchant(&mut self, number: usize) -> io::Result<()> {
        let (id, trade) = (self.merchants[number], self.fixture.pick(TRADES));
        let city = serde_json::json!((self.below(10) > 0).then(|| self.fixture.pick(CITIES)));
        let shop = format_args!(r#""name":"Merchant \"{number}\"","trade":"{trade}""#);
        self.write("merchants", 'c', format_args!(r#""city":{city},"merchant_id":"{id}",{shop}"#))
    }

    fn write_payment(&mut self, op: char, at: usize) -> io::Result<()> {
        let Payment { id, account, merchant, amount, status, number, second, .. } = self.live[at];
        let tags: Vec<_> = self.live[at].tags.iter().map(|tag| TAGS[usize::from(*tag)]).collect();
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(second));
        let members = format_args!(
            concat!(
                r#""account_id":"{}","amount":"{}","merchant_id":"{}","paid_at":"{}","payment_id":"{}","#,
                r#""reference":"Card payment number {}, made at terminal {}","status":"{}","tags":["{}"]"#
            ),
            account,
            amount,
            merchant,
            time,
            id,
            number,
            number % 9973,
            status,
            tags.join("\",\"")
        );
        self.write("payments", op, members)
    }

    /// Makes payment `number`, which is that far through `span` of them.
    fn pay(&mut self, number: usize, span: usize) -> io::Result<()> {
        let lateness = if self.below(20) == 0 { self.below(3600) as u64 } else { 0 };
        let holders = if self.below(50) == 0 { 1 } else { self.accounts.len() };
        let status = STATUSES.choose_weighted(&mut self.fixture.rng, |(_, weight)| *weight);
        let payment = Payment {
            id: self.id(),
            account: self.fixture.pick(&self.accounts[..holders]).id,
            merchant: self.fixture.pick(&self.merchants),
            amount: self.amount(),
            status: status.map_or("approved", |(status, _)| status),
            number,
            second: START + SPAN * (number % span) as u64 / span as u64 - lateness,
            tags: self.tags(),
        };
        self.live.push(payment);
        self.write_payment('c', self.live.len() - 1)
    }

    /// Updates or deletes one of the last `recent` payments.
    fn change(&mut self, recent: usize) -> io::Result<()> {
        let at = self.live.len() - 1 - self.below(recent.min(self.live.len()));
        match self.below(100) {
            0..15 => {
                let id = self.live.swap_remove(at).id;
                return self.write("payments", 'd', format_args!(r#""payment_id":"{id}""#));
            }
            15..70 => {
                let others = STATUSES.iter().filter(|(other, _)| *other != self.live[at].status);
                let others: Vec<_> = others.map(|(status, _)| *status).collect();
                self.live[at].status = self.fixture.pick(&others);
            }
            70..85 => self.live[at].amount = self.amount(),
            85..97 => self.live[at].tags = self.tags(),
            _ => self.live[at].account = self.fixture.pick(&self.accounts).id,
        }
        self.write_payment('u', at)?;
        if self.below(100) == 0 {
            let account = self.fixture.pick(&self.accounts[1..]);
            self.write_account('u', account)?;
        }
        Ok(())
    }
}

pub fn generate(shape: Shape, out: &mut dyn Write) -> io::Result<()> {
    let fixture = Fixture::new(shape, out);
    let mut bank = Bank { fixture, accounts: Vec::new(), merchants: Vec::new(), live: Vec::new() };
    let rows = shape.rows.map(|rows| rows as usize);
    let span = rows.unwrap_or(shape.events);
    bank.open(span)?;
    for event in 0..shape.events {
        match rows {
            Some(rows) if bank.live.len() == rows => bank.change(rows)?,
            None if !bank.live.is_empty() && bank.below(5) == 0 => bank.change(50_000)?,
            _ => bank.pay(event, span)?,
        }
    }
    // One merchant comes after its payments.
    bank.write_merchant(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payments(shape: Shape) -> Vec<serde_json::Value> {
        let mut out = Vec::new();
        generate(shape, &mut out).unwrap();
        let lines = serde_json::Deserializer::from_slice(&out).into_iter::<serde_json::Value>();
        let lines = lines.map(Result::unwrap).filter(|line| line[0] == "bank/payments");
        lines.map(|line| line[1].clone()).collect()
    }

    fn count(payments: &[serde_json::Value], op: &str) -> usize {
        payments.iter().filter(|payment| payment["_meta"]["op"] == op).count()
    }

    #[test]
    fn a_seed_fixes_the_stream_and_a_fifth_of_it_is_changes() {
        let stream = payments(Shape::of(2000));
        assert_eq!(stream, payments(Shape::of(2000)));
        assert_ne!(stream, payments(Shape { seed: 2, ..Shape::of(2000) }));
        assert!((340..460).contains(&(count(&stream, "u") + count(&stream, "d"))));
    }

    #[test]
    fn rewriting_keeps_the_number_of_rows() {
        let stream = payments(Shape { rows: Some(100), ..Shape::of(2000) });
        assert!((99..=100).contains(&(count(&stream, "c") - count(&stream, "d"))));
    }
}
