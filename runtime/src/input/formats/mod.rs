//! The formats other than JSON. Each record becomes a JSON document, typed by the collection's schema.

mod cell;
pub(super) mod csv;
pub(super) mod debezium;
mod header;
mod numbers;
mod times;

use std::path::Path;
use std::sync::Arc;

pub use cell::{Spelling, Target, array_items};
pub use numbers::decimal_text;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use times::Epoch;

use super::blocks::Block;
use super::origin::name;
use crate::error::{Error, Result, Warnings, excerpt};
use crate::json::{self, Pointer};
use crate::run::flags::FileFlags;
use crate::schema::{Shape, Strategy};
use crate::spec::{Collection, Kind};

/// What a collection asks of the documents that are made for it.
pub struct Typing {
    pub collection: String,
    pub shape: Shape,
    /// The parts of the key that a file has to give.
    key: Vec<Pointer>,
    is_table: bool,
    /// True if there is no schema yet, so a cell of text takes the type that it looks like.
    guesses: bool,
}

/// How a name may be written in a header, without changing which field it is.
fn loose_form(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The field of `parent` that `name` stands for, if there is just one.
pub fn field_named<'s>(parent: &'s Shape, name: &str) -> Option<&'s str> {
    if let Some((exact, _)) = parent.properties.get_key_value(name) {
        return Some(exact);
    }
    let form = Some(loose_form(name)).filter(|form| !form.is_empty())?;
    // A column `meta` is the user's own, and says nothing of the change.
    let is_alike =
        |field: &&String| loose_form(field) == form && (*field != "_meta" || name.starts_with('_'));
    let mut alike = parent.properties.keys().filter(is_alike);
    alike.next().filter(|_| alike.next().is_none()).map(String::as_str)
}

impl Typing {
    pub fn of(source: &Collection) -> Typing {
        let given = source.key.iter().filter(|part| part.field.default.is_none());
        Typing {
            collection: source.name.clone(),
            shape: source.shape().clone(),
            key: given.map(|part| part.field.pointer.clone()).collect(),
            is_table: source.kind == Kind::Table,
            guesses: false,
        }
    }

    pub fn guessing() -> Typing {
        let (collection, shape, key) = Default::default();
        Typing { collection, shape, key, is_table: true, guesses: true }
    }

    /// Whether an update keeps the fields that it leaves out.
    fn merges(&self) -> bool {
        self.shape.strategies.iter().any(|strategy| matches!(strategy, Strategy::Merge { .. }))
    }

    fn fields(&self) -> impl Iterator<Item = &String> {
        self.shape.properties.keys().filter(|name| *name != "_meta")
    }

    /// Where the schema has the field that a column is named after. `a/b` and `a.b` are within `a`.
    fn locate(&self, column: &str) -> Option<Pointer> {
        let nested = || {
            let (mut shape, mut tokens) = (&self.shape, Vec::new());
            for token in column.split(['/', '.']) {
                tokens.push(field_named(shape, token)?.to_owned());
                shape = &shape.properties[&tokens[tokens.len() - 1]].shape;
            }
            Some(Pointer(tokens))
        };
        let whole = || field_named(&self.shape, column).map(|field| Pointer::of(&[field]));
        let of_change = || {
            let member = column.strip_prefix("_meta")?.strip_prefix(['/', '.'])?;
            Some(Pointer::of(&["_meta", member]))
        };
        let is_exact = self.shape.properties.contains_key(column);
        if is_exact { whole() } else { nested().or_else(whole).or_else(of_change) }
    }
}

/// One file that is to be converted.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    /// The name of its folder, if that is the input.
    input: String,
    pub typing: Arc<Typing>,
    spelling: Spelling,
    warnings: Warnings,
    /// True if rows must be passed on as they come, without waiting for more.
    pub(super) is_streaming: bool,
}

/// How a file's columns make an object. The members are in canonical order.
pub struct Template(Vec<(Vec<u8>, Member)>);

enum Member {
    Column(usize),
    Object(Template),
    Constant(&'static [u8]),
}

/// Where each column of a file goes.
pub struct Columns {
    pub template: Template,
    /// For each column, its location unless it has no name.
    pub places: Vec<Option<Pointer>>,
}

impl Template {
    /// `places` are sorted, and none is within another.
    fn new(places: &[(&[String], Member)], depth: usize) -> Template {
        let member = |group: &[(&[String], Member)]| {
            let mut label = json::text::label(&group[0].0[depth]);
            label.push(b':');
            let member = match group {
                [(place, Member::Column(index))] if place.len() == depth + 1 => {
                    Member::Column(*index)
                }
                [(place, Member::Constant(text))] if place.len() == depth + 1 => {
                    Member::Constant(text)
                }
                _ => Member::Object(Template::new(group, depth + 1)),
            };
            (label, member)
        };
        Template(places.chunk_by(|a, b| a.0[depth] == b.0[depth]).map(member).collect())
    }

    /// Writes the object. `cell` appends a column's value, or returns false to leave it out.
    /// Returns whether any value is not null.
    #[inline]
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        cell: &mut impl FnMut(usize, &mut Vec<u8>) -> bool,
    ) -> bool {
        let mut has_value = false;
        out.push(b'{');
        for (label, member) in &self.0 {
            let start = out.len();
            out.extend_from_slice(label);
            let is_written = match member {
                Member::Column(index) => cell(*index, out),
                Member::Object(inner) => inner.write(out, cell),
                Member::Constant(text) => {
                    out.extend_from_slice(text);
                    true
                }
            };
            if is_written {
                has_value |= out[start + label.len()] != b'n';
                out.push(b',');
            } else {
                out.truncate(start);
            }
        }
        out.pop_if(|last| *last == b',');
        out.push(b'}');
        has_value
    }
}

pub(super) fn listed<'n>(names: impl IntoIterator<Item = &'n String>) -> String {
    excerpt(
        Vec::from_iter(names.into_iter().map(|name| format!("`{}`", name.escape_debug())))
            .join(", "),
    )
}

impl Source {
    pub(super) fn new(
        (input, path): (&Path, &Path),
        typing: Arc<Typing>,
        flags: &FileFlags,
        warnings: &Warnings,
    ) -> Source {
        let spelling = Spelling {
            date_order: flags.date_order,
            decimal_mark: flags.decimal_mark,
            guesses: typing.guesses,
            ..Spelling::PLAIN
        };
        let (name, input, warnings) = (name(path), name(input), warnings.clone());
        Source { name, input, typing, spelling, warnings, is_streaming: false }
    }

    fn warn(&self, warning: impl std::fmt::Display) {
        self.warnings.add(format!("`{}`: {warning}", self.input));
    }

    /// An error that is the whole file's.
    pub fn error(&self, message: impl Into<String>) -> Error {
        Error::new(message).at(&self.name)
    }

    /// Matches the `names` of the file's columns with the schema's fields.
    pub fn columns(&self, names: &[String]) -> Result<Columns> {
        let typing = &self.typing;
        let exact: std::collections::BTreeSet<_> = names.iter().collect();
        let place = |name: &String| {
            // A field goes to the column that has its very name.
            let is_free = |place: &Pointer| {
                place.0.len() > 1 || place.0[0] == *name || !exact.contains(&place.0[0])
            };
            (!name.is_empty())
                .then(|| typing.locate(name).filter(is_free).unwrap_or(Pointer::of(&[name])))
        };
        let places: Vec<_> = names.iter().map(place).collect();
        let has = |wanted: &[String]| {
            let mut taken = places.iter().flatten();
            taken.any(|place| wanted.starts_with(&place.0) || place.0.starts_with(wanted))
        };
        if let Some(part) = typing.key.iter().find(|part| !has(&part.0)) {
            let message = format!(
                "no column is named after `{part}`, which is in the key of `{}`",
                typing.collection
            );
            return Err(self.error(message).hint(format!("its columns are {}", listed(names))));
        }

        let op = ["_meta".to_owned(), "op".into()];
        let mut members: Vec<_> = (places.iter().enumerate())
            .filter_map(|(index, place)| Some((&place.as_ref()?.0[..], Member::Column(index))))
            .collect();
        if typing.shape.properties.get("_meta").is_some_and(|meta| meta.required) && !has(&op) {
            members.push((&op, Member::Constant(b"\"c\"")));
        }
        members.sort_by_key(|(place, _)| *place);
        if let Some([(place, _), _]) = members.array_windows().find(|[a, b]| b.0.starts_with(a.0)) {
            let message = format!("two columns are named after `{}`", place.join("/"));
            return Err(self.error(message).hint("rename one of them, or remove it"));
        }

        let is_stranger = |(_, place): &(_, &Option<Pointer>)| {
            place
                .as_ref()
                .is_some_and(|place| place.0[0] != "_meta" && typing.shape.locate(place).is_none())
        };
        let strangers: Vec<_> =
            names.iter().zip(&places).filter(is_stranger).map(|(name, _)| name).collect();
        let unfilled: Vec<_> =
            typing.fields().filter(|field| !has(std::slice::from_ref(field))).collect();
        if !strangers.is_empty() && !unfilled.is_empty() {
            self.warn(format_args!(
                "no column is named after {}, and the schema does not declare {}; if they are the same, give them one name",
                listed(unfilled),
                listed(strangers)
            ));
        }
        Ok(Columns { template: Template::new(&members, 0), places })
    }

    /// What the schema wants at `place`.
    pub fn target(&self, place: &Pointer) -> Target {
        let (name, parent) = place.0.split_last().expect("a column is not the whole document");
        let parent = self.typing.shape.locate(&Pointer(parent.to_vec())).map(|(shape, _)| shape);
        Target { is_key: self.typing.key.contains(place), ..Target::of_member(parent, name) }
    }
}

/// A record that cannot be converted. It goes to the engine like any line, to be refused in its turn.
#[derive(Serialize, Deserialize)]
pub struct Unreadable {
    pub reason: String,
    /// The record as the file has it.
    pub text: String,
    /// As much of it as could be converted.
    pub document: Value,
}

impl Unreadable {
    /// Marks an unreadable record. No real line starts like this, since lines are trimmed, and no
    /// JSON does.
    const MARK: &[u8] = b"\n!";

    #[inline]
    pub(crate) fn of(line: &[u8]) -> Option<Unreadable> {
        serde_json::from_slice(line.strip_prefix(Unreadable::MARK)?).ok()
    }

    /// Puts one in place of what `block` has of a document, from `start` on.
    pub fn replace(block: &mut Block, start: usize, reason: String, text: &[u8]) {
        let document = json::parse(&block.text[start..]).ok();
        let document =
            document.filter(|document| json::depth(document) < json::MAX_DEPTH).unwrap_or_default();
        block.text.truncate(start);
        block.text.extend_from_slice(Unreadable::MARK);
        json::write(
            &mut block.text,
            &Unreadable { reason, text: String::from_utf8_lossy(text).into(), document },
        );
    }
}

/// The reason of a cell that does not fit, given the end of the sentence.
pub fn misfit(column: &str, value: &str, why: &str) -> String {
    format!("column `{}`: {} {why}", column.escape_debug(), excerpt(format_args!("{value:?}")))
}
