//! Views: the collections that flowc.toml defines, each by one query over others.

mod inputs;
mod query;
mod result;

use flowc_runtime::spec::{self, Parameter, RowShape, ViewQuery};
use toml::Spanned;
use url::Url;

use super::files::Files;
use super::load::check_name;
use super::settings::{Settings, ViewSettings};
use super::{Catalog, Collection, Definition, Table, quoted};
use crate::diagnostic::{Diagnostic, Report, Span, Text};
use crate::ir::Unsupported;
use crate::rel::Members;

/// The key of a view that has at most one row. No document has it, so each takes its default.
const ONLY_KEY: &str = "flowc_key";

/// The longest allowed chain of views that read one another.
const MAX_DEPTH: usize = 200;

pub struct View {
    pub query: ViewQuery,
    /// Where the query is written.
    pub span: Span,
    /// For each column of each table, how it is bound. Those that the query does not read stay NULL.
    pub parameters: Vec<Vec<Option<Parameter>>>,
    /// Why it cannot be lowered, if that is known already.
    pub obstacle: Option<Unsupported>,
    /// True if no two rows can have the same key, so the run need not check that.
    pub has_unique_key: bool,
    pub has_open_order: bool,
    pub is_volatile: bool,
    /// The fields that may differ from SQLite's by rounding.
    pub rounded: Members,
}

impl View {
    /// The statement that adds a document to `table`, which is the view's table number `index`.
    pub(super) fn insert(&self, index: usize, table: &Table) -> spec::Statement {
        let columns = table.columns.iter().zip(&self.parameters[index]);
        let (mut names, parameters): (Vec<_>, Vec<_>) = columns
            .filter_map(|(column, parameter)| Some((quoted(&column.name), parameter.clone()?)))
            .unzip();
        let values = if names.is_empty() { vec!["NULL"] } else { vec!["?"; names.len()] };
        names.extend(
            table.columns.first().filter(|_| names.is_empty()).map(|first| quoted(&first.name)),
        );
        let sql = format!(
            "INSERT INTO {} ({}) VALUES ({});",
            quoted(&table.name),
            names.join(", "),
            values.join(", ")
        );
        spec::Statement { sql, parameters, shape: RowShape::Properties(Vec::new()) }
    }
}

/// Defines each view after those that it reads.
struct Definer<'d> {
    catalog: &'d mut Catalog,
    settings: &'d Settings,
    url: &'d Url,
    files: &'d mut Files,
    report: &'d mut Report,
    /// The views that are being defined, each of which reads the next.
    open: Vec<String>,
}

/// `None` stands for a fault that has been reported already.
type Defined<T> = Result<T, Option<Diagnostic>>;

impl Catalog {
    pub(super) fn define_views(
        &mut self,
        settings: &Settings,
        url: &Url,
        files: &mut Files,
        report: &mut Report,
    ) {
        let mut taken: Vec<_> = self
            .collections
            .iter()
            .map(|each| (each.definition.name.to_lowercase(), each.definition.span.clone()))
            .collect();
        for name in settings.views.keys() {
            let (span, lower) = (settings.span(name), name.get_ref().to_lowercase());
            report.ok(check_name(name.get_ref(), &span));
            if let Some((_, earlier)) = taken.iter().find(|(own, _)| *own == lower) {
                let help = format!(
                    "the other is at {}; names that differ only in case are the same",
                    report.sources.describe(earlier)
                );
                report.add(
                    Diagnostic::error(format!("`{name}` is defined twice")).at(&span).help(help),
                );
            }
            taken.push((lower, span));
        }
        let mut definer = Definer { catalog: self, settings, url, files, report, open: Vec::new() };
        settings.views.iter().for_each(|(name, view)| definer.add(name, view));
    }
}

impl Definer<'_> {
    fn add(&mut self, name: &Spanned<String>, settings: &ViewSettings) {
        if self.catalog.find(name.get_ref()).is_some() {
            return;
        }
        self.open.push(name.get_ref().clone());
        let written = Text::new(settings.sql.get_ref().clone(), self.settings.span(&settings.sql));
        let text = self.files.text_beside(self.url, written, self.report).map_err(Some);
        let defined = text
            .and_then(|text| self.prepare(text))
            .and_then(|query| self.define(name, settings, query));
        self.open.pop();
        self.catalog.collections.push(defined.unwrap_or_else(|fault| {
            fault.into_iter().for_each(|fault| self.report.add(fault));
            Collection::new(
                Definition {
                    is_view: true,
                    ..Definition::broken(name.get_ref(), &self.settings.span(name))
                },
                None,
            )
        }));
    }

    /// The collection that a query calls `name`, at `span`.
    fn resolve(&mut self, name: &str, span: &Span) -> Defined<usize> {
        let (settings, is_named) = (self.settings, |own: &str| own.eq_ignore_ascii_case(name));
        let find = |catalog: &Catalog| {
            catalog.collections.iter().position(|each| is_named(&each.definition.name))
        };
        if let Some(start) = self.open.iter().position(|own| is_named(own)) {
            let names: Vec<_> = self.open[start..]
                .iter()
                .chain([&self.open[start]])
                .map(|own| format!("`{own}`"))
                .collect();
            let cycle = Diagnostic::error(format!("views form a cycle: {}", names.join(" reads ")));
            return Err(Some(cycle.at(span).help(
                "a view cannot read itself; for a recursion, use WITH RECURSIVE within one query",
            )));
        } else if let Some((own, view)) =
            settings.views.iter().find(|(own, _)| is_named(own.get_ref()))
        {
            if self.open.len() == MAX_DEPTH {
                return Err(Some(
                    Diagnostic::error(format!(
                        "views read one another deeper than the limit of {MAX_DEPTH}"
                    ))
                    .at(span),
                ));
            }
            self.add(own, view);
        } else if let Some(own) = settings
            .sources
            .keys()
            .find(|own| is_named(own.get_ref()) && find(self.catalog).is_none())
        {
            self.catalog.add_remote_source(own.get_ref(), span, settings, self.report);
        }
        let id = find(self.catalog).ok_or_else(|| {
            let known = self.catalog.collections.iter().map(|each| &each.definition.name).chain(settings.views.keys().map(Spanned::get_ref));
            let known: Vec<_> = known.collect();
            let whole = known.iter().find(|own| own.rsplit('/').next().is_some_and(is_named) || own.split('/').next().is_some_and(is_named));
            let unknown = Diagnostic::error(format!("there is no collection `{name}`")).at(span);
            Some(match whole {
                Some(whole) => unknown.help(format!("write a collection's whole name, in double quotes: {}", quoted(whole))),
                None => unknown
                    .help(format!("import it or, if it is defined elsewhere, add to flowc.toml:\n[sources.{name:?}]"))
                    .suggest(name, known),
            })
        })?;
        let Collection { definition, derive, .. } = &self.catalog.collections[id];
        if definition.is_view && derive.is_none() { Err(None) } else { Ok(id) }
    }
}
