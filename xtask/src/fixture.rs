//! What the seeded streams share: their flags, their randomness and their lines.

use std::fmt::Arguments;
use std::io::{self, Write};

use rand::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;

#[derive(clap::Args, Clone, Copy)]
pub struct Shape {
    /// How many events to write
    #[arg(long, default_value_t = 1000)]
    pub events: usize,
    /// Create only this many payments, and keep rewriting them
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub rows: Option<u32>,
    /// How many lines make a commit
    #[arg(long, default_value_t = COMMIT_EVERY, value_parser = clap::value_parser!(u64).range(1..))]
    pub commit_every: u64,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

pub const COMMIT: &str = "{\"commit\":true}\n";
const COMMIT_EVERY: u64 = 10_000;

impl Shape {
    pub fn of(events: usize) -> Shape {
        Shape { events, rows: None, commit_every: COMMIT_EVERY, seed: 1 }
    }
}

pub struct Fixture<'w> {
    pub rng: Xoshiro256PlusPlus,
    out: &'w mut dyn Write,
    lines: u64,
    commit_every: u64,
}

impl<'w> Fixture<'w> {
    pub fn new(shape: Shape, out: &'w mut dyn Write) -> Self {
        let rng = Xoshiro256PlusPlus::seed_from_u64(shape.seed);
        Fixture { rng, out, lines: 0, commit_every: shape.commit_every }
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.rng.random_range(0..from.len())]
    }

    /// Writes the document that has these members.
    pub fn write(&mut self, collection: Arguments, members: Arguments) -> io::Result<()> {
        writeln!(self.out, r#"["{collection}",{{{members}}}]"#)?;
        self.lines += 1;
        if self.lines.is_multiple_of(self.commit_every) {
            self.out.write_all(COMMIT.as_bytes())?;
        }
        Ok(())
    }
}
