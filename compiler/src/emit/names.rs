//! Rust identifiers for users' names. Whatever a name holds, its identifier is plain ASCII.

use std::collections::BTreeSet;

use heck::ToSnakeCase;
use proc_macro2::Ident;
use quote::format_ident;

/// Names that generated code gives a meaning of its own.
const RESERVED: &[&str] = &[
    "build",
    "cx",
    "document",
    "flow",
    "flowc_runtime",
    "functions",
    "gen",
    "line",
    "list_of",
    "members",
    "object",
    "other",
    "out",
    "row",
    "scan",
    "schema",
    "sources",
    "sql",
    "start",
    "std",
    "unpack",
    "window_over",
];

#[derive(Clone, Default)]
pub struct Names(BTreeSet<String>);

impl Names {
    /// An identifier like `name` that has not been given out yet.
    pub fn fresh(&mut self, name: &str) -> Ident {
        let ascii: String = name
            .chars()
            .take(60)
            .map(|c| if c.is_ascii_alphanumeric() { c } else { ' ' })
            .collect();
        let mut stem = ascii.to_snake_case();
        if syn::parse_str::<Ident>(&stem).is_err() || RESERVED.contains(&stem.as_str()) {
            stem = format!("the_{stem}");
        }
        let mut numbered =
            std::iter::once(stem.clone()).chain((2..).map(|number| format!("{stem}_{number}")));
        format_ident!(
            "{}",
            numbered.find(|candidate| self.0.insert(candidate.clone())).unwrap_or(stem.clone())
        )
    }
}
