//! Puts documents together from Parquet's columns.
//!
//! Each leaf of the schema is a column. A value's *definition level* says how much of the path to it
//! is there, and its *repetition level* which list on that path it adds an item to.

use std::ops::Range;

use flowc_runtime::error::Result;
use flowc_runtime::input::blocks::Block;
use flowc_runtime::input::formats::{Source, Target, Template, Unreadable, field_named, misfit};
use flowc_runtime::json::{self, Types};
use flowc_runtime::schema::Shape;
use parquet::basic::{ConvertedType, LogicalType, Repetition};
use parquet::schema::types::Type;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::read::damaged;
use super::values::{Column, Meaning};

struct Node {
    /// The definition level from which it is not null.
    level: i16,
    leaves: Range<usize>,
    target: Target,
    form: Form,
}

enum Form {
    /// A value, with the name of its column.
    Leaf(Meaning, String),
    /// Each member's label and colon, in canonical order.
    Struct(Vec<(Vec<u8>, Node)>),
    /// With the repetition level of its items. A map's are keys and values.
    List { key: Option<Box<Node>>, item: Box<Node>, repetition: i16 },
}

pub struct Plan {
    /// One for each of the file's top-level fields.
    fields: Vec<Node>,
    template: Template,
    pub source: Source,
}

#[derive(Clone, Copy, Default)]
struct Levels {
    definition: i16,
    repetition: i16,
    depth: usize,
}

struct Planner<'s> {
    source: &'s Source,
    /// The top-level field in hand.
    column: String,
    leaves: usize,
}

impl Planner<'_> {
    fn node(
        &mut self,
        field: &Type,
        within: Levels,
        wanted: (Option<&Shape>, Target),
    ) -> Result<Node> {
        let info = field.get_basic_info();
        match info.has_repetition().then(|| info.repetition()) {
            Some(Repetition::REPEATED) => self.list(field, false, within, wanted),
            Some(Repetition::OPTIONAL) => {
                self.present(field, Levels { definition: within.definition + 1, ..within }, wanted)
            }
            _ => self.present(field, within, wanted),
        }
    }

    /// The node of a `field` that is there from these levels on.
    fn present(
        &mut self,
        field: &Type,
        at: Levels,
        (shape, target): (Option<&Shape>, Target),
    ) -> Result<Node> {
        let (first, info, at) =
            (self.leaves, field.get_basic_info(), Levels { depth: at.depth + 1, ..at });
        let unread = self
            .source
            .error(format!("the column `{}` has a type that flowc does not read", self.column));
        let unread = unread.hint("export it as another type, such as text or JSON");
        let is_repeated = |inner: &Type| {
            inner.get_basic_info().has_repetition()
                && inner.get_basic_info().repetition() == Repetition::REPEATED
        };
        let form = match (field.is_group().then(|| field.get_fields()), info.converted_type()) {
            (None, _) => {
                self.leaves += 1;
                Form::Leaf(Meaning::of(field, &target).ok_or(unread)?, self.column.clone())
            }
            (Some(fields), _)
                if fields.is_empty()
                    || at.depth > json::MAX_DEPTH
                    || matches!(info.logical_type_ref(), Some(LogicalType::Variant(_))) =>
            {
                return Err(unread);
            }
            (
                Some([inner]),
                ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE,
            ) if is_repeated(inner) => {
                // In the oldest files, a repeated group of these names is itself the item.
                let is_item =
                    inner.name() == "array" || inner.name() == format!("{}_tuple", field.name());
                let is_map = info.converted_type() != ConvertedType::LIST;
                let is_wrapper = inner.is_group()
                    && inner.get_fields().len() == 1 + usize::from(is_map)
                    && !is_item;
                return self.list(inner, is_wrapper, at, (shape, target));
            }
            (Some(fields), _) => {
                let member = |field: &std::sync::Arc<Type>| {
                    let name = shape.and_then(|shape| field_named(shape, field.name()));
                    let name = name
                        .filter(|name| fields.iter().all(|other| other.name() != *name))
                        .unwrap_or(field.name());
                    let wanted =
                        (Target::member_shape(shape, name), Target::of_member(shape, name));
                    Ok((
                        [&json::text::label(name)[..], b":"].concat(),
                        self.node(field, at, wanted)?,
                    ))
                };
                let mut members = fields.iter().map(member).collect::<Result<Vec<_>>>()?;
                members.sort_by(|(one, _), (other, _)| one.cmp(other));
                Form::Struct(members)
            }
        };
        Ok(Node { level: at.definition, leaves: first..self.leaves, target, form })
    }

    /// The list of a `repeated` field. If that `is_wrapper`, it only holds an item, or a key and a value.
    fn list(
        &mut self,
        repeated: &Type,
        is_wrapper: bool,
        at: Levels,
        (shape, target): (Option<&Shape>, Target),
    ) -> Result<Node> {
        let (first, inner) = (
            self.leaves,
            Levels { definition: at.definition + 1, repetition: at.repetition + 1, ..at },
        );
        let wanted = |shape| (shape, Target::of(shape));
        let of_items = wanted(shape.and_then(|shape| shape.items.as_deref()));
        let (key, item) = match is_wrapper.then(|| repeated.get_fields()) {
            Some([key, value]) => {
                let as_text = Target { types: Types::STRING, ..Target::of(None) };
                let key = self.node(key, inner, (None, as_text))?;
                (
                    Some(key.into()),
                    self.node(
                        value,
                        inner,
                        wanted(shape.and_then(|shape| shape.additional.as_deref())),
                    )?,
                )
            }
            Some([item]) => (None, self.node(item, inner, of_items)?),
            _ => (None, self.present(repeated, inner, of_items)?),
        };
        let form = Form::List { key, item: item.into(), repetition: inner.repetition };
        Ok(Node { level: at.definition, leaves: first..self.leaves, target, form })
    }
}

/// How far one column has been read.
#[derive(Clone, Copy, Default)]
struct Cursor {
    level: usize,
    value: usize,
    /// A hash of this column's values in the current row.
    digest: u64,
}

struct Assembly<'c> {
    columns: &'c [Column],
    cursors: Vec<Cursor>,
    scratch: Vec<u8>,
    /// Why the row in hand cannot be converted.
    fault: Option<String>,
    /// True if some column had fewer values than its levels announced.
    is_damaged: bool,
}

impl Assembly<'_> {
    /// Whether the next value of `node` is null at `level`. If so, the value is skipped.
    #[inline]
    fn lacks(&mut self, node: &Node, level: i16) -> bool {
        let first = node.leaves.start;
        let found = self.columns[first]
            .definitions
            .get(self.cursors[first].level)
            .copied()
            .filter(|found| *found < level);
        for cursor in self.cursors[node.leaves.clone()].iter_mut().filter(|_| found.is_some()) {
            cursor.level += 1;
            cursor.digest = xxh3_64_with_seed(&found.unwrap_or(0).to_le_bytes(), cursor.digest);
        }
        found.is_some()
    }

    /// Appends the next value of `node`. Gives false if that is to be left out of its object.
    fn write(&mut self, node: &Node, out: &mut Vec<u8>) -> bool {
        if self.lacks(node, node.level) {
            return node.target.keeps_null().then(|| out.extend_from_slice(b"null")).is_some();
        }
        let (first, start) = (node.leaves.start, out.len());
        match &node.form {
            Form::Leaf(meaning, column) => {
                return self.write_leaf((first, *meaning, column), &node.target, out);
            }
            Form::Struct(members) => {
                out.push(b'{');
                for (label, member) in members {
                    let start = out.len();
                    out.extend_from_slice(label);
                    if self.write(member, out) { out.push(b',') } else { out.truncate(start) }
                }
            }
            Form::List { key, item, repetition } => {
                out.push(if key.is_some() { b'{' } else { b'[' });
                let mut has_item = !self.lacks(node, node.level + 1);
                while has_item {
                    if let Some(key) = key {
                        (!self.write(key, out)).then(|| out.extend_from_slice(b"\"\""));
                        out.push(b':');
                    }
                    (!self.write(item, out)).then(|| out.extend_from_slice(b"null"));
                    out.push(b',');
                    has_item = self.columns[first].repetitions.get(self.cursors[first].level)
                        == Some(repetition);
                }
            }
        }
        out.pop_if(|last| *last == b',');
        out.push(if out[start] == b'{' { b'}' } else { b']' });
        true
    }

    #[inline]
    fn write_leaf(
        &mut self,
        (leaf, meaning, column): (usize, Meaning, &str),
        target: &Target,
        out: &mut Vec<u8>,
    ) -> bool {
        let cursor = &mut self.cursors[leaf];
        let value = self.columns[leaf].values.get(cursor.value);
        (cursor.level, cursor.value, self.is_damaged) =
            (cursor.level + 1, cursor.value + 1, self.is_damaged || value.is_none());
        let Some(value) = value else { return false };
        self.scratch.clear();
        let decoded = meaning.write(&mut self.scratch, value);
        cursor.digest = xxh3_64_with_seed(&self.scratch, cursor.digest);
        let fault = match decoded {
            Ok(()) if self.scratch == b"null" => {
                return target.keeps_null().then(|| out.extend_from_slice(b"null")).is_some();
            }
            Ok(()) => match target.write_json(out, &self.scratch) {
                Ok(()) => return true,
                Err(why) => {
                    misfit(column, String::from_utf8_lossy(&self.scratch).trim_matches('"'), &why)
                }
            },
            Err(why) => misfit(column, &value.to_string(), why),
        };
        self.fault.get_or_insert(fault);
        false
    }
}

impl Plan {
    pub fn new(schema: &Type, source: Source) -> Result<Plan> {
        let fields = if schema.is_group() { schema.get_fields() } else { &[] };
        if fields.is_empty() || fields.iter().any(|field| field.name().is_empty()) {
            return Err(source.error("the file has no columns, or one without a name"));
        }
        let columns =
            source.columns(&Vec::from_iter(fields.iter().map(|field| field.name().into())))?;
        let mut planner = Planner { source: &source, column: String::new(), leaves: 0 };
        let node = |(field, place): (&std::sync::Arc<Type>, &json::Pointer)| {
            planner.column = field.name().into();
            let shape = source.typing.shape.locate(place).map(|(shape, _)| shape);
            planner.node(field, Levels::default(), (shape, source.target(place)))
        };
        let fields =
            fields.iter().zip(columns.places.iter().flatten()).map(node).collect::<Result<_>>()?;
        Ok(Plan { fields, template: columns.template, source })
    }

    /// Adds to `block` as many documents as it has lines.
    pub fn assemble(&self, columns: &[Column], mut block: Block) -> Result<Block> {
        let cursors = vec![Cursor::default(); columns.len()];
        let mut assembly =
            Assembly { columns, cursors, scratch: Vec::new(), fault: None, is_damaged: false };
        for line in 0..block.lines {
            let start = block.text.len();
            self.template
                .write(&mut block.text, &mut |index, out| assembly.write(&self.fields[index], out));
            if let Some(reason) = assembly.fault.take() {
                let rest = block.text[start..].to_vec();
                Unreadable::replace(&mut block, start, reason, &rest);
            }
            let digests =
                assembly.cursors.iter_mut().map(|cursor| std::mem::take(&mut cursor.digest));
            block.end_record(
                start,
                line,
                digests.fold(0, |all, own| xxh3_64_with_seed(&own.to_le_bytes(), all)),
            );
        }
        let is_used_up = |(cursor, column): (&Cursor, &Column)| cursor.value == column.values.len();
        match assembly.is_damaged || !assembly.cursors.iter().zip(columns).all(is_used_up) {
            true => Err(damaged(&self.source, "its columns do not agree")),
            false => Ok(block),
        }
    }
}
