//! A first pass over YAML. `serde_yaml` keeps no positions, and would expand every alias.

use std::collections::BTreeMap;
use std::ops::Range;

use flowc_runtime::json::Pointer;
use saphyr_parser::{Event, Marker, Parser};

use crate::diagnostic::{Diagnostic, Span};

const MAX_DEPTH: usize = 100;
const MAX_EXPANSION_MIB: usize = 64;
/// About what a value takes in memory, besides its text.
const VALUE_BYTES: usize = 128;

/// For each value, its byte range and that of its key, if it has one.
pub type Places = BTreeMap<Pointer, (Range<usize>, Option<Range<usize>>)>;

enum Next {
    Item(usize),
    Key,
    ValueOf(String, Range<usize>),
}

/// A list or a map that has not ended.
struct Open {
    pointer: Pointer,
    next: Next,
    anchor: usize,
    /// The document's estimated size when this list or map began.
    start: usize,
}

/// Fails only for a document that is past a limit. Other faults are left to `serde_yaml`.
pub fn outline(file: usize, text: &str) -> Result<Places, Diagnostic> {
    let characters: Vec<usize> = text.char_indices().map(|(at, _)| at).collect();
    let breaks = text.chars().zip(1..).filter(|(c, _)| *c == '\n').map(|(_, next)| next);
    let lines: Vec<usize> = [0].into_iter().chain(breaks).collect();
    let offset = |marker: Marker| {
        let line = lines.get(marker.line().saturating_sub(1));
        line.and_then(|line| characters.get(line + marker.col())).copied().unwrap_or(text.len())
    };
    let too_deep = |range| {
        Diagnostic::error(format!("this is nested deeper than the limit of {MAX_DEPTH} levels"))
            .at(&Span { file, range })
    };

    let (mut places, mut open) = (Places::new(), Vec::<Open>::new());
    let (mut size, mut expansion, mut anchored) = (0, 0, BTreeMap::new());
    for parsed in Parser::new_from_str(text) {
        let (event, span) = match parsed {
            Ok(parsed) => parsed,
            Err(error) if error.info().contains("recursion") => {
                return Err(too_deep(offset(*error.marker())..0));
            }
            Err(_) => break,
        };
        let (range, start) = (offset(span.start)..offset(span.end), size);
        let opens = match &event {
            Event::SequenceStart(anchor, _) => Some((Next::Item(0), *anchor)),
            Event::MappingStart(anchor, _) => Some((Next::Key, *anchor)),
            Event::Scalar(scalar, _, anchor, _) => {
                size += scalar.len();
                anchored.insert(*anchor, VALUE_BYTES + scalar.len());
                None
            }
            Event::Alias(anchor) => {
                let copied = anchored.get(anchor).copied().unwrap_or(0);
                (size, expansion) = (size + copied, expansion + copied);
                None
            }
            Event::SequenceEnd | Event::MappingEnd => {
                anchored.extend(open.pop().map(|ended| (ended.anchor, size - ended.start)));
                continue;
            }
            Event::StreamEnd => break,
            _ => continue,
        };
        size += VALUE_BYTES;
        if expansion > MAX_EXPANSION_MIB << 20 {
            let error = Diagnostic::error(format!(
                "aliases expand this file past the limit of {MAX_EXPANSION_MIB} MiB"
            ));
            return Err(error
                .at(&Span { file, range })
                .help("share a large schema by `$ref` instead"));
        }
        let pointer = match open.last_mut() {
            None => {
                places.insert(Pointer::default(), (range.clone(), None));
                Pointer::default()
            }
            Some(parent) => parent.place(&event, &range, &mut places),
        };
        open.extend(opens.map(|(next, anchor)| Open { pointer, next, anchor, start }));
        if open.len() > MAX_DEPTH {
            return Err(too_deep(range));
        }
    }
    Ok(places)
}

impl Open {
    /// Records the position of the next item or member, and returns its pointer.
    fn place(&mut self, event: &Event, range: &Range<usize>, places: &mut Places) -> Pointer {
        let (token, key) = match std::mem::replace(&mut self.next, Next::Key) {
            Next::Item(index) => {
                self.next = Next::Item(index + 1);
                (index.to_string(), None)
            }
            Next::ValueOf(name, key) => (name, Some(key)),
            Next::Key => {
                let name = if let Event::Scalar(name, ..) = event { name.as_ref() } else { "" };
                self.next = Next::ValueOf(name.to_owned(), range.clone());
                return self.pointer.clone();
            }
        };
        let pointer = self.pointer.child(token);
        places.insert(pointer.clone(), (range.clone(), key));
        pointer
    }
}
