//! SQL text to syntax trees, read exactly as SQLite reads it.
//!
//! Everything here is given text that SQLite has already accepted, except for splitting.

mod dialect;
mod tokens;

pub use dialect::parse;
pub use tokens::{Token, TokenKind, split, tokenize};

/// Which argument of a date function is the time, which defaults to the present.
pub fn time_argument(function: &str) -> Option<usize> {
    match function {
        "date" | "datetime" | "julianday" | "time" | "timediff" | "unixepoch" => Some(0),
        "strftime" => Some(1),
        _ => None,
    }
}
