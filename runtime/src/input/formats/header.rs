//! Works out from the start of a CSV file how it is written: its delimiter, its header, its dates
//! and its numbers.

use super::cell::{Spelling, Target};
use super::times::Moment;
use super::{Source, listed, numbers};
use crate::error::{Result, counted};
use crate::json::Format;
use crate::run::flags::DecimalMark;

/// The header must be within this many rows of the start.
const HEADER_ROWS: usize = 30;

pub struct Header {
    pub delimiter: u8,
    pub names: Vec<String>,
    /// Where in the sample it starts and ends.
    pub span: std::ops::Range<usize>,
    /// True if the row has a space after each delimiter, as someone would type it.
    pub is_padded: bool,
}

struct Row {
    cells: Vec<String>,
    span: std::ops::Range<usize>,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }
}

pub fn reader(text: &[u8], delimiter: u8) -> ::csv::Reader<&[u8]> {
    ::csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text)
}

/// The rows of `text` that are not empty.
fn rows(text: &[u8], delimiter: u8) -> impl Iterator<Item = Row> {
    let (mut reader, mut record) = (reader(text, delimiter), ::csv::ByteRecord::new());
    let next = move || {
        let start = reader.position().byte() as usize;
        reader.read_byte_record(&mut record).ok().filter(|is_read| *is_read)?;
        let cells = record.iter().map(|cell| String::from_utf8_lossy(cell).into_owned()).collect();
        Some(Row { cells, span: start..reader.position().byte() as usize })
    };
    std::iter::from_fn(next).filter(|row| row.filled() > 0)
}

/// The first of the items that score highest.
fn best<T, S: Ord>(items: impl Iterator<Item = T>, score: impl Fn(&T) -> S) -> Option<T> {
    items.min_by_key(|item| std::cmp::Reverse(score(item)))
}

impl Header {
    /// Finds the header in `sample`, which must be whole rows. `usual` is the delimiter that the
    /// file's format suggests.
    pub fn find(sample: &[u8], usual: u8, source: &Source) -> Result<Header> {
        if let Some(kind) = crate::input::line::binary_kind(sample) {
            return Err(source.error(kind));
        } else if let [b'{' | b'[', b'"' | b'{' | b'\r' | b'\n', ..] = sample {
            return Err(source.error("this is JSON, and not CSV").hint("give --input-format json"));
        }
        let readings = [usual, b',', b';', b'\t', b'|'].map(|delimiter| {
            (delimiter, Vec::from_iter(rows(sample, delimiter).take(HEADER_ROWS)))
        });
        let typing = &source.typing;
        let found = match typing.fields().next() {
            // The header is the row that names the most fields.
            Some(_) => {
                let named = |row: &Row| {
                    row.cells.iter().filter(|cell| typing.locate(cell.trim()).is_some()).count()
                };
                let all = readings.iter().flat_map(|(delimiter, rows)| {
                    (0..rows.len()).map(move |at| (*delimiter, rows, at))
                });
                best(all, |(_, rows, at)| (named(&rows[*at]), rows[*at].cells.len()))
                    .filter(|(_, rows, at)| named(&rows[*at]) > 0)
            }
            // Without fields, it is the first full row, by the delimiter that gives the most rows its width.
            None => {
                let first_full = |rows: &[Row]| {
                    let width = |row: &Row| row.filled() + usize::from(row.cells[0].is_empty());
                    let most = rows.iter().map(Row::filled).max()?;
                    rows.iter().position(|row| width(row) >= most)
                };
                let all = readings
                    .iter()
                    .filter_map(|(delimiter, rows)| Some((*delimiter, rows, first_full(rows)?)));
                let is_value =
                    |cell: &str| numbers::is_plain(cell) || Moment::read(cell, None).is_ok();
                let regular = best(all, |(_, rows, at)| {
                    let width = rows[*at].cells.len();
                    (
                        rows[*at..]
                            .iter()
                            .filter(|row| width > 1 && row.cells.len() == width)
                            .count(),
                        width,
                    )
                });
                regular.filter(|(_, rows, at)| !is_value(rows[*at].cells[0].trim()))
            }
        };
        let Some((delimiter, rows, at)) = found else {
            let hint = match typing.fields().next() {
                Some(_) => format!(
                    "start it with a row that names fields of `{}`: {}",
                    typing.collection,
                    listed(typing.fields())
                ),
                None => "start it with a row that names its columns".into(),
            };
            let cause = if readings[0].1.is_empty() {
                "the file is empty"
            } else {
                "the file has no header"
            };
            return Err(source.error(cause).hint(hint));
        };

        let Row { cells, span } = &rows[at];
        if std::str::from_utf8(&sample[span.clone()]).is_err() {
            return Err(source
                .error("the header is not UTF-8")
                .hint("save the file as \"CSV UTF-8\""));
        }
        // Excel takes a first line of `sep=;` for the delimiter.
        if let count @ 1.. =
            rows[..at].iter().filter(|row| !row.cells[0].starts_with("sep=")).count()
        {
            source.warn(format_args!("skipped {} above the header", counted(count, "row")));
        }
        Ok(Header {
            delimiter,
            names: cells.iter().map(|name| name.trim().into()).collect(),
            span: span.clone(),
            is_padded: cells.len() > 1 && cells[1..].iter().all(|name| name.starts_with(' ')),
        })
    }

    /// What the flags leave open is taken from the `sample`, if that shows it one way only.
    pub fn spelling(&self, sample: &[u8], targets: &[Option<Target>], source: &Source) -> Spelling {
        let rows = Vec::from_iter(rows(&sample[self.span.end..], self.delimiter));
        let (mut orders, mut marks, mut untyped) = (Vec::new(), Vec::new(), Vec::new());
        let guesses = source.typing.guesses;
        for (index, (name, target)) in self.names.iter().zip(targets).enumerate() {
            let cells = rows.iter().filter_map(|row| row.cells.get(index)).map(|cell| cell.trim());
            let mut cells = cells.filter(|cell| !cell.is_empty());
            let Some(target) = target else {
                if cells.next().is_some() {
                    source
                        .warn(format_args!("column {} has no name, so it is left out", index + 1));
                }
                continue;
            };
            let is_number = |cell| {
                [DecimalMark::Point, DecimalMark::Comma]
                    .iter()
                    .any(|mark| numbers::with_mark(cell, *mark).is_some())
            };
            if target.is_numeric() || guesses && cells.clone().all(is_number) {
                marks.extend(cells.filter_map(numbers::mark_shown));
            } else if target.is_dated() || guesses {
                let cells = cells.filter(|cell| !Format::DateTime.accepts(cell.as_bytes()));
                orders.extend(cells.clone().filter_map(Moment::order_shown));
                let mut times = cells.filter_map(|cell| Moment::read(cell, None).ok()?.time);
                if target.format == Some(Format::DateTime)
                    && times.any(|time| time.offset.is_none())
                {
                    source.warn(format_args!(
                        "the times of `{name}` have no offset, so they count as UTC"
                    ));
                }
            } else if !target.is_typed() && target.format.is_none() && !name.starts_with("_meta") {
                untyped.push(name);
            }
        }
        if !untyped.is_empty() {
            source.warn(format_args!(
                "the schema gives no type to {}, so each cell there is a string; `flowc discover` writes types",
                listed(untyped)
            ));
        }
        orders.dedup();
        marks.dedup();
        Spelling {
            date_order: source.spelling.date_order.or(orders.pop().filter(|_| orders.is_empty())),
            decimal_mark: source.spelling.decimal_mark.or(marks.pop().filter(|_| marks.is_empty())),
            is_point_usual: self.delimiter != b';',
            guesses,
        }
    }
}
