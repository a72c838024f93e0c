//! A logical plan as text, for `explain --stage`.

use std::collections::BTreeMap;
use std::fmt::Write;

use flowc_runtime::spec::Pipeline;
use flowc_runtime::spec::dataflow::{DocumentReducer, Keep, Total, View};

use super::{
    AsOf, Engine, Gate, Gather, Grouping, Logical, Matching, Reduce, Rel, RelId, Versions,
};
use crate::ir::{ColumnId, Columns, Scalar, show_reducer};

fn view_name(view: View) -> &'static str {
    if view == View::Rows { "rows" } else { "documents" }
}

struct Printer<'p> {
    pipeline: &'p Pipeline,
    columns: &'p Columns,
    numbers: BTreeMap<RelId, usize>,
}

impl Logical {
    /// Each relation is shown under the first derivation that uses it.
    pub fn show(&self, pipeline: &Pipeline) -> String {
        let numbers = self.order().into_iter().zip(1..).collect();
        let printer = Printer { pipeline, columns: &self.graph.columns, numbers };
        let (mut text, mut shown) = (String::new(), 0);
        for derivation in &self.derivations {
            let gap = if text.is_empty() { "" } else { "\n" };
            _ = writeln!(text, "{gap}derivation {}", pipeline.collections[derivation.id].name);
            for id in self.graph.order(derivation.roots.iter().copied()) {
                if printer.numbers[&id] > shown {
                    shown = printer.numbers[&id];
                    let (title, details) = printer.relation(&self.graph[id]);
                    let inputs = self.graph[id].inputs().into_iter();
                    let inputs: String =
                        inputs.map(|input| format!(" %{}", printer.numbers[&input])).collect();
                    _ = writeln!(text, "  %{shown} {title}{inputs}");
                    details.iter().for_each(|detail| _ = writeln!(text, "       {detail}"));
                }
            }
        }
        text
    }
}

impl Printer<'_> {
    fn names<'c>(&self, columns: impl IntoIterator<Item = &'c ColumnId>) -> String {
        self.columns.list(&Vec::from_iter(columns.into_iter().copied().map(Scalar::Column)))
    }

    /// Gives a title, and lines of detail.
    fn relation(&self, rel: &Rel) -> (String, Vec<String>) {
        let (columns, show) = (self.columns, |scalar| self.columns.show(scalar));
        let (title, details) = match rel {
            Rel::Get { collection, view, attributes, .. } => {
                let name = &self.pipeline.collections[*collection].name;
                return (
                    format!("Get {} of {name}", view_name(*view)),
                    vec![self.names(attributes.values())],
                );
            }
            Rel::Rename { columns, .. } => ("Rename", vec![self.names(columns.keys())]),
            Rel::Extend { steps, .. } => {
                ("Extend", steps.iter().map(|step| columns.show_step(step)).collect())
            }
            Rel::Project { branches, columns: names, keep, .. } => {
                let title =
                    if *keep == Keep::All { "Project" } else { "Project, the last of each key," };
                let names = (!names.is_empty()).then(|| format!("as {}", self.names(names)));
                (title, columns.show_queries(branches).into_iter().chain(names).collect())
            }
            Rel::Union { .. } => ("Union", Vec::new()),
            Rel::Arrange { key, .. } => ("Arrange", vec![format!("by {}", show(key))]),
            Rel::Join { is_unique, .. } => {
                (if *is_unique { "Join, to at most one," } else { "Join" }, Vec::new())
            }
            Rel::Match(join) => {
                let title = match join.kind {
                    Matching::Inner => "Match",
                    Matching::Left => "Match, or else pad,",
                    Matching::Range { .. } => "Match, by range,",
                };
                (title, vec![format!("by {}", columns.list(&join.keys))])
            }
            Rel::Reduce(reduce) => self.reduce(reduce),
            Rel::TopK { key, position, cut, .. } => (
                "TopK",
                vec![format!("{cut:?} for each {}, in order of {}", show(key), show(position))],
            ),
            Rel::Window(window) => {
                let key = format!("by {}, in order of {}", show(&window.key), show(&window.peers));
                ("Window", [vec![key], columns.show_window_calls(&window.calls)].concat())
            }
            Rel::Iterate(iterate) => {
                let all = [&iterate.initial].into_iter().chain(&iterate.branches);
                let given = all.map(|(_, values)| format!("give {}", columns.list(values)));
                ("Iterate", given.chain([format!("as {}", self.names(&iterate.columns))]).collect())
            }
            Rel::Previous { columns } => ("Previous", vec![self.names(columns)]),
            Rel::Unit => ("Unit", Vec::new()),
            Rel::AsOf(lookup) => ("AsOf", self.as_of(lookup)),
            Rel::Versions(versions) => ("Versions", self.versions(versions)),
            Rel::Rekey { key, .. } => ("Rekey", vec![format!("by {}", columns.list(key))]),
            Rel::Gate { gate, .. } => match gate {
                Gate::Select(condition) => ("Select", vec![format!("where {}", show(condition))]),
                Gate::RequireClock { .. } => ("RequireClock", Vec::new()),
                Gate::Due { .. } => ("Due", Vec::new()),
                Gate::Sequenced { .. } => ("Sequenced", Vec::new()),
                Gate::Screen(queries) => ("Screen", columns.show_queries(queries)),
                Gate::Valve { .. } => ("Valve", Vec::new()),
            },
            Rel::History { .. } => ("History", Vec::new()),
            Rel::Opaque {
                engine: Engine::SqliteTable(all, _) | Engine::ModuleTable(all, _),
                ..
            } => {
                let reads = all
                    .iter()
                    .map(|reads| format!("read {} by {}", show(&reads.document), show(&reads.key)));
                ("Opaque", reads.collect())
            }
            Rel::Opaque { .. } => ("Opaque", Vec::new()),
            Rel::Faults { .. } => ("Faults", Vec::new()),
            Rel::Check { .. } => ("Check", Vec::new()),
            Rel::Export { view, .. } => {
                return (format!("Export {}", view_name(*view)), Vec::new());
            }
            Rel::Write { .. } => ("Write", Vec::new()),
        };
        (title.into(), details)
    }

    fn reduce(&self, reduce: &Reduce) -> (&'static str, Vec<String>) {
        let line = |column: &ColumnId, how: &str, value| {
            format!("{} = {how}({})", self.names([column]), self.columns.show(value))
        };
        let aggregates = reduce.aggregates.iter();
        let aggregates =
            aggregates.map(|each| line(&each.column, &show_reducer(&each.reducer), &each.value));
        let document = reduce.document.iter().map(|(column, how, value)| {
            line(column, if *how == DocumentReducer::Fold { "fold" } else { "last" }, value)
        });
        let title = match reduce.grouping {
            Grouping::Publications | Grouping::Rows => "Reduce",
            Grouping::PublicationsOfOneRow => "Reduce, within each row,",
            Grouping::Reads(_) => "Reduce, with the last read,",
        };
        let key = format!("by {}", self.columns.show(&reduce.key));
        (title, [key].into_iter().chain(aggregates).chain(document).collect())
    }

    fn as_of(&self, lookup: &AsOf) -> Vec<String> {
        let value = |(index, (column, value)): (usize, &(ColumnId, Scalar))| {
            let value = match &lookup.gather {
                Gather::Totals(totals) => {
                    let total = self
                        .columns
                        .show_aggregate(totals[index].function(), std::slice::from_ref(value));
                    if let Total::Distinct(..) = totals[index] {
                        format!("distinct {total}")
                    } else {
                        total
                    }
                }
                _ => self.columns.show(value),
            };
            format!("{} = {value}", self.names([column]))
        };
        let found = if let Gather::List { .. } = lookup.gather { "list" } else { "look up" };
        let key = format!(
            "{found} `{}` by {}",
            lookup.table.escape_debug(),
            self.columns.show(&lookup.key[0])
        );
        [key].into_iter().chain(lookup.values.iter().enumerate().map(value)).collect()
    }

    fn versions(&self, versions: &Versions) -> Vec<String> {
        let writes = versions.writes.iter().flat_map(|write| {
            let key = format!(
                "write `{}` by {}",
                versions.table.escape_debug(),
                self.columns.show(&write.key)
            );
            [key].into_iter().chain(self.columns.show_queries(&write.rules))
        });
        writes.collect()
    }
}
