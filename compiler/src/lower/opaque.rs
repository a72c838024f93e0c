//! Derivations that run their own code: on the SQLite operator, or as a module.

use flowc_runtime::spec::Parameter;
use flowc_runtime::spec::dataflow::{Header, OpaqueRead, Publication, Reduce, View};
use flowc_runtime::spec::module::Module;

use super::export::{self, Exposed};
use super::publisher::readability;
use super::reduction::whole_document_reducer;
use super::result::{self, Published};
use super::scope::Scope;
use super::statement::{self, Statement};
use super::template::Template;
use super::{reads, state};
use crate::ir::{Attribute, ColumnId, Scalar, Unsupported};
use crate::rel::{Engine, Grouping, Members, OnFailure, OpaqueInput, Rel, RelId};

/// An opaque relation, and its columns.
pub struct Opaque {
    pub rows: RelId,
    pub publication: Publication<ColumnId>,
    pub document: ColumnId,
}

pub fn add(scope: &mut Scope, engine: Engine) -> Opaque {
    let (publication, document) =
        (Publication::from_fn(|name| scope.new_column(name)), scope.new_document());
    let rows = scope.graph.add("published", None, Rel::Opaque { engine, publication, document });
    Opaque { rows, publication, document }
}

/// Gives the roots of a module.
pub fn module(scope: &mut Scope, module: &Module) -> Vec<RelId> {
    scope.note(match (scope.is_table(), module.keeps_state) {
        (false, true) => "the module keeps state, and reads only history, so it is never replayed",
        (false, false) => "the module is called once for each document, and nothing is taken back",
        (true, true) => {
            "the module keeps state, so an update or a delete replays every row through it; \
             `history` in flowc.toml avoids that"
        }
        (true, false) => {
            "the module keeps no state, so it is called once for each row, and what that \
             published is taken back when the row changes"
        }
    });
    if !scope.is_table() {
        return log(scope);
    }
    reads::open_all(scope);
    let inputs = inputs(scope, |_, _| (Scalar::NULL, Scalar::NULL));
    let published = add(scope, Engine::ModuleTable(inputs, module.language));
    reduced(scope, &published)
}

/// Gives the roots of a derivation that could not be lowered.
pub fn sqlite(scope: &mut Scope, why: Unsupported) -> Vec<RelId> {
    if scope.checked_statements().any(|statement| statement.volatile) {
        scope.findings.unstable = Members::All;
    }
    scope.findings.fallback = Some(why);
    if !scope.is_table() {
        return log(scope);
    }
    let statements = statement::bind_all(scope).ok();
    reads::open_all(scope);
    let published = sqlite_table(scope, statements.as_deref());
    reduced(scope, &published)
}

/// Adds the SQLite operator of a table derivation. `statements` is `None` if some could not be
/// bound.
pub fn sqlite_table(scope: &mut Scope, statements: Option<&[Statement]>) -> Opaque {
    let partitions = state::partitions(scope, statements);
    scope.note(format!("a change replays {}", partitions.replayed));
    let inputs = inputs(scope, |transform, position| partitions.of_read(transform, position));
    add(scope, Engine::SqliteTable(inputs, partitions.partitioning))
}

/// Each transform's reads. Given one's position, `partition` gives its partition's key and value.
fn inputs(
    scope: &mut Scope,
    partition: impl Fn(usize, &Scalar) -> (Scalar, Scalar),
) -> Vec<OpaqueInput> {
    let transforms = 0..scope.transforms().len();
    let input = |transform: usize| {
        let position = reads::position(scope, transform).scalar();
        let (key, partition) = partition(transform, &position);
        let [arrival, time] = reads::arrival_and_time(scope, transform);
        let read = OpaqueRead {
            transform: Scalar::integer(transform as i64),
            identity: scope.column(transform, Attribute::Identity).into(),
            arrival,
            time: if scope.source(transform).needs_clock { time } else { Scalar::NULL },
            partition,
        };
        OpaqueInput {
            input: scope.rows(transform),
            key,
            position,
            read,
            document: document_as_read(scope, transform),
        }
    };
    transforms.map(input).collect()
}

/// A document with only the members that a transform's lambda binds, so that an update to any other
/// changes nothing. A module, and the report of a rejected read, need all of it.
pub fn document_as_read(scope: &mut Scope, transform: usize) -> Scalar {
    let statements = &scope.transform(transform).statements;
    let parameters = statements.iter().flat_map(|statement| &statement.parameters);
    let names = parameters.filter_map(|parameter| match parameter {
        Parameter::Field(field, _) => Some(field.pointer.0.first().map(String::as_str)),
        Parameter::PublishedAt => Some(Some("_meta")),
        Parameter::Constant(_) => None,
    });
    let may_prune = scope.collection().module().is_none() && scope.on_failure == OnFailure::Stop;
    let Some(names) = names.collect::<Option<Vec<_>>>().filter(|_| may_prune) else {
        return scope.column(transform, Attribute::Document).into();
    };
    let member = |name: &str| {
        (name.to_owned(), scope.column(transform, Attribute::Member(name.to_owned())).into())
    };
    Template { base: None, members: names.into_iter().map(member).collect() }.document()
}

/// Gives the roots of a log derivation, whose operator selects and orders its reads itself.
fn log(scope: &mut Scope) -> Vec<RelId> {
    let transforms =
        (0..scope.transforms().len()).filter(|each| scope.transform(*each).source != scope.id);
    let transforms: Vec<_> = transforms.collect();
    let attributes = [&Attribute::HEADER.slots()[..], &[Attribute::Document]].concat();
    let uses = reads::columns(scope, &transforms, &attributes);
    let published =
        add(scope, Engine::Log(transforms.iter().map(|each| scope.rows(*each)).collect(), uses));

    let (Publication { key, arrival, clock, .. }, document) =
        (published.publication, published.document.into());
    let (header, template) =
        (Header { identity: key, arrival, clock }.map(Scalar::Column), Template::whole(document));
    let steps = Vec::from_iter(readability(scope, &template));
    let documents = Exposed { steps, header, document: template.document(), template };
    let export = export::export(scope, View::Documents, published.rows, documents);
    export.into_iter().chain(reduced(scope, &published)).collect()
}

/// Gives the roots that reduce whole documents, which have been validated.
fn reduced(scope: &mut Scope, Opaque { rows, publication, document }: &Opaque) -> Vec<RelId> {
    let Publication { key, position, arrival, clock } = *publication;
    let published = Published {
        key,
        position,
        cause: [arrival, clock],
        document: *document,
        members: Default::default(),
    };
    let reduce = Reduce { slots: Vec::new(), document: whole_document_reducer(scope) };
    result::reduced(scope, *rows, &published, &reduce, Grouping::Publications)
}
