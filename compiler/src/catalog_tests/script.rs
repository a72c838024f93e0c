//! A test's ingests as a fixture, in simulated time.

use std::collections::BTreeMap;
use std::time::SystemTime;

use flowc_runtime::json::{Pointer, order};
use flowc_runtime::reduce::combine;
use flowc_runtime::semantics::change::{Effect, Refusal};
use flowc_runtime::semantics::clock::{self, Clock, TICKS_PER_SECOND};
use flowc_runtime::semantics::publish::annotate;
use flowc_runtime::spec::{Collection, CollectionId, Kind};
use serde_json::{Value, json};

use crate::catalog::{Catalog, Node, Step, inlet_of, partition_selector};
use crate::diagnostic::{Diagnostic, Report, Span};

/// How much later each document is than the one before.
const TICK: Clock = TICKS_PER_SECOND / 1_000_000;
/// How many times a derivation that reads itself after a delay is waited for.
const DELAYED_ROUNDS: Clock = 1000;

pub struct Script<'c> {
    pub catalog: &'c Catalog,
    /// The fixture's lines, each with the span of the test's document that it came from.
    pub lines: Vec<(String, Span)>,
    /// The time that passes after a commit, by its number.
    pub waits: BTreeMap<u64, Clock>,
    pub now: Clock,
    commits: u64,
    /// For each collection, the latest clock that has been ingested into it.
    ingested: Vec<Option<Clock>>,
}

pub fn sort_key(collection: &Collection, document: &Value) -> Vec<u8> {
    let mut key = Vec::new();
    order::encode(&collection.key_of(document), &mut key);
    key
}

fn find(catalog: &Catalog, step: &Step) -> Result<CollectionId, Diagnostic> {
    catalog.find(&step.collection).ok_or_else(|| {
        let known = catalog.collections.iter().map(|collection| &collection.definition.name);
        let unknown =
            Diagnostic::error(format!("the catalog has no collection `{}`", step.collection));
        unknown.at(&step.collection_span).suggest(&step.collection, known)
    })
}

pub fn check(catalog: &Catalog, step: &Step, report: &mut Report) {
    if catalog.blocked.contains_key(&step.collection) {
        return;
    }
    let Some(id) = report.ok(find(catalog, step)) else { return };
    let collection = &catalog.pipeline.collections[id];
    if step.is_ingest {
        for node in &step.documents {
            report.ok(stamped(catalog, id, node.value().clone(), node, 0));
        }
        return;
    }
    partition_selector(step.partitions.as_ref(), &catalog.collections[id].definition, report);
    let key = |node: &Node| sort_key(collection, node.value());
    if let Some([_, later]) =
        step.documents.array_windows().find(|[earlier, later]| key(earlier) > key(later))
    {
        report.add(
            later
                .error("this document's key sorts before that of the one above")
                .help("list the expected documents in key order"),
        );
    }
}

/// The document as it is ingested at `now`, and its clock.
fn stamped(
    catalog: &Catalog,
    id: CollectionId,
    mut document: Value,
    node: &Node,
    now: Clock,
) -> Result<(Value, Clock), Diagnostic> {
    let (collection, schema) =
        (&catalog.pipeline.collections[id], &catalog.collections[id].definition.written().schema);
    let admit = |document: &Value| collection.admit(&mut document.clone());
    let has_time = clock::published_at(&document).is_some();
    if !has_time && document.is_object() && document.get("_meta").is_none_or(Value::is_object) {
        let mut with_time = document.clone();
        Pointer::of(&["_meta", "uuid"]).set(&mut with_time, clock::to_uuid(now).into());
        // A closed schema may reject the added `_meta.uuid`.
        if admit(&with_time).is_ok() {
            document = with_time;
        }
    }
    let admitted = admit(&document).map_err(|refusal| match refusal {
        Refusal::Invalid(reason) => node.error(reason),
        Refusal::Fatal(error) => Diagnostic::from(error).at(&node.span()),
    })?;
    if admitted.effect != Effect::Delete && collection.derivation.is_none() {
        let invalid = |violation| {
            node.error(format!("invalid document for `{}`: {violation}", collection.name))
        };
        document = annotate(schema, &document)
            .map_err(invalid)?
            .redact(&document, &[])
            .unwrap_or_default();
    }
    Ok((document, admitted.clock().unwrap_or(now)))
}

/// Combines one transaction as Estuary does. In key order, each key's first document stays as it
/// is, and the rest are reduced together where possible.
fn combined<'n>(
    catalog: &Catalog,
    id: CollectionId,
    documents: &'n [Node],
) -> Vec<(Value, &'n Node)> {
    let (collection, schema) =
        (&catalog.pipeline.collections[id], &catalog.collections[id].definition.written().schema);
    let mut by_key: BTreeMap<_, Vec<(Value, &Node)>> = BTreeMap::new();
    for node in documents {
        let (earlier, later) =
            (by_key.entry(sort_key(collection, node.value())).or_default(), node.value());
        if let [_, .., (last, _)] = &mut earlier[..]
            && let Some(both) =
                annotate(schema, later).ok().and_then(|found| combine(last, later, &found))
        {
            *last = both;
        } else {
            earlier.push((later.clone(), node));
        }
    }
    by_key.into_values().flatten().collect()
}

impl<'c> Script<'c> {
    pub fn new(catalog: &'c Catalog) -> Self {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (now, ingested) =
            (seconds as Clock * TICKS_PER_SECOND, vec![None; catalog.collections.len()]);
        Script { catalog, lines: Vec::new(), waits: BTreeMap::new(), now, commits: 0, ingested }
    }

    pub fn ingest(&mut self, step: &Step) -> Result<(), Diagnostic> {
        let id = find(self.catalog, step)?;
        let collection = &self.catalog.pipeline.collections[id];
        let target = if collection.derivation.is_some() {
            inlet_of(&collection.name)
        } else {
            collection.name.clone()
        };
        let documents = match collection.kind {
            Kind::Log if !collection.key.is_empty() => combined(self.catalog, id, &step.documents),
            _ => step.documents.iter().map(|node| (node.value().clone(), node)).collect(),
        };
        for (document, node) in documents {
            self.now += TICK;
            let (document, clock) = stamped(self.catalog, id, document, node, self.now)?;
            self.ingested[id] = self.ingested[id].max(Some(clock));
            self.lines.push((json!([target, document]).to_string(), node.span()));
        }
        self.commit(step.span.clone());
        Ok(())
    }

    fn commit(&mut self, span: Span) {
        self.lines.push((json!({"commit": true}).to_string(), span));
        self.commits += 1;
    }

    /// Lets time pass until no delayed read can reach `collection`, or any. Says whether it had to.
    pub fn wait_for(&mut self, collection: Option<&str>) -> bool {
        // The time of the last read that can reach each collection.
        let mut reached: Vec<Option<Clock>> = Vec::new();
        let mut due = None;
        for (id, each) in self.catalog.pipeline.collections.iter().enumerate() {
            let (loops, others): (Vec<_>, Vec<_>) =
                each.transforms().iter().partition(|transform| transform.source == id);
            let reads = others
                .iter()
                .filter_map(|read| Some(reached[read.source]?.saturating_add(read.delay)));
            let looping = loops
                .iter()
                .map(|read| read.delay.saturating_mul(DELAYED_ROUNDS))
                .max()
                .unwrap_or(0);
            reached
                .push(reads.max().max(self.ingested[id]).map(|time| time.saturating_add(looping)));
            due = due.max(reached[id].filter(|_| collection.is_none_or(|name| name == each.name)));
        }
        let before = self.now;
        self.now = due.map_or(before, |due| due.max(before));
        // What has been ingested is read everywhere before any time passes.
        if let Some((_, span)) = self.lines.last().filter(|_| self.now > before) {
            self.commit(span.clone());
        }
        self.waits.extend(self.commits.checked_sub(1).map(|last| (last, self.now)));
        self.now > before
    }
}
