//! Chooses a table's columns from a collection's fields, by Estuary's rules, and gives each a kind.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::json::{Format, Pointer, Types};
use flowc_runtime::output::materialize::VERSION;
use flowc_runtime::schema::Shape;
use flowc_runtime::spec::task::{Column, ColumnKind, Connector, Content, DestinationTable};

use super::Definition;
use super::collection::{OP, PUBLISHED_AT, field_name};
use super::limits::name_form;
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span};

/// A binding's `fields`, and what its destination adds to them.
#[derive(Default)]
pub struct Choice {
    /// Fields down to this depth are selected without being named. `None` means any depth.
    pub depth: Option<usize>,
    /// The required fields, each with whether it is cast to a string.
    pub required: BTreeMap<String, bool>,
    pub excluded: Vec<String>,
    pub is_grouped: bool,
    pub is_delta: bool,
    pub leaves_out_document: bool,
}

/// Returns the location of `field`, and adds the field to the definition if its schema is open.
fn resolve(definition: &mut Definition, field: &str, span: &Span) -> Result<Pointer, Diagnostic> {
    let undeclared = Pointer::parse(&format!("/{field}")).filter(|_| definition.read.open);
    let pointer = definition.projections.get(field).cloned().or(undeclared).ok_or_else(|| {
        Diagnostic::error(format!("`{}` has no field `{field}`", definition.name))
            .at(span)
            .suggest(field, definition.projections.keys())
    })?;
    Ok(definition.projections.entry(field.into()).or_insert(pointer).clone())
}

impl Choice {
    /// Parses a binding's `fields`. If they have `groupBy`, that replaces the key of `definition`.
    pub fn parse(
        fields: Option<&Node>,
        definition: &mut Definition,
        report: &mut Report,
    ) -> Result<Choice, Diagnostic> {
        let Some(fields) = fields else { return Ok(Choice::default()) };
        fields.allow(&["exclude", "groupBy", "include", "recommended", "require"], report);
        let recommended = fields
            .require("recommended")
            .map_err(|missing| missing.help("add `recommended: true`, or a depth"))?;
        let depth = match recommended.value().as_bool() {
            Some(all) => (!all).then_some(0),
            None => Some(recommended.parse()?),
        };
        let mut choice = Choice {
            depth,
            excluded: fields.optional("exclude", report).unwrap_or_default(),
            ..Choice::default()
        };
        for (field, options) in ["require", "include"]
            .iter()
            .flat_map(|name| fields.entries_of(name, report))
            .collect::<Vec<_>>()
        {
            resolve(definition, &field, &options.key_span())?;
            if choice.excluded.contains(&field) {
                return Err(Diagnostic::error(format!("`{field}` is both required and excluded"))
                    .at(&options.key_span()));
            }
            choice.required.insert(field, options.value()["castToString"] == true);
        }
        for part in fields.items_of("groupBy", report) {
            let pointer = resolve(definition, &part.parse::<String>()?, &part.span())?;
            definition.scalar_type(&definition.read, "`groupBy` field", &pointer, &part.span())?;
            if !std::mem::replace(&mut choice.is_grouped, true) {
                definition.key.clear();
            }
            definition.add_key(pointer);
        }
        Ok(choice)
    }

    fn recommends(&self, definition: &Definition, name: &str, pointer: &Pointer) -> bool {
        let types =
            definition.read.shape.locate(pointer).map_or(Types::ANY, |(shape, _)| shape.types)
                - Types::NULL;
        match self.depth {
            _ if pointer.0.is_empty() => {
                !self.leaves_out_document && (!self.is_delta || self.depth != Some(0))
            }
            Some(0) => false,
            _ if name != field_name(pointer) || pointer.is(OP) => true,
            _ if pointer.0[0] == "_meta" || types == Types::NONE => false,
            Some(depth) if pointer.0.len() >= depth => pointer.0.len() == depth,
            _ => types != Types::OBJECT,
        }
    }
}

/// Gives `table` its columns.
pub fn add_columns(
    table: &mut DestinationTable,
    connector: Connector,
    definition: &Definition,
    choice: &Choice,
) {
    let mut fields: Vec<_> =
        definition.projections.iter().filter(|(name, _)| *name != Definition::WHOLE).collect();
    // Of a location's names, the one that the user gave is preferred. A parent comes before its children.
    fields.sort_by_key(|(name, pointer)| {
        (
            pointer.0.is_empty(),
            *pointer,
            !choice.required.contains_key(*name),
            choice.excluded.contains(name),
            **name == field_name(pointer),
        )
    });

    let mut chosen: Vec<(&String, &Pointer)> = Vec::new();
    for part in &definition.key {
        chosen.extend(
            fields
                .iter()
                .find(|field| *field.1 == part.field.pointer && !chosen.contains(field))
                .copied(),
        );
    }
    let keys = chosen.len();
    let mut forms: BTreeMap<_, _> =
        chosen.iter().map(|(name, _)| (name_form(connector, name), *name)).collect();
    let mut locations: BTreeSet<_> = chosen.iter().map(|(_, pointer)| &pointer.0[..]).collect();
    for (name, pointer) in fields {
        let is_covered = (0..=pointer.0.len()).any(|depth| locations.contains(&pointer.0[..depth]));
        let is_named = choice.required.contains_key(name) || definition.partitions.contains(name);
        let is_recommended = choice.recommends(definition, name, pointer)
            && !choice.excluded.contains(name)
            && !is_covered;
        if !is_named && !is_recommended || chosen[..keys].contains(&(name, pointer)) {
            continue;
        }
        match forms.get(&name_form(connector, name)) {
            Some(other) if !is_named && other.eq_ignore_ascii_case(name) => {
                table.warnings.push(format!(
                    "the table `{}` has no column for `{name}`, since its database takes that for \
                     `{other}`; give one of them another name under `projections`",
                    table.name
                ));
            }
            _ => {
                forms.insert(name_form(connector, name), name);
                locations.insert(&pointer.0);
                chosen.push((name, pointer));
            }
        }
    }

    let columns = chosen.iter().enumerate().map(|(index, (name, pointer))| {
        column(connector, definition, choice, (name, pointer), index < keys)
    });
    let mut columns: Vec<_> = columns.collect();
    if choice.is_delta {
        let own = |name: &str, content, kind| Column {
            name: name.into(),
            content,
            kind,
            is_key: false,
            is_nullable: false,
        };
        columns.retain(|column| column.name != "_meta/op");
        columns.extend([
            own("_meta/op", Content::Operation, ColumnKind::Text),
            own(VERSION, Content::Version, ColumnKind::Integer),
        ]);
    }
    table.columns = columns;
}

fn column(
    connector: Connector,
    definition: &Definition,
    choice: &Choice,
    (name, pointer): (&str, &Pointer),
    is_key: bool,
) -> Column {
    let located = definition.read.shape.locate(pointer).or(definition
        .written()
        .shape
        .locate(pointer)
        .filter(|_| is_key));
    let any = Shape::default();
    let (shape, must_exist) = located.unwrap_or((&any, false));
    let may_be_null = shape.types.overlaps(Types::NULL);
    let is_nullable = match is_key {
        true => may_be_null && connector == Connector::Sqlite,
        // A deletion has only its key.
        false => {
            choice.is_delta
                || !pointer.0.is_empty()
                    && !pointer.is(PUBLISHED_AT)
                    && (may_be_null || !must_exist && shape.default.is_none())
        }
    };
    let (content, kind) = match own_kind(connector, shape, is_key) {
        _ if pointer.is(PUBLISHED_AT) => (Content::PublishedAt, ColumnKind::DateTime),
        kind => (Content::Field(definition.field(pointer.clone())), kind),
    };
    // A view's computed text is JSON only where it happens to look like it.
    let is_text = definition.is_view
        && shape.types - Types::NULL == Types::STRING | Types::ARRAY | Types::OBJECT;
    let is_cast = is_text || choice.required.get(name) == Some(&true);
    Column {
        name: name.into(),
        content,
        kind: if is_cast { ColumnKind::Text } else { kind },
        is_key,
        is_nullable,
    }
}

/// Some destinations have a type of their own for what is otherwise text or JSON.
fn own_kind(connector: Connector, shape: &Shape, is_key: bool) -> ColumnKind {
    let is_string = shape.types - Types::NULL == Types::STRING;
    match (connector, kind_of(shape, is_key)) {
        (Connector::Postgres, ColumnKind::Text)
            if is_string && shape.format == Some(Format::Uuid) =>
        {
            ColumnKind::Uuid
        }
        (Connector::Postgres | Connector::Snowflake, ColumnKind::Text)
            if shape.base64 && !is_key =>
        {
            ColumnKind::Binary
        }
        (Connector::Postgres, ColumnKind::Json) if shape.is_jsonb => ColumnKind::Jsonb,
        (_, kind) => kind,
    }
}

fn kind_of(shape: &Shape, is_key: bool) -> ColumnKind {
    let types = shape.types - Types::NULL;
    let is_wide = [&shape.minimum, &shape.maximum].into_iter().flatten().any(|bound| {
        bound.as_i64().is_none()
            && bound.as_f64().is_some_and(|bound| bound.abs() >= i64::MAX as f64)
    });
    match (types, shape.format) {
        (Types::BOOLEAN, _) => ColumnKind::Boolean,
        (Types::INTEGER, _) if is_wide => ColumnKind::WideInteger,
        (Types::INTEGER, _) => ColumnKind::Integer,
        (Types::NUMBER | Types::FRACTION, _) => ColumnKind::Float,
        (_, Some(Format::Integer))
            if !is_key && (Types::STRING | Types::INTEGER).contains(types) =>
        {
            ColumnKind::WideInteger
        }
        (_, Some(Format::Number | Format::Integer))
            if !is_key && (Types::STRING | Types::NUMBER).contains(types) =>
        {
            ColumnKind::Decimal
        }
        (Types::STRING, Some(Format::Date)) => ColumnKind::Date,
        (Types::STRING, Some(Format::DateTime)) => ColumnKind::DateTime,
        // These types treat different strings as one value, which would put two keys in one row.
        _ if is_key => ColumnKind::Text,
        (Types::STRING, Some(Format::Time)) if shape.has_time_zone => ColumnKind::TimeWithZone,
        (Types::STRING, Some(Format::Time)) => ColumnKind::Time,
        (Types::STRING, Some(Format::Duration)) => ColumnKind::Duration,
        (Types::STRING, Some(Format::Ipv4 | Format::Ipv6)) => ColumnKind::IpAddress,
        (Types::STRING, Some(Format::Macaddr)) => ColumnKind::MacAddress,
        (Types::STRING, Some(Format::Macaddr8)) => ColumnKind::MacAddress8,
        (Types::STRING, _) => ColumnKind::Text,
        _ => ColumnKind::Json,
    }
}
