//! Writes an explanation as text, or as a Mermaid diagram.

use std::fmt::Write;

use super::{Collection, Explanation, Measured, Operator};

impl Operator {
    fn title(&self) -> String {
        self.reads
            .as_ref()
            .map_or(self.operator.clone(), |collection| format!("{} {collection}", self.operator))
    }

    /// The lines that follow its details, in either format.
    fn facts(&self) -> impl Iterator<Item = String> {
        let state = self.state.as_ref().map(|state| format!("state: {state}"));
        let shared = (!self.shared_with.is_empty())
            .then(|| format!("shared with: {}", self.shared_with.join(", ")));
        let measured =
            self.measured.as_ref().map(|Measured { rows_in, rows_out, seconds, state_bytes }| {
                let held = if *state_bytes > 0 {
                    format!(", {state_bytes} bytes of state")
                } else {
                    String::new()
                };
                format!(
                    "measured: {rows_in} rows in, {rows_out} out, {:.1} ms{held}",
                    seconds * 1e3
                )
            });
        state.into_iter().chain(shared).chain(measured)
    }
}

impl Explanation {
    /// A table with one line for each derivation, and a blank line after it.
    fn write_overview(&self, out: &mut String) -> std::fmt::Result {
        let lines = self
            .collections
            .iter()
            .filter_map(|each| Some([&each.name, each.kind, each.engine, each.state?, each.cost?]));
        let lines: Vec<[&str; 5]> = [["derivation", "kind", "runs as", "state", "a change costs"]]
            .into_iter()
            .chain(lines)
            .collect();
        if lines.len() == 1 {
            return Ok(());
        }
        let widths: [usize; 4] = std::array::from_fn(|at| {
            lines.iter().map(|line| line[at].chars().count()).fold(0, usize::max)
        });
        for line in &lines {
            line.iter()
                .zip(widths)
                .try_for_each(|(cell, width)| write!(out, "{cell:<width$}  "))?;
            writeln!(out, "{}", line[4])?;
        }
        writeln!(out)
    }

    pub fn write_text(&self, out: &mut String) -> std::fmt::Result {
        self.write_overview(out)?;
        for (index, collection) in self.collections.iter().enumerate() {
            let Collection { name, role, kind, reason, .. } = collection;
            writeln!(
                out,
                "{}{role} {name}\n  a {kind}, because {reason}",
                if index > 0 { "\n" } else { "" }
            )?;
            collection
                .recognised
                .iter()
                .try_for_each(|note| writeln!(out, "  recognised: {note}"))?;
            if let Some(fallback) = &collection.fallback {
                writeln!(out, "  runs on the SQLite operator, because {}", fallback.reason)?;
                if let (Some(transform), Some(location), Some(statement)) =
                    (&fallback.transform, &fallback.location, &fallback.statement)
                {
                    writeln!(out, "    in `{transform}`, at {location}:")?;
                    statement.lines().try_for_each(|line| writeln!(out, "      {line}"))?;
                }
                fallback
                    .rewrite
                    .iter()
                    .try_for_each(|rewrite| writeln!(out, "    to compile it: {rewrite}"))?;
            }
            for operator in &collection.operators {
                let inputs: String =
                    operator.inputs.iter().map(|input| format!(" #{input}")).collect();
                let dataflow =
                    operator.dataflow.map(|name| format!("  [{name}]")).unwrap_or_default();
                writeln!(out, "  #{} {}{inputs}{dataflow}", operator.id, operator.title())?;
                operator.details.iter().try_for_each(|detail| writeln!(out, "       {detail}"))?;
                operator.facts().try_for_each(|fact| writeln!(out, "       {fact}"))?;
            }
            if collection.operators.iter().all(|operator| operator.state.is_none()) {
                writeln!(out, "  state: none")?;
            }
        }
        Ok(())
    }

    pub fn write_mermaid(&self, out: &mut String) -> std::fmt::Result {
        // An entity code is the only way to keep any character from meaning something to Mermaid.
        let label = |text: &str| -> String {
            text.chars()
                .map(|c| {
                    if c.is_alphanumeric() || " /-_.,:".contains(c) {
                        c.to_string()
                    } else {
                        format!("#{};", u32::from(c))
                    }
                })
                .collect()
        };
        writeln!(out, "flowchart TD")?;
        for (index, collection) in self.collections.iter().enumerate() {
            writeln!(
                out,
                "  subgraph c{index}[\"{}: {}\"]",
                label(&collection.name),
                collection.kind
            )?;
            for operator in &collection.operators {
                let facts = operator
                    .dataflow
                    .map(|name| format!("dataflow: {name}"))
                    .into_iter()
                    .chain(operator.facts());
                let facts: String = facts.map(|fact| format!("<br>{}", label(&fact))).collect();
                writeln!(
                    out,
                    "    c{index}_{}[\"{}{facts}\"]",
                    operator.id,
                    label(&operator.title())
                )?;
                operator.inputs.iter().try_for_each(|input| {
                    writeln!(out, "    c{index}_{input} --> c{index}_{}", operator.id)
                })?;
            }
            writeln!(out, "  end")?;
            for operator in &collection.operators {
                if let Some(source) = self
                    .collections
                    .iter()
                    .position(|other| Some(&other.name) == operator.reads.as_ref())
                {
                    writeln!(out, "  c{source} --> c{index}_{}", operator.id)?;
                }
            }
        }
        Ok(())
    }
}
