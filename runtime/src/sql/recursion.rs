//! A recursive CTE that reads no table, run as SQLite runs it: a row at a time, from a queue.

use std::collections::VecDeque;

use super::{Context, Distinct, Outcome, Value};
use crate::error::Error;

const MAX_ROWS: usize = 10_000_000;
const MAX_BYTES: usize = 512 << 20;

pub fn endless_recursion() -> Error {
    Error::new("a recursive CTE has not ended within the limits").hint(
        "give it a WHERE that ends it; if the data can have a cycle, use UNION rather than UNION \
         ALL, and no column that grows at each step",
    )
}

#[derive(Default)]
pub struct Recursion<'a, const N: usize> {
    queue: VecDeque<[Value<'a>; N]>,
    seen: Distinct<'a>,
    rows: usize,
}

impl<'a, const N: usize> Recursion<'a, N> {
    /// Under UNION a row has a `key`, and is left out if an earlier one had the same.
    pub fn push(&mut self, key: Option<&'a [u8]>, row: [Value<'a>; N]) {
        if key.is_none_or(|key| self.seen.insert(key)) {
            self.rows += 1;
            self.queue.push_back(row);
        }
    }

    pub fn next(&mut self, cx: &'a Context) -> Outcome<'a, Option<[Value<'a>; N]>> {
        if self.rows > MAX_ROWS || cx.arena.allocated_bytes() > MAX_BYTES {
            return Err(cx.fail(endless_recursion()));
        }
        Ok(self.queue.pop_front())
    }
}
