//! YAML documents, with the position of every value.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use flowc_runtime::json::Pointer;
use saphyr_parser::{Event, Marker, Parser};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::diagnostic::{Diagnostic, Report, Span};

struct Document {
    file: usize,
    root: Value,
    /// Where each value starts, and where the key before it does.
    places: BTreeMap<Pointer, (Range<usize>, Option<Range<usize>>)>,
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
            // Neither can be seen in an editor, and the parser may stumble only lines later.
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
        let yaml = serde_yaml::from_str::<serde_yaml::Value>(text)
            .and_then(|mut yaml| yaml.apply_merge().map(|()| yaml));
        let yaml = yaml.map_err(|error| {
            invalid(&error, error.location().map_or(0, |location| location.index()))
        })?;
        let root = serde_json::to_value(yaml).map_err(|error| invalid(&error, 0))?;
        Ok(Node {
            document: Rc::new(Document { file, root, places: places(text) }),
            pointer: Pointer::default(),
        })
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

enum Open {
    List(usize),
    /// Holds the key whose value comes next.
    Map(Option<(String, Range<usize>)>),
}

/// `serde_yaml` keeps no positions, so a second parser finds them.
fn places(text: &str) -> BTreeMap<Pointer, (Range<usize>, Option<Range<usize>>)> {
    let characters: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
    let lines: Vec<usize> = [0]
        .into_iter()
        .chain(text.chars().zip(1..).filter(|(c, _)| *c == '\n').map(|(_, next)| next))
        .collect();
    let offset = |marker: Marker| {
        let line = lines.get(marker.line().saturating_sub(1));
        line.and_then(|line| characters.get(line + marker.col())).copied().unwrap_or(text.len())
    };
    let mut places = BTreeMap::new();
    let mut open: Vec<(Pointer, Open)> = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let range = offset(span.start)..offset(span.end);
        let opens = match &event {
            Event::SequenceStart(..) => Some(Open::List(0)),
            Event::MappingStart(..) => Some(Open::Map(None)),
            Event::Scalar(..) | Event::Alias(_) => None,
            Event::StreamEnd => break,
            Event::SequenceEnd | Event::MappingEnd => {
                open.pop();
                continue;
            }
            _ => continue,
        };
        let (pointer, key) = match open.last_mut() {
            None => (Pointer::default(), None),
            Some((parent, Open::List(next))) => {
                (parent.child(std::mem::replace(next, *next + 1)), None)
            }
            Some((parent, Open::Map(pending))) => match pending.take() {
                Some((name, key)) => (parent.child(name), Some(key)),
                None => {
                    *pending = Some((
                        if let Event::Scalar(name, ..) = &event {
                            name.to_string()
                        } else {
                            String::new()
                        },
                        range,
                    ));
                    continue;
                }
            },
        };
        places.insert(pointer.clone(), (range, key));
        open.extend(opens.map(|opens| (pointer, opens)));
    }
    places
}
