//! What the compiler says of a source, and what one run makes of that.

use memchr::memmem::Finder;
use smallvec::SmallVec;

use super::Merge;
use crate::json::{self, Pointer, Scanner, text};
use crate::run::Run;
use crate::schema::Schema;
use crate::semantics::change::{Admitted, BEFORE, Effect, OP};
use crate::semantics::clock::{self, Clock};
use crate::spec::{Collection, CollectionId, Kind};
use crate::sql::document;

pub type Captured<'a> = [Option<&'a [u8]>];

/// How a compiled pipeline reads one source.
pub struct Source {
    pub id: CollectionId,
    /// Scans a document, checks it against the schema and captures `members`.
    pub read: for<'a> fn(&mut Scanner<'a>, &Schema, &mut Captured<'a>) -> Option<&'a [u8]>,
    /// Top-level names. They include `_meta`, and those under which the key and the clock lie.
    pub members: &'static [&'static str],
    /// How many of `members` a row carries, after its identity, arrival and clock.
    pub carried: usize,
    pub uses: &'static [Use],
    pub keeps_arrival: bool,
    pub merge: Merge,
}

/// What one derivation needs of a source. A run keeps only what its derivations use.
pub struct Use {
    pub derivation: CollectionId,
    /// It is needed only if the derivation's own output is.
    pub to_write: bool,
    /// Places among the carried members.
    pub members: &'static [usize],
    pub document: bool,
}

/// A source, with its pointers resolved to captured members.
pub struct Layout {
    pub source: &'static Source,
    /// How a line of a fixture starts.
    pub prefix: Vec<u8>,
    pub labels: Vec<Vec<u8>>,
    pub meta: usize,
    /// Each part, with its default.
    pub key: Vec<(Place, Vec<u8>)>,
    pub clock: Option<Place>,
    /// For each carried member, whether this run needs it.
    pub kept: Vec<bool>,
    pub keeps_document: bool,
    pub wants_rows: bool,
    pub wants_history: bool,
    uuid: Finder<'static>,
}

pub struct Place {
    member: usize,
    rest: Vec<String>,
}

impl Place {
    #[inline]
    pub fn get<'a>(&self, members: &Captured<'a>) -> Option<&'a [u8]> {
        self.rest.iter().try_fold(members[self.member]?, |value, token| Pointer::step(value, token))
    }
}

/// The time in a field, or `Err` if it holds something else.
#[inline]
pub fn time_in(field: Option<&[u8]>) -> Result<Option<Clock>, ()> {
    match field {
        None | Some(b"null") => Ok(None),
        Some([b'"', time @ .., b'"']) => clock::parse_rfc3339(time).map(Some).ok_or(()),
        Some(_) => Err(()),
    }
}

impl Layout {
    pub fn new(source: &'static Source, run: &Run) -> Layout {
        let collection = run.collection(source.id);
        let member = |name: &str| {
            source.members.iter().position(|member| *member == name).expect("the compiler lists it")
        };
        let place = |pointer: &Pointer| Place {
            member: member(&pointer.0[0]),
            rest: pointer.0[1..].to_vec(),
        };
        let key = collection.key.iter().filter(|_| collection.kind == Kind::Table);
        let clock = collection.clock.as_ref().filter(|_| collection.needs_clock).map(place);
        let uses = source.uses.iter().filter(|each| {
            (if each.to_write { &run.selection.written } else { &run.selection.needed })
                [each.derivation]
        });
        // An update may leave the clock as it was.
        let is_kept = |member: usize| {
            uses.clone().any(|each| each.members.contains(&member))
                || clock.as_ref().is_some_and(|clock| clock.member == member)
        };
        let wants = |rows| {
            run.pipeline.readers(source.id, &run.selection).any(|(_, t)| t.reads_rows == rows)
        };
        Layout {
            source,
            kept: (0..source.carried).map(is_kept).collect(),
            keeps_document: uses.clone().any(|each| each.document)
                || matches!(source.merge, Merge::General),
            wants_rows: wants(true),
            wants_history: wants(false),
            uuid: Finder::new(r#""uuid""#),
            prefix: [b"[", &text::label(&collection.name)[..], b","].concat(),
            labels: source.members.iter().map(|name| text::label(name)).collect(),
            meta: member("_meta"),
            key: key
                .map(|part| {
                    (place(&part.field.pointer), json::to_text(&part.field.default.clone().into()))
                })
                .collect(),
            clock,
        }
    }

    /// Captures the members of a canonical document without checking it.
    pub fn capture<'a>(&self, document: &'a [u8]) -> SmallVec<[Option<&'a [u8]>; 16]> {
        self.labels.iter().map(|label| text::member(document, label)).collect()
    }

    /// What a valid document does, unless that takes a closer look.
    #[inline]
    pub fn admit(&self, collection: &Collection, members: &Captured) -> Option<Admitted> {
        let (mut op, mut uuid) = (None, None);
        match members[self.meta] {
            // `op` sorts after `ack` and `before`, so neither is there.
            Some(meta @ [b'{', b'"', b'o', b'p', b'"', b':', b'"', letter, b'"', ..])
                if !collection.needs_clock || self.uuid.find(meta).is_none() =>
            {
                op = Some(*letter)
            }
            Some(meta @ [b'{', ..]) => {
                for (label, value) in text::members(meta) {
                    match (label, value) {
                        (b"\"ack\"", _) => return None,
                        (BEFORE, before)
                            if collection.kind == Kind::Table && !self.has_key(before, members) =>
                        {
                            return None;
                        }
                        (OP, [b'"', letter, b'"']) => op = Some(*letter),
                        (b"\"uuid\"", _) => uuid = Some(value),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        let effect = match (collection.kind, op) {
            (Kind::Log, Some(b'u' | b'd')) if collection.log_by_default => return None,
            (Kind::Log, _) => Effect::Append,
            (Kind::Table, Some(b'd')) => Effect::Delete,
            (Kind::Table, _) => Effect::Upsert { moved_from: None },
        };
        let published_at = document::uuid_clock(uuid.filter(|_| collection.needs_clock));
        let field = time_in(self.clock.as_ref().and_then(|place| place.get(members))).ok()?;
        Some(Admitted { effect, own_clock: field, published_at })
    }

    fn has_key(&self, before: &[u8], members: &Captured) -> bool {
        let same = |place: &Place| {
            text::member(before, &self.labels[place.member]) == members[place.member]
        };
        self.key.iter().all(|(place, _)| same(place))
    }
}
