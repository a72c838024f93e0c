//! The parsers, taken from their own files, so that they need not be public to be fuzzed.

// Only a part of each module is used here.
#![allow(dead_code, unused_imports)]

#[path = "../../runtime/src/state/block.rs"]
mod block;
#[path = "../../runtime/src/semantics/clock.rs"]
mod clock;
#[path = "../../runtime/src/json/mod.rs"]
mod json;
#[path = "../../runtime/src/input/place.rs"]
mod place;
#[path = "../../compiler/src/sql/mod.rs"]
mod sql;
mod input {
    pub(crate) use crate::place;
}
mod semantics {
    pub(crate) use crate::clock;
}

use block::{BlockReader, BlockWriter, Record};
use json::{Scanner, Types, text};

/// Tokens come in order and can be cut out of the text, and no statement makes the parser panic.
pub fn check_sql(text: &str) {
    let mut end = 0;
    for token in sql::tokenize(text) {
        assert!(end <= token.range.start && !text[token.range.clone()].is_empty());
        end = token.range.end;
    }
    for range in sql::split(text).unwrap_or_else(|rest| vec![rest]) {
        drop(sql::parse(&text[range]));
    }
}

/// The quick paths may decline any text. What they accept, they read as `serde_json` does.
pub fn check_json(input: &[u8]) {
    let expected = |text: &[u8]| json::parse(text).map(|value| json::to_text(&value)).ok();
    for types in [Types::ANY, Types::INTEGER, Types::NUMBER, Types::STRING] {
        let Some(scanned) = Scanner::new(input).value(types) else { continue };
        assert_eq!(expected(scanned).as_deref(), Some(scanned));
        assert!(types.overlaps(Types::of(&json::to_value(scanned))));
        assert_eq!(text::value_len(scanned), scanned.len());
    }
    let mut canonical = Vec::new();
    if let Some(rest) = json::canonicalize(input, &mut canonical)
        && Scanner::new(&canonical).any() == Some(&canonical)
    {
        assert_eq!(expected(&input[..input.len() - rest.len()]), Some(canonical));
    }
}

/// Any bytes give records or an error, and records come back from a block as they went in.
pub fn check_blocks(input: &[u8]) {
    drop(rewrite(input));
    let stored = zstd::encode_all(input, 1).expect("a vector takes any bytes");
    if let Ok(once) = rewrite(&stored) {
        assert_eq!(rewrite(&once.1).ok(), Some(once));
    }
}

/// The records of a block in words, and a new block that has them.
fn rewrite(stored: &[u8]) -> std::io::Result<(Vec<String>, Vec<u8>)> {
    let (mut reader, mut writer, mut records) =
        (BlockReader::default(), BlockWriter::default(), Vec::new());
    reader.load(stored)?;
    while let Some(record) = reader.next()? {
        writer.add_record(&record);
        records.push(match record {
            Record::Document(line, stamp, place) => format!(
                "{line:?} {stamp:?} {place:?} {:?} {}",
                block::collection_of(line),
                block::document_of(line)
            ),
            Record::Mark(mark) => format!("{} {:?} {:?}", mark.commit, mark.now, mark.floor),
        });
    }
    Ok((records, writer.finish()?))
}
