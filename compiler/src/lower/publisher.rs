//! A statement that publishes, and the code that checks what it publishes.

use std::collections::BTreeMap;

use flowc_runtime::schema::{Schema, Types};

use super::check::asserts;
use super::determine::{Dependency, Known};
use super::order;
use super::planner::Planner;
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
}

/// A publisher's steps, followed by those that name its fields.
pub struct Named {
    pub steps: Vec<Step>,
    pub template: Template,
}

impl Planner<'_> {
    pub fn publisher(
        &mut self,
        transform: usize,
        statement: usize,
        query: Query,
    ) -> Lowered<Publisher> {
        order::check(&query)?;
        let mut template =
            self.template(&self.transform(transform).statements[statement].shape, &query.outputs);
        if self.redacts() {
            template = Template::whole(template.document().apply(Function::Accept(self.id)));
        }
        Ok(Publisher {
            transform,
            statement,
            stream: Stream::Read(transform),
            steps: query.steps,
            template,
        })
    }

    fn redacts(&self) -> bool {
        self.collection()
            .derivation
            .as_ref()
            .is_some_and(|derivation| derivation.redact_salt.is_some())
    }

    /// What identifies each of the rows that a row of `stream` is made of.
    pub fn dependencies(
        &mut self,
        stream: &Stream,
    ) -> (Vec<Option<Dependency>>, Vec<(Scalar, Scalar)>) {
        match stream {
            Stream::Read(transform) => {
                let key = self.source_key(*transform);
                (
                    vec![key.map(|key| Dependency {
                        key,
                        columns: self.readings[*transform].columns(),
                    })],
                    Vec::new(),
                )
            }
        }
    }

    /// Whether no two rows of `stream` agree on `key`.
    pub fn identifies(&mut self, key: &[Scalar], stream: &Stream) -> bool {
        let (rows, equal) = self.dependencies(stream);
        let Some(rows) = rows.into_iter().collect::<Option<Vec<_>>>() else { return false };
        let known = Known::new(key, Default::default(), &rows, &equal);
        rows.iter().all(|row| known.has_columns(&row.columns))
    }

    /// What is the same in all the documents with one key that one read publishes.
    pub fn known_within_read(&mut self, publisher: &Publisher) -> Known {
        let key = self.key_parts(&publisher.template);
        let (rows, equal) = self.dependencies(&publisher.stream);
        let rows: Vec<_> = rows.into_iter().flatten().collect();
        Known::new(&key, self.readings[publisher.transform].columns(), &rows, &equal)
    }

    /// Whether the documents of one read come in an order that SQL fixes.
    pub fn is_ordered(&self, publisher: &Publisher) -> bool {
        order::is_ordered(&publisher.steps)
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

    fn facts_of(&self, field: &Scalar) -> Facts {
        match field {
            Scalar::Column(column) => self.plan.columns[*column].facts.unwrap_or(Facts::NONE),
            Scalar::Literal(literal) => {
                match literal.value().bytes().map(flowc_runtime::json::to_value) {
                    Some(value) => Facts { types: Types::of(&value), format: None, certain: true },
                    None => Facts { types: Types::NONE, format: None, certain: false },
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
                    format: None,
                    certain: true,
                }
            }
            Scalar::Call(Function::Coalesce, alternatives) => {
                alternatives.iter().map(|field| self.facts_of(field)).fold(
                    Facts { types: Types::NONE, format: None, certain: false },
                    |all, next| Facts {
                        types: all.types | next.types,
                        format: if all.types.overlaps(Types::STRING) {
                            all.format.filter(|_| !next.types.overlaps(Types::STRING))
                        } else {
                            next.format
                        },
                        certain: all.certain || next.certain,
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
        let is_new = |node: usize| {
            !write.spans.contains(&read.spans[node]) && read.schema.nodes[node].iter().any(asserts)
        };
        let is_read = self.demand.rows.is_some() || self.demand.documents.is_some();
        let differs = self.redacts() || (Schema::ROOT..read.spans.len()).any(is_new);
        (is_read && differs).then(|| {
            Step::Filter(template.document().apply(Function::CheckReadable(self.id)).not_null())
        })
    }

    /// Where a document comes among all that the derivation publishes. Numbers the rows of `steps`.
    pub fn publication_position(&mut self, publisher: &Publisher, steps: &mut Vec<Step>) -> Scalar {
        let mut row = Scalar::integer(0);
        if steps.iter().any(Step::multiplies) {
            let column = self.plan.columns.add("place");
            *steps = vec![Step::Number { input: std::mem::take(steps), column }];
            row = column.into();
        }
        self.position(publisher.transform)
            .number(publisher.statement)
            .then(Part::Number, row)
            .scalar()
    }

    /// The arrival and the time of the read that publishes.
    pub fn cause(&mut self, publisher: &Publisher) -> [Scalar; 2] {
        [self.need(publisher.transform, Need::Arrival).into(), self.read_time(publisher.transform)]
    }
}
