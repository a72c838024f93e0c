//! A collection's schemas, key and projections.

use std::collections::BTreeMap;

use flowc_runtime::json::{Pointer, Types};
use flowc_runtime::schema::{Keyword, Schema, Shape, Strategy};
use flowc_runtime::spec::{Field, KeyField};

use super::files::Files;
use super::inspect::inspect;
use super::load::is_token;
use super::schemas::{self, BuiltSchema};
use super::yaml::Node;
use crate::diagnostic::{Diagnostic, Report, Span};

#[derive(Clone)]
pub struct Definition {
    pub name: String,
    /// Where its name is defined, or else where it is first read.
    pub span: Span,
    /// True if the catalog reads the collection but does not define it.
    pub remote: bool,
    pub is_view: bool,
    pub read: BuiltSchema,
    pub write: Option<BuiltSchema>,
    pub key: Vec<KeyField>,
    /// Every field name that a parameter can use, with its location.
    pub projections: BTreeMap<String, Pointer>,
    pub partitions: Vec<String>,
}

pub const PUBLISHED_AT: &[&str] = &["_meta", "uuid", "date-time"];
pub const TRUNCATED: &[&str] = &["_meta", "flow_truncated"];
pub const OP: &[&str] = &["_meta", "op"];

/// A non-empty pointer with no empty part.
pub fn parse_pointer(text: &str, span: &Span) -> Result<Pointer, Diagnostic> {
    Pointer::parse(text)
        .filter(|pointer| !text.is_empty() && pointer.0.iter().all(|token| !token.is_empty()))
        .ok_or_else(|| {
            Diagnostic::error(format!("`{text}` is not a JSON pointer"))
                .at(span)
                .help("write it as `/field` or `/parent/child`")
        })
}

pub fn pointer_at(node: &Node) -> Result<Pointer, Diagnostic> {
    parse_pointer(&node.parse::<String>()?, &node.span())
}

pub fn field_name(pointer: &Pointer) -> String {
    pointer.to_string().split_off(pointer.0.len().min(1))
}

impl Definition {
    /// The name by which flowc's own lambdas read the whole document.
    pub const WHOLE: &str = "flowc_whole";

    pub fn parse(
        name: &str,
        node: &Node,
        files: &mut Files,
        report: &mut Report,
    ) -> Option<Definition> {
        let fields = [
            "delete",
            "derive",
            "expectPubId",
            "journals",
            "key",
            "projections",
            "readSchema",
            "reset",
            "schema",
            "writeSchema",
        ];
        node.allow(&fields, report);
        node.get("journals").iter().for_each(|journals| journals.allow(&["fragments"], report));
        let (read, write) =
            match (node.get("schema"), node.get("writeSchema"), node.get("readSchema")) {
                (Some(both), None, None) => (schemas::build(files, &both, None, report)?, None),
                (None, Some(write), Some(read)) => {
                    let built = schemas::build(files, &write, None, report)?;
                    (schemas::build(files, &read, Some(&write), report)?, Some(built))
                }
                _ => {
                    let message = format!(
                        "`{name}` needs either `schema`, or both `writeSchema` and `readSchema`"
                    );
                    report.add(Diagnostic::error(message).at(&node.key_span()));
                    return None;
                }
            };
        let mut definition = Definition::new(name, node.key_span(), read, write);
        let key = report.ok(node.require("key")).map(|key| key.items(report)).unwrap_or_default();
        if node.value()["key"].as_array().is_some_and(Vec::is_empty) {
            report
                .add(Diagnostic::error("the key needs at least one pointer").at(&node.key_span()));
        }
        for part in &key {
            let pointer = pointer_at(part)
                .and_then(|pointer| definition.check_key(&pointer, &part.span()).map(|()| pointer));
            report.ok(pointer).into_iter().for_each(|pointer| definition.add_key(pointer));
        }
        definition.write.iter().for_each(|write| inspect(write, report));
        // A read schema that is only `flow://inferred-schema` says nothing, not even "object".
        if !(definition.read.open && definition.read.shape.types == Types::ANY) {
            inspect(&definition.read, report);
        }
        for (field, projection) in node.entries_of("projections", report) {
            let added = definition.add_projection(field, &projection, report);
            report.ok(added);
        }
        Some(definition)
    }

    /// A source that the catalog does not define: any object, with updates that merge.
    pub fn remote(name: &str, span: &Span) -> Definition {
        let merge = Strategy::Merge { key: Default::default(), delete: false };
        let schema =
            Schema { nodes: vec![vec![Keyword::Type(Types::OBJECT), Keyword::Reduce(merge)]] };
        let read = BuiltSchema {
            shape: Shape::infer(&schema),
            schema,
            spans: vec![span.clone()],
            locations: Vec::new(),
            anchors: BTreeMap::new(),
            open: true,
        };
        Definition { remote: true, ..Definition::new(name, span.clone(), read, None) }
    }

    /// Stands in for a collection whose schema has an error, so that its readers can be checked.
    pub fn broken(name: &str, span: &Span) -> Definition {
        let mut definition = Definition::remote(name, span);
        definition.add_key(Pointer::of(&["key"]));
        definition
    }

    /// Makes the key of a remote table a required number or string, since nothing else says what it is.
    pub fn require_key(&mut self) {
        let nodes = &mut self.read.schema.nodes;
        for part in &self.key {
            let mut parent = Schema::ROOT;
            for token in &part.field.pointer.0 {
                let member = Keyword::Properties {
                    named: [(token.clone(), nodes.len())].into(),
                    patterns: Vec::new(),
                    additional: None,
                };
                let both = nodes.len() + 1;
                nodes[parent].push(Keyword::AllOf(vec![both]));
                parent = nodes.len();
                nodes.extend([
                    Vec::new(),
                    vec![
                        Keyword::Type(Types::OBJECT),
                        Keyword::Required(vec![token.clone()]),
                        member,
                    ],
                ]);
            }
            nodes[parent].push(Keyword::Type(Types::NUMBER | Types::STRING));
        }
        self.read.spans.resize(nodes.len(), self.span.clone());
        self.read.shape = Shape::infer(&self.read.schema);
    }

    pub fn new(
        name: &str,
        span: Span,
        read: BuiltSchema,
        write: Option<BuiltSchema>,
    ) -> Definition {
        let mut projections = BTreeMap::from([
            ("flow_document".to_owned(), Pointer::default()),
            ("flow_published_at".to_owned(), Pointer::of(PUBLISHED_AT)),
            (field_name(&Pointer::of(TRUNCATED)), Pointer::of(TRUNCATED)),
        ]);
        declare(&read.shape, &Pointer::default(), &mut projections);
        Definition {
            name: name.to_owned(),
            span,
            remote: false,
            is_view: false,
            read,
            write,
            key: Vec::new(),
            projections,
            partitions: Vec::new(),
        }
    }

    pub fn written(&self) -> &BuiltSchema {
        self.write.as_ref().unwrap_or(&self.read)
    }

    pub fn field(&self, pointer: Pointer) -> Field {
        Field {
            default: self.read.shape.locate(&pointer).and_then(|(shape, _)| shape.default.clone()),
            pointer,
        }
    }

    pub fn add_key(&mut self, pointer: Pointer) {
        let located = self.read.shape.locate(&pointer).or(self.written().shape.locate(&pointer));
        let (nullable, required) = located.map_or((false, self.remote), |(shape, required)| {
            (shape.types.overlaps(Types::NULL), required)
        });
        self.projections.insert(field_name(&pointer), pointer.clone());
        self.key.push(KeyField { field: self.field(pointer), required, nullable });
    }

    pub fn undeclared(&self, what: &str, pointer: &Pointer, span: &Span) -> Diagnostic {
        Diagnostic::error(format!(
            "the schema of `{}` does not declare the {what} `{pointer}`",
            self.name
        ))
        .at(span)
        .help("add it to the schema's `properties`")
        .suggest(&pointer.to_string(), self.projections.values().map(Pointer::to_string))
    }

    /// The type of a key, a shuffle key or a partition, without null. `None` if the schema is open
    /// there.
    pub fn scalar_type(
        &self,
        schema: &BuiltSchema,
        what: &str,
        pointer: &Pointer,
        span: &Span,
    ) -> Result<Option<Types>, Diagnostic> {
        let Some((shape, _)) = schema.shape.locate(pointer).filter(|_| !self.remote) else {
            return if schema.open { Ok(None) } else { Err(self.undeclared(what, pointer, span)) };
        };
        let types = shape.types - Types::NULL;
        if ![Types::BOOLEAN, Types::INTEGER, Types::NUMBER, Types::STRING].contains(&types) {
            let message =
                format!("the {what} `{pointer}` may be {}, but must have one type", shape.types);
            return Err(Diagnostic::error(message)
                .at(span)
                .help("declare it as a boolean, an integer, a number or a string"));
        }
        Ok(Some(types))
    }

    fn check_key(&self, pointer: &Pointer, span: &Span) -> Result<(), Diagnostic> {
        let [written, read] = [self.written(), &self.read]
            .map(|schema| self.scalar_type(schema, "key", pointer, span));
        if let (Some(written), Some(read)) = (written?, read?)
            && written != read
        {
            return Err(Diagnostic::error(format!(
                "the key `{pointer}` is written as {written}, but read as {read}"
            ))
            .at(span));
        }
        let mut strategies = self
            .written()
            .shape
            .locate(pointer)
            .into_iter()
            .flat_map(|(shape, _)| &shape.strategies);
        match strategies.find(|strategy| !matches!(strategy, Strategy::LastWriteWins { .. })) {
            Some(strategy) => Err(Diagnostic::error(format!(
                "the key `{pointer}` cannot be reduced by `{strategy}`"
            ))
            .at(span)),
            None => Ok(()),
        }
    }

    fn add_projection(
        &mut self,
        field: String,
        node: &Node,
        report: &mut Report,
    ) -> Result<(), Diagnostic> {
        let location = if node.value().is_string() {
            node.clone()
        } else {
            node.allow(&["location", "partition"], report);
            node.require("location")?
        };
        let pointer =
            if location.value() == "" { Pointer::default() } else { pointer_at(&location)? };
        let is_special = pointer.is(PUBLISHED_AT) || pointer.is(TRUNCATED);
        // As in Estuary, `additionalProperties` or a pattern is enough to declare a location.
        let is_declared = self.read.shape.locate(&pointer).is_some()
            || Shape::applied_at(&self.read.schema, &pointer)
                .is_some_and(|shape| shape.types != Types::NONE);
        if !is_special && !self.read.open && !is_declared {
            return Err(self.undeclared("location", &pointer, &location.span()));
        }
        if let Some(own) =
            self.projections.get(&field).filter(|own| field_name(own) == field && **own != pointer)
        {
            return Err(Diagnostic::error(format!("`{field}` is already the name of `{own}`"))
                .at(&node.key_span()));
        }
        if node.optional("partition", report) == Some(true) {
            self.scalar_type(&self.read, "partition", &pointer, &location.span())?;
            if !is_token(&field) {
                return Err(Diagnostic::error(format!("{field:?} is not a valid partition name"))
                    .at(&node.key_span()));
            }
            self.partitions.push(field.clone());
        }
        // The root and the publication time lose their default names once the user has given them
        // another.
        self.projections.retain(|name, own| {
            !(*own == pointer && matches!(name.as_str(), "flow_document" | "flow_published_at"))
        });
        self.projections.insert(field, pointer);
        Ok(())
    }
}

fn declare(shape: &Shape, at: &Pointer, projections: &mut BTreeMap<String, Pointer>) {
    let properties =
        shape.properties.iter().map(|(name, property)| (at.child(name), &property.shape));
    for (pointer, child) in properties
        .chain(shape.tuple.iter().enumerate().map(|(index, item)| (at.child(index), item)))
    {
        declare(child, &pointer, projections);
        projections.insert(field_name(&pointer), pointer);
    }
}
