//! The reads of a Python derivation. Both engines make them through this, and so call a module alike.

mod table;

use serde_json::Value;

pub(crate) use table::{ModuleTable, Published, Read};

use crate::error::{Error, Result, excerpt};
use crate::lambda::python::{Answer, Answered};
use crate::run::mutex::lock;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::schema::{NodeId, Schema};
use crate::spec::CollectionId;

/// One transform's read of a document, as canonical text.
pub(crate) struct Call<'d> {
    pub transform: usize,
    pub document: &'d [u8],
    pub identity: &'d Identity,
}

/// The documents that a call publishes, or why it is set aside.
type Outcome = Result<Vec<Value>, Rejection>;

/// Pydantic writes an optional field that was not set as null. Where the schema forbids that, the field is left out.
fn drop_unset(value: &mut Value, schema: &Schema, nodes: &[NodeId]) {
    let keeps = |token: &str, child: &mut Value| match child {
        Value::Null => schema
            .child_nodes(nodes, token)
            .into_iter()
            .all(|node| schema.validate_at(node, child).is_ok()),
        Value::Object(_) | Value::Array(_) => {
            drop_unset(child, schema, &schema.child_nodes(nodes, token));
            true
        }
        _ => true,
    };
    match value {
        Value::Object(members) => members.retain(|name, member| keeps(name, member)),
        Value::Array(items) => (0..)
            .zip(items)
            .for_each(|(index, item): (usize, _)| _ = keeps(&index.to_string(), item)),
        _ => {}
    }
}

impl Run {
    /// Makes `calls` of derivation `id` as one transaction. Gives what each publishes, validated.
    /// A module's state cannot be undone, so only a module without any has reads set aside.
    pub(crate) fn call_python(
        &self,
        id: CollectionId,
        calls: &[Call],
    ) -> Result<Vec<(Outcome, Answer)>> {
        let (collection, module) = (self.collection(id), &self.modules[&id]);
        let texts: Vec<_> = calls.iter().map(|call| (call.transform, call.document)).collect();
        let outcomes = lock(module)
            .publish(&texts)
            .map_err(|(at, error)| self.blame(id, &calls[at], error))?;
        let accept = |mut document: Value| {
            drop_unset(&mut document, collection.write_schema(), &[Schema::ROOT]);
            self.accept(id, document)
        };
        let can_go_on = self.sets_failures_aside()
            && collection.python().is_some_and(|python| !python.keeps_state);
        let accept_all = |((documents, answer), call): (Answered, &Call)| {
            let outcome =
                match documents.and_then(|documents| documents.into_iter().map(accept).collect()) {
                    Ok(documents) => Ok(documents),
                    Err(error) if can_go_on => Err(self.reject_read(
                        id,
                        call.transform,
                        (call.identity, call.document),
                        error,
                    )?),
                    Err(error) => return Err(self.blame(id, call, error)),
                };
            Ok((outcome, answer))
        };
        outcomes.into_iter().zip(calls).map(accept_all).collect()
    }

    fn blame(&self, id: CollectionId, call: &Call, error: Error) -> Error {
        let (place, source) = (
            self.at_read(id, call.transform, call.identity),
            self.collection(self.derivation(id).transforms[call.transform].source),
        );
        if matches!(call.identity, Identity::Key(_)) || source.key.is_empty() {
            return error.at(place);
        }
        error.at(format!(
            "{place}, key {}",
            excerpt(String::from_utf8_lossy(&source.key_of(&crate::json::to_value(call.document))))
        ))
    }

    /// Ends the workers of a run that has gone well.
    pub(crate) fn close_python(&self) -> Result<()> {
        let is_test = !self.flags.input.waits.is_empty();
        self.modules.iter().try_for_each(|(id, module)| {
            lock(module)
                .close(is_test)
                .map_err(|error| error.at(format!("`{}`", self.collection(*id).name)))
        })
    }

    /// Ends those of a run that has failed, unless one is in use.
    pub(crate) fn abandon_python(&self) {
        self.modules
            .values()
            .filter_map(|module| module.try_lock().ok())
            .for_each(|mut module| drop(module.close(false)));
    }
}
