//! YAML documents, with the position of every value.

use std::ops::Range;
use std::rc::Rc;

use flowc_runtime::json::Pointer;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::outline::{Places, outline};
use crate::diagnostic::{Diagnostic, Report, Span};

struct Document {
    file: usize,
    root: Value,
    /// For each value, its byte range and that of its key, if it has one.
    places: Places,
}

/// A value in a document.
#[derive(Clone)]
pub struct Node {
    document: Rc<Document>,
    pub pointer: Pointer,
}

impl Node {
    pub fn parse_file(file: usize, text: &str) -> Result<Node, Diagnostic> {
        let invalid = |cause: &dyn std::fmt::Display, at: usize| {
            let cause = cause.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            let error = Diagnostic::error(format!("invalid YAML: {cause}"))
                .at(&Span { file, range: at..at + 1 });
            // These characters are invisible in an editor, and the parser may fail only lines
            // later.
            match text.lines().position(|line| line.contains('\u{a0}')) {
                _ if text.as_bytes().get(at) == Some(&b'\t') => {
                    error.help("indent with spaces, not tabs")
                }
                Some(line) => error.help(format!(
                    "line {} has a no-break space, which YAML does not take for a space",
                    line + 1
                )),
                None => error,
            }
        };
        let places = outline(file, text)?;
        let yaml = serde_yaml::from_str::<serde_yaml::Value>(text)
            .and_then(|mut yaml| yaml.apply_merge().map(|()| yaml));
        let yaml = yaml.map_err(|error| {
            invalid(&error, error.location().map_or(0, |location| location.index()))
        })?;
        let root = serde_json::to_value(yaml).map_err(|error| invalid(&error, 0))?;
        Ok(Node { document: Rc::new(Document { file, root, places }), pointer: Pointer::default() })
    }

    pub fn file(&self) -> usize {
        self.document.file
    }

    pub fn value(&self) -> &Value {
        self.pointer.get(&self.document.root).unwrap_or(&Value::Null)
    }

    /// The node at `pointer` from the root of the document.
    pub fn at(&self, pointer: Pointer) -> Node {
        Node { document: self.document.clone(), pointer }
    }

    /// The member `name`, unless it is missing or null.
    pub fn get(&self, name: &str) -> Option<Node> {
        self.value()
            .get(name)
            .filter(|value| !value.is_null())
            .map(|_| self.at(self.pointer.child(name)))
    }

    pub fn require(&self, name: &str) -> Result<Node, Diagnostic> {
        self.get(name)
            .ok_or_else(|| Diagnostic::error(format!("`{name}` is missing")).at(&self.key_span()))
    }

    /// A value that came from an alias or a merge has the place of the nearest one that did not.
    fn place(&self) -> (Range<usize>, Option<Range<usize>>) {
        let mut ancestors = (0..=self.pointer.0.len())
            .rev()
            .map(|length| Pointer(self.pointer.0[..length].to_vec()));
        ancestors
            .find_map(|pointer| self.document.places.get(&pointer).cloned())
            .unwrap_or_default()
    }

    pub fn span(&self) -> Span {
        Span { file: self.file(), range: self.place().0 }
    }

    pub fn key_span(&self) -> Span {
        let (value, key) = self.place();
        Span { file: self.file(), range: key.unwrap_or(value) }
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Diagnostic {
        Diagnostic::error(message).at(&self.span())
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Diagnostic> {
        T::deserialize(self.value()).map_err(|error| self.error(error))
    }

    /// The member `name` as a `T`, if it is there and is one.
    pub fn optional<T: DeserializeOwned>(&self, name: &str, report: &mut Report) -> Option<T> {
        self.get(name).and_then(|member| report.ok(member.parse()))
    }

    pub fn entries(&self, report: &mut Report) -> Vec<(String, Node)> {
        match self.value() {
            Value::Object(members) => members
                .keys()
                .map(|name| (name.clone(), self.at(self.pointer.child(name))))
                .collect(),
            other => {
                if !other.is_null() {
                    report.add(self.error("expected a map of names to values"));
                }
                Vec::new()
            }
        }
    }

    /// The entries of the member `name`, which may be left out.
    pub fn entries_of(&self, name: &str, report: &mut Report) -> Vec<(String, Node)> {
        self.get(name).map(|member| member.entries(report)).unwrap_or_default()
    }

    pub fn items(&self, report: &mut Report) -> Vec<Node> {
        let Value::Array(items) = self.value() else {
            report.add(self.error("expected a list"));
            return Vec::new();
        };
        (0..items.len()).map(|index| self.at(self.pointer.child(index))).collect()
    }

    /// The items of the member `name`, which may be left out.
    pub fn items_of(&self, name: &str, report: &mut Report) -> Vec<Node> {
        self.get(name).map(|member| member.items(report)).unwrap_or_default()
    }

    /// Reports each member that is not among `known`.
    pub fn allow(&self, known: &[&str], report: &mut Report) {
        for (name, member) in
            self.entries(report).into_iter().filter(|(name, _)| !known.contains(&name.as_str()))
        {
            let unknown =
                Diagnostic::error(format!("unknown field `{name}`")).at(&member.key_span());
            report.add(
                unknown
                    .help(format!("the fields here are {}", known.join(", ")))
                    .suggest(&name, known),
            );
        }
    }
}
