//! Makes a collection of a view's result: its schema, its key, and what it reads.

use std::collections::BTreeMap;

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::spec::{FieldForm, RowShape, ViewQuery};
use serde_json::{Map, Value, json};
use toml::Spanned;

use super::query::Prepared;
use super::{Defined, Definer, ONLY_KEY, View};
use crate::bind::Binder;
use crate::catalog::collection::parse_pointer;
use crate::catalog::parameters::is_document;
use crate::catalog::settings::ViewSettings;
use crate::catalog::{Collection, Definition, Derive, Table, TransformDefinition, schemas};
use crate::diagnostic::{Diagnostic, Span, Text};
use crate::infer::{self, FieldType, Inference};
use crate::ir::{Columns, Lowered, Query, Unsupported, unsupported};
use crate::rel::Members;

fn bind(prepared: &Prepared, tables: &[Table]) -> Lowered<Query> {
    let (mut columns, constants) = (Columns::default(), crate::simplify::constants());
    let binder =
        Binder::new(&mut columns, &constants, tables, BTreeMap::new(), prepared.is_volatile);
    let query = binder.bind_view(&prepared.words.text.content)?;
    if query.outputs.len() == prepared.columns.len() {
        Ok(query)
    } else {
        unsupported("SQLite reads its columns differently")
    }
}

/// For a query that only SQLite understands, the types of the columns that it says are passed through.
fn types_by_origin(prepared: &Prepared, facts: &[infer::Input]) -> Vec<FieldType> {
    // For a compound query, SQLite reports the origin in only one branch.
    let is_compound =
        ["UNION", "INTERSECT", "EXCEPT"].iter().any(|word| prepared.words.mention(word).is_some());
    let declared = |(table, column): &(String, String)| {
        let (input, facts) = prepared
            .inputs
            .iter()
            .zip(facts)
            .find(|(input, _)| input.name == *table && !is_compound)?;
        Some(
            facts.columns[input.columns.iter().position(|own| own.name == *column)?].0
                | Types::NULL.into(),
        )
    };
    prepared
        .columns
        .iter()
        .map(|(_, origin)| origin.as_ref().and_then(declared).unwrap_or(Types::ANY.into()))
        .collect()
}

fn schema_of(field: FieldType) -> Value {
    let names =
        |types: Types| json!((if types == Types::NONE { Types::NULL } else { types }).names());
    let mut schema = Map::from_iter([("type".to_owned(), names(field.types))]);
    schema.extend(field.format.map(|format| ("format".to_owned(), json!(format))));
    if field.is(Types::ARRAY) && ![Types::NONE, Types::ANY].contains(&field.items) {
        schema.insert("items".into(), json!({"type": names(field.items)}));
    }
    schema.into()
}

impl Definer<'_> {
    pub(super) fn define(
        &mut self,
        name: &Spanned<String>,
        settings: &ViewSettings,
        prepared: Prepared,
    ) -> Defined<Collection> {
        let (span, words) = (self.settings.span(name), &prepared.words);
        let tables: Vec<_> = prepared.inputs.iter().map(|input| input.table()).collect();
        let facts: Vec<_> = prepared.inputs.iter().map(|input| input.facts(self.catalog)).collect();
        let inference = bind(&prepared, &tables).map(|query| Inference::new(query, &facts));
        let types = inference
            .as_ref()
            .map_or_else(|_| types_by_origin(&prepared, &facts), Inference::output_types);

        let names: Vec<_> = prepared.columns.iter().map(|(name, _)| name.clone()).collect();
        let places =
            if is_document(&names) { BTreeMap::new() } else { self.places(&prepared, &names) };
        let key = match &settings.key {
            Some(key) => self.given_key(key, &places)?,
            None => inferred_key(inference.as_ref().ok(), &places).ok_or_else(|| {
                let help = format!("add the columns that tell its rows apart, as in `key = [\"/{}\"]`, or group its rows", names[0]);
                let notes = Vec::from_iter(inference.as_ref().err().map(|why| format!("only SQLite can run its query, because {}", why.reason)));
                Diagnostic { notes, ..Diagnostic::error(format!("cannot work out a key for the view `{name}`")) }.at(&span).help(help)
            })?,
        };
        let key_places = key.iter().filter_map(|pointer| {
            places.get(pointer.0[0].as_str()).filter(|_| pointer.0.len() == 1)
        });
        let key_places: Vec<_> = key_places.copied().collect();

        let open_order = inference.as_ref().ok().and_then(Inference::open_order);
        if let Some(open) = &open_order {
            let warning = Diagnostic::warning(format!(
                "SQL leaves open {}, and the result of `{name}` shows it",
                open.what
            ));
            self.report.add(warning.at(&self.place_of(words, open.words)).help(open.help));
        }
        let may_be_float = |(_, place): &(&&str, &usize)| {
            types[**place].types.overlaps(Types::FRACTION | Types::ARRAY | Types::OBJECT)
        };
        let view = View {
            query: ViewQuery {
                sql: words.text.content.clone(),
                shape: if places.is_empty() {
                    RowShape::Document
                } else {
                    RowShape::Properties(names.clone())
                },
                forms: types
                    .iter()
                    .map(|field| if places.is_empty() { FieldForm::Computed } else { field.form() })
                    .collect(),
                may_not_end: words.mention("WITH").is_some(),
            },
            span: self.place_of(words, &[]),
            parameters: prepared.parameters.clone(),
            obstacle: obstacle(&prepared, &inference),
            has_unique_key: inference.as_ref().is_ok_and(|own| own.is_key(&key_places, true)),
            has_open_order: open_order.is_some(),
            is_volatile: prepared.is_volatile,
            rounded: match inference.as_ref().is_ok_and(Inference::may_round) {
                true if places.is_empty() => Members::All,
                true => Members::Named(
                    places
                        .iter()
                        .filter(may_be_float)
                        .map(|(name, _)| (*name).to_owned())
                        .collect(),
                ),
                false => Members::NONE,
            },
        };
        let fields = places
            .iter()
            .map(|(name, place)| ((*name).to_owned(), schema_of(types[*place].published())));
        let definition = self.definition(name.get_ref(), &span, fields.collect(), key)?;
        let derive = Derive {
            view: Some(view),
            migrations: prepared
                .inputs
                .iter()
                .map(|input| Text::new(input.create(), input.span.clone()))
                .collect(),
            transforms: prepared
                .inputs
                .iter()
                .map(|input| TransformDefinition::of_view(&input.name, &input.span))
                .collect(),
            tables,
            ..Derive::default()
        };
        Ok(Collection::new(definition, Some(derive)))
    }

    /// The place of the result column that gives each field.
    fn places<'n>(&mut self, prepared: &Prepared, names: &'n [String]) -> BTreeMap<&'n str, usize> {
        let mut places = BTreeMap::new();
        for (place, name) in names.iter().enumerate() {
            if places.insert(name.as_str(), place).is_some() && name != "_meta" {
                let warning = Diagnostic::warning(format!(
                    "two result columns are named `{name}`, and only the last is kept"
                ));
                self.report.add(
                    warning.at(&self.place_of(&prepared.words, &[name])).help("name each with AS"),
                );
            }
        }
        places
    }

    fn given_key(
        &self,
        key: &[Spanned<String>],
        places: &BTreeMap<&str, usize>,
    ) -> Result<Vec<Pointer>, Diagnostic> {
        let part = |part: &Spanned<String>| {
            let span = self.settings.span(part);
            let pointer = parse_pointer(part.get_ref(), &span)?;
            if places.is_empty() || places.contains_key(pointer.0[0].as_str()) {
                return Ok(pointer);
            }
            let unknown = Diagnostic::error(format!(
                "the view's query has no result column `{}`",
                pointer.0[0]
            ))
            .at(&span);
            Err(unknown
                .help("select it, or give it that name with AS")
                .suggest(&pointer.0[0], places.keys()))
        };
        key.iter().map(part).collect()
    }

    /// A view without `fields` gives whole documents, of which nothing is known.
    fn definition(
        &mut self,
        name: &str,
        span: &Span,
        mut fields: Map<String, Value>,
        mut key: Vec<Pointer>,
    ) -> Defined<Definition> {
        let required = Vec::from_iter(fields.keys().cloned());
        if key.is_empty() {
            fields.insert(ONLY_KEY.into(), json!({"type": "integer", "default": 1}));
            key.push(Pointer::of(&[ONLY_KEY]));
        }
        let schema = json!({"type": "object", "required": required, "properties": fields});
        let node = self.files.invent(self.url, &schema, self.report)?;
        let mut read = schemas::build(self.files, &node, None, self.report).ok_or(None)?;
        read.open = required.is_empty();
        let mut definition =
            Definition { is_view: true, ..Definition::new(name, span.clone(), read, None) };
        key.into_iter().for_each(|pointer| definition.add_key(pointer));
        Ok(definition)
    }
}

fn inferred_key(
    inference: Option<&Inference>,
    places: &BTreeMap<&str, usize>,
) -> Option<Vec<Pointer>> {
    let names: BTreeMap<_, _> = places.iter().map(|(name, place)| (*place, *name)).collect();
    let key = inference?.find_key(&Vec::from_iter(names.keys().copied()))?;
    Some(key.iter().map(|place| Pointer::of(&[names[place]])).collect())
}

fn obstacle(prepared: &Prepared, inference: &Lowered<Inference>) -> Option<Unsupported> {
    match inference {
        _ if prepared.is_volatile => Some(Unsupported::new("it uses random() or the current time")),
        Err(why) => Some(why.clone()),
        Ok(inference) => inference.shows_mixed_affinity().then(Unsupported::mixed_affinity),
    }
}
