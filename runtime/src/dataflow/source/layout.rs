//! What the compiler says of a source, and what one run makes of that.

use memchr::memmem::Finder;
use smallvec::SmallVec;

use crate::json::{self, Pointer, Scanner, text};
use crate::run::Run;
use crate::schema::Schema;
use crate::semantics::change::{Admitted, BEFORE, Effect, OP};
use crate::semantics::clock::{self, Clock};
use crate::spec::dataflow::{Field, Merge};
use crate::spec::{Collection, CollectionId, Kind};
use crate::sql::{Context, Value, document};

pub type Captured<'a> = [Option<&'a [u8]>];

/// How a compiled pipeline reads one source.
pub struct Source {
    pub id: CollectionId,
    /// Scans a document, checks it against the schema and captures `members`.
    pub read: for<'a> fn(&mut Scanner<'a>, &Schema, &mut Captured<'a>) -> Option<&'a [u8]>,
    /// Top-level names. They include `_meta`, and those under which the key and the clock lie.
    pub members: &'static [&'static str],
    /// The slots of a row after its header.
    pub fields: &'static [Field],
    pub uses: &'static [Use],
    pub keeps_arrival: bool,
    pub merge: Merge,
}

/// What one derivation needs of a source. A run keeps only what its derivations use.
pub struct Use {
    pub derivation: CollectionId,
    /// True if these fields are only written out, so `--name` can skip them.
    pub to_write: bool,
    /// Indexes into the source's `fields`.
    pub fields: &'static [usize],
    pub document: bool,
}

/// A source, with its pointers resolved to captured members.
pub struct Layout {
    pub source: Source,
    /// How a line of a fixture starts.
    pub prefix: Vec<u8>,
    pub labels: Vec<Vec<u8>>,
    pub meta: usize,
    /// Each part of the key, with its default.
    pub key: Vec<(Place, Vec<u8>)>,
    pub clock: Option<Place>,
    /// The fields that hold `_meta` and the clock's member, if any do.
    pub meta_field: Option<usize>,
    pub clock_field: Option<usize>,
    /// For each field, whether this run needs it.
    pub kept: Vec<bool>,
    pub keeps_document: bool,
    pub wants_rows: bool,
    pub wants_documents: bool,
    uuid: Finder<'static>,
}

pub struct Place {
    member: usize,
    rest: Vec<String>,
}

impl Place {
    #[inline]
    pub fn get<'a>(&self, members: &Captured<'a>) -> Option<&'a [u8]> {
        self.within(members[self.member]?)
    }

    #[inline]
    pub fn within<'a>(&self, member: &'a [u8]) -> Option<&'a [u8]> {
        self.rest.iter().try_fold(member, |value, token| Pointer::step(value, token))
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
    pub fn new(source: Source, run: &Run) -> Layout {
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
        // A checkpoint should also serve a later run that writes other collections.
        let uses = source.uses.iter().filter(|each| {
            run.flags.live.state.is_some()
                || (if each.to_write { &run.selection.written } else { &run.selection.needed })
                    [each.derivation]
        });
        let field_of = |member| {
            source.fields.iter().position(|field| *field == Field { member, coercion: None })
        };
        // An update may leave the clock as it was.
        let clock_field = clock.as_ref().and_then(|clock| field_of(clock.member));
        let is_kept = |field| {
            uses.clone().any(|each| each.fields.contains(&field)) || clock_field == Some(field)
        };
        let wants = |rows| {
            run.pipeline.readers(source.id, &run.selection).any(|(_, t)| t.reads_rows == rows)
        };
        Layout {
            meta_field: field_of(member("_meta")),
            clock_field,
            kept: (0..source.fields.len()).map(is_kept).collect(),
            keeps_document: uses.clone().any(|each| each.document)
                || matches!(source.merge, Merge::General),
            wants_rows: wants(true),
            wants_documents: wants(false),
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
            source,
        }
    }

    /// All that decides what its live rows look like.
    pub fn describe_rows(&self) -> String {
        let Source { members, fields, keeps_arrival, merge, .. } = &self.source;
        let kept = (&self.kept, self.keeps_document, self.wants_rows);
        format!("{:?}", (members, fields, keeps_arrival, merge, kept))
    }

    /// The slots after the header, for a document that has these `members`.
    #[inline]
    pub fn fields<'a>(
        &self,
        cx: &'a Context,
        members: &Captured<'a>,
    ) -> impl Iterator<Item = Value<'a>> {
        self.source.fields.iter().zip(&self.kept).map(move |(field, is_kept)| {
            let member =
                members[field.member].filter(|_| *is_kept).map_or(Value::Null, Value::Json);
            field.coercion.map_or(member, |coercion| document::decode(cx, member, coercion))
        })
    }

    /// Captures the members of a canonical document without checking it.
    pub fn capture<'a>(&self, document: &'a [u8]) -> SmallVec<[Option<&'a [u8]>; 16]> {
        self.labels.iter().map(|label| text::member(document, label)).collect()
    }

    /// The fast path for deciding what a valid document does to its source. `None` if it needs the
    /// general path.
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
