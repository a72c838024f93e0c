//! A statement that publishes, and the code that checks what it publishes.

use std::collections::BTreeMap;

use flowc_runtime::json::Types;
use flowc_runtime::schema::{Keyword, Schema};

use super::check::asserts;
use super::determine::Known;
use super::order;
use super::planner::Planner;
use super::reads::Position;
use super::state::Statement;
use super::stream::Stream;
use super::template::Template;
use crate::ir::{Classes, ColumnId, Facts, Function, Lowered, Need, Part, Query, Scalar, Step};
use crate::plan::Check;

pub struct Publisher {
    pub transform: usize,
    pub statement: usize,
    pub stream: Stream,
    /// What is done to each row of the stream. It touches no table.
    pub steps: Vec<Step>,
    pub template: Template,
    /// The arrival and the time of the read that first publishes, if it is not the transform's own.
    pub cause: Option<[Scalar; 2]>,
    /// Likewise the position of the read that publishes.
    pub read_at: Option<Scalar>,
    /// It stands for the statements of several transforms.
    pub is_merged: bool,
}

impl Publisher {
    /// Whether the documents of one read come in an order that SQL fixes.
    pub fn is_ordered(&self) -> bool {
        let multiplies = self.steps.iter().any(Step::multiplies);
        let loops_are_nested = !multiplies || self.stream.ordinals().is_empty();
        !self.is_merged
            && self.stream.is_ordered()
            && order::is_ordered(&self.steps)
            && loops_are_nested
    }
}

/// A publisher's steps, followed by those that name its fields.
pub struct Named {
    pub steps: Vec<Step>,
    pub template: Template,
}

impl Planner<'_> {
    pub fn publisher(
        &mut self,
        statement: &Statement,
        stream: Stream,
        query: Query,
    ) -> Lowered<Publisher> {
        let (transform, statement) = (statement.transform, statement.index);
        self.check_order(&query)?;
        let mut template =
            self.template(&self.transform(transform).statements[statement].shape, &query.outputs);
        if self.redacts() {
            template = Template::whole(template.document().apply(Function::Accept(self.id)));
        }
        Ok(Publisher {
            transform,
            statement,
            stream,
            steps: query.steps,
            template,
            cause: None,
            read_at: None,
            is_merged: false,
        })
    }

    fn redacts(&self) -> bool {
        self.collection()
            .derivation
            .as_ref()
            .is_some_and(|derivation| derivation.redact_salt.is_some())
    }

    /// Whether no two rows of `stream` agree on `key`.
    pub fn identifies(&mut self, key: &[Scalar], stream: &Stream) -> bool {
        let dependencies = self.dependencies(stream);
        let known = dependencies.given(key, Default::default());
        dependencies
            .rows
            .iter()
            .all(|row| row.as_ref().is_some_and(|row| known.has_columns(&row.columns)))
    }

    /// What is the same in all the documents with one key that one read publishes.
    pub fn known_within_read(&mut self, publisher: &Publisher) -> Known {
        let key = self.key_parts(&publisher.template);
        let dependencies = self.dependencies(&publisher.stream);
        dependencies.given(
            &key,
            if publisher.is_merged {
                Default::default()
            } else {
                self.readings[publisher.transform].columns()
            },
        )
    }

    /// Gives each field of the template a column, so that it is computed once however it is used.
    pub fn name_fields(&mut self, mut steps: Vec<Step>, template: &Template) -> Named {
        let mut template = template.clone();
        let mut columns: BTreeMap<Scalar, ColumnId> = BTreeMap::new();
        let names: Vec<String> = template
            .base
            .iter()
            .map(|_| "base".to_owned())
            .chain(template.members.keys().cloned())
            .collect();
        for (name, field) in names
            .iter()
            .zip(template.scalars_mut())
            .filter(|(_, field)| !matches!(field, Scalar::Column(_) | Scalar::Literal(_)))
        {
            let known = columns.get(field).copied().filter(|_| !field.is_volatile());
            let column = known.unwrap_or_else(|| {
                let facts = Some(self.facts_of(field));
                let column = self.plan.columns.add_column(crate::ir::Column {
                    name: name.clone(),
                    need: None,
                    facts,
                });
                steps.push(Step::Let { column, value: field.clone(), eager: true });
                column
            });
            columns.insert(std::mem::replace(field, column.into()), column);
        }
        Named { steps, template }
    }

    pub fn facts_of(&self, field: &Scalar) -> Facts {
        match field {
            Scalar::Column(column) => self.plan.columns[*column].facts.unwrap_or(Facts::NONE),
            Scalar::Literal(literal) => {
                match literal.value().bytes().map(flowc_runtime::json::to_value) {
                    Some(value) => Facts { types: Types::of(&value), certain: true, ..Facts::NONE },
                    None => Facts { types: Types::NONE, certain: false, ..Facts::NONE },
                }
            }
            Scalar::Call(Function::Publish | Function::Embed, arguments) => {
                let classes = arguments[0].classes();
                let null = if classes.overlaps(Classes::NULL) { Types::NULL } else { Types::NONE };
                Facts {
                    types: if classes.within(Classes::INTEGER) {
                        Types::INTEGER | null
                    } else {
                        Types::ANY
                    },
                    certain: true,
                    ..Facts::NONE
                }
            }
            Scalar::Call(Function::Rounded, field) => {
                let facts = self.facts_of(&field[0]);
                // A fraction may round to a whole number.
                Facts { types: facts.types | Types::INTEGER, ..facts }
            }
            Scalar::Call(Function::Coalesce, alternatives) => {
                alternatives.iter().map(|field| self.facts_of(field)).fold(
                    Facts { types: Types::NONE, certain: false, ..Facts::NONE },
                    |all, next| Facts {
                        types: all.types | next.types,
                        format: if all.types.overlaps(Types::STRING) {
                            all.format.filter(|_| !next.types.overlaps(Types::STRING))
                        } else {
                            next.format
                        },
                        certain: all.certain || next.certain,
                        ..Facts::NONE
                    },
                )
            }
            _ => Facts::NONE,
        }
    }

    fn passes(&mut self, name: &str, check: &Check, field: Scalar) -> Scalar {
        if check.is_implied_by(self.facts_of(&field)) {
            return Scalar::TRUE;
        }
        let entry = (name.to_owned(), check.clone());
        let index =
            self.plan.checks.iter().position(|known| *known == entry).unwrap_or_else(|| {
                self.plan.checks.push(entry);
                self.plan.checks.len() - 1
            });
        field.apply(Function::Passes(self.id, index))
    }

    /// A step that stops the run unless the document is valid. The general validator, which `full`
    /// calls, is asked only if a quick check of the fields fails.
    pub fn validation(&mut self, template: &Template, full: Function) -> Option<Step> {
        let root = Check::of(self.collection().write_schema());
        let opaque = template.base.as_ref().filter(|_| self.passed_through(template).is_none());
        let has_stranger = || {
            template.base.is_some()
                || template.members.keys().any(|name| !root.properties.contains_key(name))
        };
        let quick = if let Some(base) = opaque {
            self.passes("document", &root, base.clone())
        } else if !root.general.is_empty() || root.values.is_some() || !root.open && has_stranger()
        {
            Scalar::FALSE
        } else {
            let mut conditions = Vec::new();
            for (name, (check, required)) in &root.properties {
                let field = self.member(template, name);
                conditions.extend(
                    (*required && !self.facts_of(&field).certain).then(|| field.clone().not_null()),
                );
                conditions.push(self.passes(name, check, field));
            }
            Scalar::all(conditions)
        };
        let valid =
            self.folded(quick.with(Function::Or, template.document().apply(full).not_null()));
        (valid != Scalar::TRUE).then_some(Step::Filter(valid))
    }

    /// A publisher's steps, up to a document that is known to be valid.
    pub fn checked(&mut self, steps: Vec<Step>, template: &Template) -> Named {
        let mut named = self.name_fields(steps, template);
        if !self.redacts() {
            named.steps.extend(self.validation(&named.template, Function::Accept(self.id)));
        }
        named
    }

    /// A step that checks a document against the read schema, if that asks for more and is ever used.
    pub fn readability(&self, template: &Template) -> Option<Step> {
        let definition = &self.catalog.collections[self.id].definition;
        let (read, write) = (&definition.read, definition.write.as_ref()?);
        let written: Vec<_> = write
            .schema
            .unconditional(&[Schema::ROOT])
            .into_iter()
            .map(|node| &write.locations[node])
            .collect();
        let constrains = |keyword: &Keyword| {
            let mut within = keyword.in_place().into_iter().chain(keyword.children());
            !matches!(keyword, Keyword::Ref(_) | Keyword::AllOf(_))
                && (asserts(keyword) || within.any(|node| read.schema.any_keyword(node, asserts)))
        };
        let is_new = |node: usize| {
            !written.contains(&&read.locations[node])
                && read.schema.nodes[node].iter().any(constrains)
        };
        let is_read = self.demand.rows.is_some() || self.demand.documents.is_some();
        let differs =
            self.redacts() || read.schema.unconditional(&[Schema::ROOT]).into_iter().any(is_new);
        (is_read && differs).then(|| {
            Step::Filter(template.document().apply(Function::CheckReadable(self.id)).not_null())
        })
    }

    /// Where a document comes among all that the derivation publishes. Numbers the rows of `steps`.
    pub fn publication_position(&mut self, publisher: &Publisher, steps: &mut Vec<Step>) -> Scalar {
        let read = match &publisher.read_at {
            Some(position) => Position::default().then(Part::Bytes, position.clone()),
            None => self.position(publisher.transform).number(publisher.statement),
        };
        let mut ordinals: Vec<_> = publisher
            .stream
            .ordinals()
            .into_iter()
            .chain(self.number_rows(steps))
            .map(Scalar::Column)
            .collect();
        ordinals.resize(ordinals.len().max(1), Scalar::integer(0));
        ordinals
            .into_iter()
            .fold(read, |position, ordinal| position.then(Part::Number, ordinal))
            .scalar()
    }

    /// The arrival and the time of the read that publishes.
    pub fn cause(&mut self, publisher: &Publisher) -> [Scalar; 2] {
        publisher.cause.clone().unwrap_or_else(|| self.arrival_and_time(publisher.transform))
    }

    /// The arrival and the time of a transform's own read.
    pub fn arrival_and_time(&mut self, transform: usize) -> [Scalar; 2] {
        [self.need(transform, Need::Arrival).into(), self.read_time(transform)]
    }
}
