//! Chooses how the documents of one key are reduced.
//!
//! Where every member is known and its strategy can be taken back, each is reduced by itself, and a
//! sum needs one total per key. Otherwise whole documents are kept.

use std::collections::BTreeSet;

use flowc_runtime::json::Types;
use flowc_runtime::schema::{Keyword, Schema, Strategy};
use flowc_runtime::spec::dataflow::{DocumentReducer, Reduce, Reducer};
use flowc_runtime::sql::Collation;

use super::order::{column_classes, open_order};
use super::publisher::{Publisher, facts_of, known_within_read};
use super::scope::Scope;
use super::strategy::Location;
use super::template::{Template, is_deletion};
use crate::ir::ColumnClasses;
use crate::ir::{Classes, Function, Lowered, Query, Scalar};

pub fn choose_reduction(scope: &mut Scope, publishers: &[Publisher]) -> Reduce {
    let whole = |document| Reduce { slots: Vec::new(), document };
    let has_meta = publishers.iter().any(|publisher| {
        publisher.template.base.is_some() || publisher.template.members.contains_key("_meta")
    });
    let schema = scope.collection().reduce_schema();
    let may_delete =
        publishers.iter().any(|publisher| is_deletion(scope, &publisher.template) != Scalar::FALSE);
    let is_conditional =
        || schema.nodes.iter().flatten().any(|keyword| matches!(keyword, Keyword::If { .. }));
    // Only the write schema is known to hold, and annotations come only from a schema that does.
    let trusted = scope
        .collection()
        .derivation
        .as_ref()
        .is_some_and(|d| !d.reduces_on_read && d.redact_salt.is_none());
    let root =
        Location::root(schema, has_meta).filter(|_| trusted && !(may_delete && is_conditional()));
    match root.as_ref().map(|root| (root, &root.strategy)) {
        Some((_, Strategy::LastWriteWins { delete: false, .. })) => whole(DocumentReducer::Last),
        Some((root, Strategy::Merge { delete: false, .. }))
            if publishers.iter().all(|publisher| publisher.template.base.is_none()) =>
        {
            let names: BTreeSet<_> =
                publishers.iter().flat_map(|publisher| publisher.template.members.keys()).collect();
            let slots = names
                .into_iter()
                .map(|name| Some((name.clone(), reducer(scope, name, &root.member(name)?)?)));
            slots.collect::<Option<_>>().map_or(whole(DocumentReducer::Fold), |slots| Reduce {
                slots,
                document: DocumentReducer::None,
            })
        }
        _ => whole(DocumentReducer::Fold),
    }
}

/// For documents of which nothing is known.
pub fn whole_document_reducer(scope: &Scope) -> DocumentReducer {
    let schema = scope.collection().reduce_schema();
    let reduces = schema.any_keyword(Schema::ROOT, |keyword| matches!(keyword, Keyword::Reduce(_)));
    if reduces { DocumentReducer::Fold } else { DocumentReducer::Last }
}

fn reducer(scope: &Scope, name: &str, location: &Location) -> Option<Reducer> {
    let shape = &scope.catalog.collections[scope.id].definition.written().shape;
    let key = scope.collection().key.iter().find(|part| part.field.pointer.is(&[name]));
    // A number can be spelled `1` in one document and `1.0` in another.
    let one_spelling = key
        .and_then(|part| shape.locate(&part.field.pointer))
        .is_some_and(|(shape, required)| required && !shape.types.overlaps(Types::NUMBER));
    match location.reducer(0)? {
        Reducer::Last if one_spelling => Some(Reducer::Same),
        other => Some(other),
    }
}

/// Whether the member `name` can have two values that are equal, but written differently.
fn has_ties(scope: &Scope, name: &str, field: &Scalar, columns: &ColumnClasses) -> bool {
    let declared =
        scope.catalog.collections[scope.id].definition.written().shape.properties.get(name);
    let may_be = |types| declared.is_none_or(|declared| declared.shape.types.overlaps(types));
    let classes = published_classes(scope, field, columns);
    may_be(Types::NUMBER) && classes.has_ties(Collation::Binary)
        || may_be(Types::ARRAY | Types::OBJECT) && classes.overlaps(Classes::TEXT | Classes::JSON)
}

/// The classes of the value that a field was made of.
fn published_classes(scope: &Scope, field: &Scalar, columns: &ColumnClasses) -> Classes {
    match field {
        Scalar::Call(Function::Publish | Function::Embed, value) => columns.of(&value[0]),
        Scalar::Call(Function::Coalesce, fields) => fields
            .iter()
            .fold(Classes::NONE, |all, field| all | published_classes(scope, field, columns)),
        _ => facts_of(scope, field).classes(),
    }
}

/// Refuses a publisher whose documents come in an open order that the reduction would show.
pub fn check_publication_order(
    scope: &mut Scope,
    publisher: &Publisher,
    reduce: &Reduce,
) -> Lowered<()> {
    if publisher.is_ordered(scope.graph) {
        return Ok(());
    }
    let known = known_within_read(scope, publisher);
    let classes = column_classes(
        scope,
        &Query { steps: publisher.steps.clone(), outputs: vec![publisher.template.document()] },
    );
    let is_hidden = |(name, field): (&String, &Scalar)| {
        let reducer =
            reduce.slots.iter().find(|(slot, _)| slot == name).map(|(_, reducer)| reducer);
        let is_one_value = matches!(reducer, Some(Reducer::Min | Reducer::Max)) || known.has(field);
        reducer == Some(&Reducer::Sum)
            || known.has_exactly(field)
            || is_one_value && !has_ties(scope, name, field, &classes)
    };
    let Template { base, members } = &publisher.template;
    let has_own_keys = publisher
        .row_key
        .as_ref()
        .is_some_and(|key| key.iter().all(|part| known.has(&(*part).into())));
    let hidden = has_own_keys
        || base.iter().all(|base| known.has_exactly(base)) && members.iter().all(is_hidden);
    let is_read_in_order = !scope.is_table() && scope.readers.documents.is_some();
    if hidden && !is_read_in_order {
        return Ok(());
    }
    let user = if hidden {
        "a derivation that reads this one"
    } else {
        "the reduction of two documents with one key"
    };
    Err(open_order(user).at(publisher.statement.0, publisher.statement.1))
}
