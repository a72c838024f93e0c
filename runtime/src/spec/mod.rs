//! A checked catalog, reduced to what running it needs.
//!
//! The interpreter runs this directly. A compiled pipeline carries it for names, schemas and the
//! text of the lambdas.

pub mod dataflow;
pub mod module;
pub mod task;

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::json::{Pointer, order};
use crate::schema::{Schema, Shape};
use crate::semantics::clock::Clock;
use module::Module;
use task::Tasks;

pub type CollectionId = usize;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pipeline {
    /// The collections, each after those that it reads.
    pub collections: Vec<Collection>,
    /// Whether any result of the whole catalog depends on where the commits fall.
    pub counts_commits: bool,
    pub tasks: Tasks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A document changes the row with its key.
    Table,
    /// A document is a fact.
    Log,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    pub name: String,
    pub kind: Kind,
    pub key: Vec<KeyField>,
    pub read_schema: Schema,
    /// The shape of the read schema, once something has needed it.
    #[serde(skip)]
    pub read_shape: OnceLock<Shape>,
    /// The field that holds a source document's time.
    pub clock: Option<Pointer>,
    /// Whether anything downstream depends on this collection's clocks.
    pub needs_clock: bool,
    /// A source that is a log only because nothing said otherwise, so an update is a surprise.
    pub log_by_default: bool,
    /// True if some result of the catalog depends on this collection's history, and not only on its
    /// live rows.
    pub keeps_history: bool,
    /// True for a derivation that flowc has added to feed a destination.
    pub is_internal: bool,
    pub derivation: Option<Derivation>,
}

/// A location, and what stands in for it in a document that lacks it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub pointer: Pointer,
    pub default: Option<Value>,
}

impl Field {
    pub fn get<'v>(&'v self, document: &'v Value) -> &'v Value {
        self.pointer.get(document).or(self.default.as_ref()).unwrap_or(&Value::Null)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyField {
    pub field: Field,
    pub required: bool,
    pub nullable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Derivation {
    /// The write schema, if it differs from the read schema.
    pub write_schema: Option<Schema>,
    /// Only the read schema has `reduce` annotations.
    pub reduces_on_read: bool,
    /// The salt for `redact`, if the schema redacts anything.
    pub redact_salt: Option<Vec<u8>>,
    pub migrations: Vec<String>,
    pub transforms: Vec<Transform>,
    /// Present if a module takes the place of the transforms' statements.
    #[serde(alias = "python")]
    pub module: Option<Module>,
    /// Present in a view. Its migrations make a table for each transform, whose statement fills it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub view: Option<ViewQuery>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ViewQuery {
    pub sql: String,
    pub shape: RowShape,
    /// One for each result column.
    pub forms: Vec<FieldForm>,
    /// True if the query has a WITH, which may recurse without end.
    pub may_not_end: bool,
}

/// How a view's result column becomes a field.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FieldForm {
    /// Converted as a lambda's column is, so text that is a JSON array or object is embedded.
    Computed,
    /// It is a string, even if it looks like JSON.
    Text,
    Boolean,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transform {
    pub name: String,
    pub source: CollectionId,
    /// True if the transform sees each live row of a table once, rather than every document.
    pub reads_rows: bool,
    pub priority: u32,
    pub loader: bool,
    /// The `readDelay`, in clock ticks.
    pub delay: Clock,
    pub selector: Selector,
    pub statements: Vec<Statement>,
}

/// Which of its source's documents a transform reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selector {
    pub include: Vec<(Field, Vec<Value>)>,
    pub exclude: Vec<(Field, Vec<Value>)>,
    pub not_before: Option<Clock>,
    pub not_after: Option<Clock>,
}

impl Selector {
    pub fn selects(&self, document: &Value, clock: Option<Clock>) -> bool {
        let matches = |(field, values): &(Field, Vec<Value>)| {
            values.iter().any(|value| order::compare(value, field.get(document)).is_eq())
        };
        let times = self.not_before.unwrap_or(Clock::MIN)..self.not_after.unwrap_or(Clock::MAX);
        self.include.iter().all(matches)
            && !self.exclude.iter().any(matches)
            && clock.is_none_or(|clock| times.contains(&clock))
    }

    pub fn is_empty(&self) -> bool {
        *self == Selector::default()
    }

    pub fn uses_clock(&self) -> bool {
        self.not_before.is_some() || self.not_after.is_some()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    pub sql: String,
    /// The parameters, in the order in which SQLite numbers them.
    pub parameters: Vec<Parameter>,
    pub shape: RowShape,
}

/// How a result row becomes a document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RowShape {
    /// The only column is the document.
    Document,
    /// Each column is the property with this name.
    Properties(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Parameter {
    Field(Field, Coercion),
    /// The time in `_meta.uuid`, as text.
    PublishedAt,
    /// A field that is the same in every document, such as `_meta.op` in a live row.
    Constant(Value),
}

/// What a string is bound as, if it can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Coercion {
    None,
    Integer,
    Real,
    Base64,
}

impl Collection {
    /// The shape of the read schema.
    pub fn shape(&self) -> &Shape {
        self.read_shape.get_or_init(|| Shape::infer(&self.read_schema))
    }

    pub fn write_schema(&self) -> &Schema {
        self.derivation.as_ref().and_then(|d| d.write_schema.as_ref()).unwrap_or(&self.read_schema)
    }

    /// The schema whose annotations reduce this collection.
    pub fn reduce_schema(&self) -> &Schema {
        match &self.derivation {
            Some(derivation) if !derivation.reduces_on_read => self.write_schema(),
            _ => &self.read_schema,
        }
    }

    pub fn transforms(&self) -> &[Transform] {
        self.derivation.as_ref().map_or(&[], |derivation| &derivation.transforms)
    }

    pub fn module(&self) -> Option<&Module> {
        self.derivation.as_ref()?.module.as_ref()
    }

    pub fn view(&self) -> Option<&ViewQuery> {
        self.derivation.as_ref()?.view.as_ref()
    }

    /// Whether its SQL may show state that a connection has, and an image of its database lacks.
    pub fn uses_connection(&self) -> bool {
        fn words(sql: &str) -> impl Iterator<Item = String> {
            let words = sql.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.filter(|word| !word.is_empty()).map(str::to_ascii_lowercase)
        }
        let has_sign = |sql: &str, follows_write: bool| {
            words(sql).any(|word| match &*word {
                "last_insert_rowid" | "total_changes" | "virtual" => true,
                // After a write in the same read, `changes()` reports only that write.
                "changes" => !follows_write,
                _ => false,
            })
        };
        let is_write = |statement: &Statement| {
            let sql = statement.sql.trim_start();
            sql.starts_with(char::is_alphabetic)
                && words(sql).next().is_some_and(|first| {
                    ["insert", "update", "delete", "replace"].contains(&&*first)
                })
        };
        let in_lambda = |Transform { statements, .. }: &Transform| {
            (0..statements.len())
                .any(|at| has_sign(&statements[at].sql, statements[..at].iter().any(is_write)))
        };
        self.derivation.iter().flat_map(|own| &own.migrations).any(|sql| has_sign(sql, false))
            || self.transforms().iter().any(in_lambda)
    }

    pub fn has_delay(&self) -> bool {
        self.transforms().iter().any(|transform| transform.delay > 0)
    }

    pub fn has_priorities(&self) -> bool {
        self.transforms().windows(2).any(|pair| pair[0].priority != pair[1].priority)
    }
}

/// The collections that one run writes, and those that it has to compute.
#[derive(Clone, Debug)]
pub struct Selection {
    pub written: Vec<bool>,
    pub needed: Vec<bool>,
}

impl Pipeline {
    pub fn find(&self, name: &str) -> Option<CollectionId> {
        self.collections.iter().position(|collection| collection.name == name)
    }

    /// Selects the derivations in `names`, or all of them if there are none.
    pub fn select(&self, names: &[String]) -> Result<Selection> {
        let derived = || {
            self.collections
                .iter()
                .filter(|c| c.derivation.is_some() && !c.is_internal)
                .map(|c| c.name.as_str())
        };
        if let Some(unknown) = names.iter().find(|name| !derived().any(|known| known == *name)) {
            return Err(Error::new(format!("`{unknown}` is not a derived collection")).hint(
                format!("--name takes one of: {}", derived().collect::<Vec<_>>().join(", ")),
            ));
        }
        let wanted = |c: &Collection| {
            c.derivation.is_some()
                && !c.is_internal
                && (names.is_empty() || names.contains(&c.name))
        };
        Ok(self.writing(self.collections.iter().map(wanted).collect()))
    }

    pub fn writing(&self, written: Vec<bool>) -> Selection {
        let mut needed = written.clone();
        for (id, collection) in self.collections.iter().enumerate().rev() {
            for transform in collection.transforms() {
                needed[transform.source] |= needed[id];
            }
        }
        Selection { written, needed }
    }

    /// The needed transforms that read `source`, each with its derivation.
    pub fn readers<'a>(
        &'a self,
        source: CollectionId,
        selection: &'a Selection,
    ) -> impl Iterator<Item = (&'a Collection, &'a Transform)> {
        let needed = self.collections.iter().zip(&selection.needed).filter(|(_, needed)| **needed);
        needed.flat_map(move |(reader, _)| {
            reader.transforms().iter().filter(move |t| t.source == source).map(move |t| (reader, t))
        })
    }

    /// Whether the final state depends on where the commits fall.
    pub fn depends_on_commits(&self, selection: &Selection) -> bool {
        self.collections.iter().enumerate().filter(|(id, _)| selection.needed[*id]).any(
            |(id, collection)| {
                let derived_table =
                    collection.derivation.is_some() && collection.kind == Kind::Table;
                derived_table
                    && self.readers(id, selection).any(|(_, transform)| !transform.reads_rows)
                    || collection.kind == Kind::Log
                        && (collection.has_priorities()
                            || collection.module().is_some_and(|module| module.keeps_state))
                    || collection.transforms().iter().any(|transform| transform.source == id)
            },
        )
    }
}
