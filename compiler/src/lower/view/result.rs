//! From a view's rows to one document for each key.

use flowc_runtime::lambda::view::last_arrival;
use flowc_runtime::spec::dataflow::{DocumentReducer, Keep, OpaqueRead, Partitioning, Reducer};
use flowc_runtime::spec::{FieldForm, RowShape};
use flowc_runtime::sql::{Aggregate as Total, Value};

use super::identity;
use crate::catalog::View;
use crate::ir::{Attribute, Function, Part, Scalar, Step};
use crate::lower::export::{self, Rows};
use crate::lower::publisher::{self, Named};
use crate::lower::reads::Position;
use crate::lower::scope::Scope;
use crate::lower::template::{self, Template};
use crate::lower::{opaque, rejects};
use crate::rel::{Aggregate, Engine, Grouping, OnFailure, OpaqueInput, Reduce, Rel, RelId};

fn field(value: Scalar, form: FieldForm) -> Scalar {
    match form {
        FieldForm::Computed => value.apply(Function::Publish),
        FieldForm::Text => value.apply(Function::Plain).apply(Function::Embed),
        FieldForm::Boolean => {
            let [null, yes, no] =
                [&b"null"[..], b"true", b"false"].map(|text| Value::Json(text).into());
            Scalar::Call(
                Function::Case,
                vec![value.clone().apply(Function::IsNull), null, value, yes, no],
            )
        }
    }
}

fn rows(steps: Vec<Step>, checks: Vec<Step>, template: Template, key: Scalar) -> Rows {
    let cause = [Value::Blob(&last_arrival()).into(), Scalar::NULL];
    Rows { steps, checks, template, key, is_deleted: Scalar::FALSE, cause, is_only_effect: false }
}

/// Gives the roots that check, export and write the `outputs` of each row of `input`.
pub fn roots(scope: &mut Scope, view: &View, input: RelId, outputs: &[Scalar]) -> Vec<RelId> {
    let template = match &view.query.shape {
        RowShape::Document => template::template(scope, &RowShape::Document, outputs),
        RowShape::Properties(names) => {
            let fields = outputs
                .iter()
                .zip(&view.query.forms)
                .map(|(value, form)| scope.folded(field(value.clone(), *form)));
            Template { base: None, members: names.iter().cloned().zip(fields).collect() }
        }
    };
    if !view.has_unique_key || scope.on_failure == OnFailure::SetAside {
        return counted(scope, input, &template);
    }
    scope.note("no two rows can have one key, so that is not checked");
    let is_in_place = |id: &RelId| {
        matches!(scope.graph[*id], Rel::Get { .. } | Rel::Rename { .. } | Rel::Extend { .. })
    };
    let has_moved = !scope.graph.order([input]).iter().all(is_in_place);
    let row_key = has_moved.then(|| template::key_parts(scope, &template));
    let Named { mut steps, template } = publisher::checked(scope, Vec::new(), &template);
    let (checks, key) = (
        Vec::from_iter(steps.pop_if(|last| matches!(last, Step::Filter(_)))),
        template::key(scope, &template),
    );
    export::table(
        scope,
        (input, None),
        row_key,
        vec![rows(steps, checks, template, key)],
        Keep::All,
    )
}

/// As [`roots`], but through a reduction that counts the rows of each key, to detect duplicates.
fn counted(scope: &mut Scope, input: RelId, template: &Template) -> Vec<RelId> {
    let (key_column, count, whole) =
        (scope.new_column("key"), scope.new_column("rows"), scope.new_document());
    let reduce = Reduce {
        input,
        key: template::key(scope, template),
        position: Scalar::NULL,
        key_column,
        aggregates: vec![Aggregate {
            column: count,
            reducer: Reducer::Total(Total::Count),
            value: Scalar::TRUE,
        }],
        document: Some((whole, DocumentReducer::Last, template.document())),
        grouping: Grouping::Publications,
    };
    let (reduced, template) = (
        scope.graph.add("by_key", None, Rel::Reduce(Box::new(reduce))),
        Template::whole(whole.into()),
    );
    let is_valid = publisher::validation(scope, &template, Function::Accept(scope.id));
    let checks: Vec<_> = [Step::Filter(Scalar::from(count).apply(Function::OnlyRow))]
        .into_iter()
        .chain(is_valid)
        .collect();
    let valid = rejects::screen_results(scope, reduced, checks.clone());
    export::table(
        scope,
        (valid, None),
        None,
        vec![rows(Vec::new(), checks, template, key_column.into())],
        Keep::All,
    )
}

/// Gives the roots of a view whose own query SQLite runs.
pub fn on_sqlite(scope: &mut Scope) -> Vec<RelId> {
    scope.note("a change runs the whole query again");
    let reads = |input, position, read, document| OpaqueInput {
        input,
        key: Value::Blob(&[]).into(),
        position,
        read,
        document,
    };
    let nothing = OpaqueRead::from_fn(|_| Scalar::NULL);
    let mut inputs = vec![reads(
        scope.graph.add("one_row", None, Rel::Unit),
        Scalar::NULL,
        nothing.clone(),
        Scalar::NULL,
    )];
    for transform in 0..scope.transforms().len() {
        let position = Position::default()
            .number(transform)
            .then(Part::Bytes, identity(scope, transform))
            .scalar();
        let identity = scope.column(transform, Attribute::Identity).into();
        let read = OpaqueRead {
            transform: Scalar::integer(transform as i64),
            identity,
            ..nothing.clone()
        };
        inputs.push(reads(
            scope.rows(transform),
            position,
            read,
            opaque::document_as_read(scope, transform),
        ));
    }
    let published = opaque::add(scope, Engine::SqliteTable(inputs, Partitioning::Whole));
    let rows = rows(
        Vec::new(),
        Vec::new(),
        Template::whole(published.document.into()),
        published.publication.key.into(),
    );
    export::table(scope, (published.rows, None), None, vec![rows], Keep::All)
}
