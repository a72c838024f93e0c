//! A table derivation by its definition: an empty database, and all present input in order.

use std::borrow::Cow;
use std::cmp::Reverse;

use foldhash::HashMap;
use serde_json::Value;

use super::contents::{Contents, Key, Row};
use crate::error::Result;
use crate::json;
use crate::lambda::calls;
use crate::lambda::view::last_arrival;
use crate::reduce::Reduction;
use crate::run::rejection::Rejection;
use crate::run::{Identity, Run};
use crate::semantics::arrival;
use crate::semantics::clock::Clock;
use crate::spec::{CollectionId, Transform};

/// Where a read comes among all of a derivation's.
type Position<Arrival = Vec<u8>> =
    (Reverse<u32>, bool, Option<(Option<Clock>, Reverse<Clock>)>, Arrival, usize);

struct Read<'c> {
    transform: usize,
    document: Document<'c>,
    identity: Identity,
    arrival: &'c [u8],
    clock: Option<Clock>,
}

enum Document<'c> {
    Text(&'c [u8]),
    Tree(&'c Value),
}

impl<'c> Read<'c> {
    fn position<A: From<&'c [u8]>>(&self, transforms: &[Transform], by_clock: bool) -> Position<A> {
        let transform = &transforms[self.transform];
        let time = by_clock.then(|| (self.time(transforms), Reverse(transform.delay)));
        (Reverse(transform.priority), !transform.loader, time, self.arrival.into(), self.transform)
    }

    fn for_module(&self, transforms: &[Transform]) -> calls::Read {
        let document = match self.document {
            Document::Text(text) => text.into(),
            Document::Tree(tree) => json::to_text(tree).into(),
        };
        calls::Read {
            transform: self.transform,
            document,
            identity: self.identity.clone(),
            arrival: self.arrival.into(),
            time: self.time(transforms),
        }
    }

    fn document(&self) -> Cow<'_, Value> {
        match self.document {
            Document::Text(text) => Cow::Owned(json::to_value(text)),
            Document::Tree(tree) => Cow::Borrowed(tree),
        }
    }

    fn time(&self, transforms: &[Transform]) -> Option<Clock> {
        self.clock.map(|clock| clock.saturating_add(transforms[self.transform].delay))
    }
}

/// What the last backfill of a derivation has left.
pub struct Previous {
    /// What the module has been told, so that nothing is asked twice.
    told: calls::ModuleTable<Position>,
    rejections: Vec<Rejection>,
}

impl Previous {
    pub fn new(id: CollectionId) -> Previous {
        Previous { told: calls::ModuleTable::new(id), rejections: Vec::new() }
    }
}

pub fn backfill(
    run: &Run,
    id: CollectionId,
    contents: &[Contents],
    floor: Option<Clock>,
    Previous { told, rejections }: &mut Previous,
) -> Result<HashMap<Key, Row>> {
    rejections.drain(..).for_each(|old| run.set_aside(old, -1));
    let (collection, derivation) = (run.collection(id), run.derivation(id));
    let reads = ordered_reads(run, id, contents, floor)?;
    if derivation.view.is_some() {
        return view(run, id, reads, rejections);
    }
    let (transforms, by_clock) = (&derivation.transforms, collection.has_delay());
    let mut database = derivation.module.is_none().then(|| run.database(id)).transpose()?;
    if database.is_none() {
        told.replace(
            run,
            reads
                .iter()
                .map(|read| (read.position(transforms, by_clock), read.for_module(transforms)))
                .collect(),
        )?;
    }
    // Each key's reduction, unless that has failed, and the read that first published it.
    let mut groups: HashMap<Key, (Option<Reduction>, &Read)> = HashMap::default();
    for read in &reads {
        let documents: Vec<_> = match &mut database {
            Some(database) => match run.read(id, read.transform, database, &read.document())? {
                Ok(published) => published.into_iter().map(|each| each.document).collect(),
                Err(error) => {
                    let document = (&read.identity, &json::to_text(&read.document())[..]);
                    rejections.push(run.reject_read(id, read.transform, document, error)?);
                    continue;
                }
            },
            None => told
                .published_by(&read.position(transforms, by_clock))
                .iter()
                .map(|(_, document)| json::to_value(document))
                .collect(),
        };
        for document in documents {
            let key = collection.key_of(&document);
            match groups.get_mut(&key[..]) {
                Some((slot, _)) => {
                    if let Some(Err(error)) =
                        slot.as_mut().map(|reduction| collection.reduce(reduction, &document))
                    {
                        rejections.push(run.reject_result(id, &key, error)?);
                        *slot = None;
                    }
                }
                None => drop(
                    groups
                        .insert(key.into(), (Some(Reduction::new(json::to_text(&document))), read)),
                ),
            }
        }
    }

    let mut rows = HashMap::default();
    let checks_on_read = run.checks_on_read(id);
    for (key, (reduction, first)) in groups {
        let Some(reduction) = reduction else { continue };
        let readable = |document: Vec<u8>| {
            checks_on_read
                .then(|| collection.check_readable(&json::to_value(&document)))
                .transpose()
                .map(|_| document)
        };
        let document =
            match collection.result(&reduction).and_then(|result| result.map(readable).transpose())
            {
                Ok(Some(document)) => document,
                Ok(None) => continue,
                Err(error) => {
                    rejections.push(run.reject_result(id, &key, error)?);
                    continue;
                }
            };
        let (arrival, clock) =
            (arrival::of_row(first.arrival, &key), first.time(&derivation.transforms));
        rows.insert(key, Row { document: document.into(), arrival, clock });
    }
    rejections.iter().for_each(|new| run.set_aside(new.clone(), 1));
    Ok(rows)
}

/// A view's tables are filled in the order of their keys, and a log's in that of its documents.
fn view(
    run: &Run,
    id: CollectionId,
    mut reads: Vec<Read>,
    rejections: &mut Vec<Rejection>,
) -> Result<HashMap<Key, Row>> {
    let derivation = run.derivation(id);
    reads.sort_by_cached_key(|read| match &read.identity {
        Identity::Key(key) if derivation.transforms[read.transform].reads_rows => {
            arrival::of_row(&[], key)
        }
        _ => read.arrival.to_vec(),
    });
    let mut database = run.database(id)?;
    for read in &reads {
        let inserted = database.run(derivation, read.transform, &read.document());
        inserted.map_err(|error| error.at(run.at_read(id, read.transform, &read.identity)))?;
    }
    let row = |(key, document): (Vec<u8>, Vec<u8>)| {
        let arrival = arrival::of_row(&last_arrival(), &key);
        (key.into(), Row { document: document.into(), arrival, clock: None })
    };
    let rows = run.view_rows(id, &database, rejections)?;
    rejections.iter().for_each(|new| run.set_aside(new.clone(), 1));
    Ok(rows.into_iter().map(row).collect())
}

fn ordered_reads<'c>(
    run: &Run,
    id: CollectionId,
    contents: &'c [Contents],
    floor: Option<Clock>,
) -> Result<Vec<Read<'c>>> {
    let collection = run.collection(id);
    let transforms = collection.transforms();
    let mut reads = Vec::new();
    for (transform, spec) in transforms.iter().enumerate() {
        let source = &contents[spec.source];
        if spec.reads_rows {
            reads.extend(source.rows.iter().map(|(key, row)| Read {
                transform,
                document: Document::Text(&row.document),
                identity: Identity::Key(key.clone()),
                arrival: &row.arrival,
                clock: row.clock,
            }));
        } else {
            reads.extend(source.history.iter().map(|entry| Read {
                transform,
                document: Document::Tree(&entry.document),
                identity: entry.identity.clone(),
                arrival: &entry.arrival,
                clock: entry.clock,
            }));
        }
    }
    reads.retain(|read| {
        let selector = &transforms[read.transform].selector;
        selector.is_empty() || selector.selects(&read.document(), read.clock)
    });

    let by_clock = collection.has_delay();
    reads.sort_by_key(|read| read.position::<&[u8]>(transforms, by_clock));

    let is_delayed = |read: &Read| transforms[read.transform].delay > 0;
    if let Some(read) = reads.iter().find(|read| is_delayed(read) && read.clock.is_none()) {
        return Err(run.missing_clock(id, read.transform, &read.identity));
    }
    let now = reads.iter().map(|read| read.clock).max().flatten().max(floor);
    reads.retain(|read| !is_delayed(read) || read.time(transforms) <= now);
    Ok(reads)
}
