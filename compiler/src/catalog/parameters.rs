//! Finds the field that each parameter names, and how it is bound.

use std::collections::BTreeSet;

use flowc_runtime::json::{Format, Pointer};
use flowc_runtime::spec::{self, Coercion, CollectionId, Parameter, RowShape};

use super::Catalog;
use super::collection::{Definition, OP, PUBLISHED_AT, TRUNCATED, field_name};
use super::lambda::Statement;
use crate::diagnostic::{Diagnostic, Report, Span};

/// The field that a parameter spells, and whether it is in the verbatim form `$p::(field)`.
fn spelled_field(spelling: &str) -> (String, bool) {
    match spelling.split_once("::(").and_then(|(_, rest)| rest.strip_suffix(')')) {
        Some(field) => (field.to_owned(), true),
        None => (spelling[1..].replace('$', "/"), false),
    }
}

/// Whether a result with these columns is the document itself.
pub fn is_document(columns: &[String]) -> bool {
    matches!(columns, [only] if only.to_lowercase().starts_with("json"))
}

/// Binds a field as text, so that a decimal string that only decimal functions use keeps its
/// digits.
pub fn as_text(parameter: Parameter) -> Parameter {
    match parameter {
        Parameter::Field(field, Coercion::Real) => Parameter::Field(field, Coercion::None),
        other => other,
    }
}

impl Definition {
    /// The field name and the location that a parameter stands for.
    pub fn resolve_parameter(&self, spelling: &str) -> Option<(String, Pointer)> {
        let (field, verbatim) = spelled_field(spelling);
        let stands_for = |(written, actual): (char, char)| {
            written == actual
                || written == '_' && (actual.is_whitespace() || actual == '-' && !verbatim)
        };
        let is_loose_match = |name: &str| {
            name.chars().count() == field.chars().count()
                && field.chars().zip(name.chars()).all(stands_for)
        };
        let declared = self
            .projections
            .get_key_value(&field)
            .or_else(|| self.projections.iter().find(|(name, _)| is_loose_match(name)));
        let undeclared = || {
            Pointer::parse(&format!("/{field}")).filter(|pointer| self.read.open || pointer.is(OP))
        };
        declared
            .map(|(name, pointer)| (name.clone(), pointer.clone()))
            .or_else(|| undeclared().map(|pointer| (field_name(&pointer), pointer)))
    }

    pub(super) fn check_parameters(&self, parameters: &[(String, Span)], report: &mut Report) {
        for (spelling, span) in
            parameters.iter().filter(|(each, _)| self.resolve_parameter(each).is_none())
        {
            report.add(self.unknown_parameter(spelling, span));
        }
    }

    fn unknown_parameter(&self, spelling: &str, span: &Span) -> Diagnostic {
        let spellings = self
            .projections
            .keys()
            .map(|name| format!("${}", name.replace('/', "$").replace(['-', ' '], "_")));
        Diagnostic::error(format!("`{}` has no field `{}`", self.name, spelled_field(spelling).0))
            .at(span)
            .help("declare the field in the collection's schema")
            .suggest(spelling, spellings)
    }
}

impl Catalog {
    /// The format of a field. One that an open derived collection does not declare has the format
    /// that all its sources agree on. The outer `None` means that nothing declares the field.
    fn format_of(&self, id: CollectionId, pointer: &Pointer) -> Option<Option<Format>> {
        let (mut pending, mut met, mut formats) = (vec![id], BTreeSet::from([id]), Vec::new());
        while let Some(id) = pending.pop() {
            let read = &self.collections[id].definition.read;
            if let Some((shape, _)) = read.shape.locate(pointer) {
                formats.push(shape.format);
                continue;
            }
            let sources: Vec<_> = self
                .transforms(id)
                .iter()
                .filter_map(|transform| self.find(&transform.source))
                .filter(|source| *source != id)
                .collect();
            (read.open && !sources.is_empty()).then_some(())?;
            pending.extend(sources.into_iter().filter(|source| met.insert(*source)));
        }
        formats.first().copied().filter(|first| formats.iter().all(|format| format == first))
    }

    /// How the field at `pointer` is bound.
    pub(super) fn parameter(
        &self,
        source: CollectionId,
        reads_rows: bool,
        pointer: Pointer,
    ) -> Parameter {
        let definition = &self.collections[source].definition;
        let base64 = definition.read.shape.locate(&pointer).is_some_and(|(shape, _)| shape.base64);
        let coercion = match self.format_of(source, &pointer).flatten() {
            Some(Format::Integer) => Coercion::Integer,
            Some(Format::Number) => Coercion::Real,
            _ if base64 => Coercion::Base64,
            _ => Coercion::None,
        };
        match pointer {
            _ if pointer.is(OP) && reads_rows => Parameter::Constant("c".into()),
            _ if pointer.is(TRUNCATED) => Parameter::Constant(false.into()),
            _ if pointer.is(PUBLISHED_AT) => Parameter::PublishedAt,
            _ => Parameter::Field(definition.field(pointer), coercion),
        }
    }

    pub(super) fn resolve_statement(
        &self,
        source: CollectionId,
        reads_rows: bool,
        statement: &Statement,
        report: &mut Report,
    ) -> spec::Statement {
        let definition = &self.collections[source].definition;
        let (mut parameters, mut columns) = (Vec::new(), statement.columns.clone());
        for (spelling, span) in &statement.parameters {
            let Some((field, pointer)) = definition.resolve_parameter(spelling) else {
                report.add(definition.unknown_parameter(spelling, span));
                continue;
            };
            columns
                .iter_mut()
                .filter(|column| *column == spelling)
                .for_each(|column| column.clone_from(&field));
            let format = self.format_of(source, &pointer);
            let compared = statement.compared.iter().find(|(compared, _)| compared == spelling);
            if let (None, Some((_, span))) = (format, compared) {
                report.add(
                    Diagnostic::warning(format!(
                        "nothing declares the type of `{field}`, and a string is greater than \
                         every number"
                    ))
                    .at(span)
                    .help(format!(
                        "if it may be a decimal string, write `CAST({spelling} AS REAL)`"
                    )),
                );
            }
            let parameter = self.parameter(source, reads_rows, pointer);
            parameters.push(if statement.decimals.contains(spelling) {
                as_text(parameter)
            } else {
                parameter
            });
        }
        let shape = if is_document(&statement.columns) {
            RowShape::Document
        } else {
            RowShape::Properties(columns)
        };
        spec::Statement { sql: statement.sql.clone(), parameters, shape }
    }
}
