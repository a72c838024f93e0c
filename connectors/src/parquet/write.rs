//! Writes documents as Parquet, with a column for each top-level field.
//!
//! The documents are read twice. The first time finds for each column the type that holds all its
//! values exactly, so a field that the schema does not declare is not lost either.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::sync::Arc;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::json::{self, Format, Types, text};
use flowc_runtime::semantics::clock;
use flowc_runtime::spec::Collection;
use parquet::basic::{Compression, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{
    BoolType, ByteArrayType, DataType, DoubleType, FixedLenByteArrayType, Int32Type, Int64Type,
};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::Type;

/// A row group ends once its documents take this much as JSON.
const GROUP_BYTES: usize = 32 << 20;
const DECIMAL_DIGITS: usize = 38;
const TICKS_PER_DAY: i64 = 86_400 * clock::TICKS_PER_SECOND;

/// The types that a column may have. It takes the first that holds every value.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Boolean,
    Integer,
    Double,
    Decimal,
    Date,
    Timestamp,
    Text,
    Json,
}

struct Column {
    kinds: Vec<Kind>,
    /// The most digits that any value has before its point, and after it.
    digits: (usize, usize),
}

/// The contents of a JSON string, or the digits of a number.
fn plain(value: &[u8]) -> Cow<'_, [u8]> {
    if value[0] == b'"' { text::unescape(value).unwrap_or_default() } else { value.into() }
}

fn parsed<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

/// The digits of a decimal before its point, with any sign, and those after it.
fn decimal_parts(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (whole, rest) =
        text.split_at(text.iter().position(|byte| *byte == b'.').unwrap_or(text.len()));
    let fraction = rest.get(1..).unwrap_or_default();
    (parsed::<i128>(whole).is_some() && fraction.iter().all(u8::is_ascii_digit))
        .then_some((whole, fraction))
}

fn ticks_of_date(value: &[u8]) -> Option<i64> {
    clock::parse_rfc3339(&[&plain(value)[..], b"T00:00:00Z"].concat())
}

/// Parses a time as microseconds. `None` if it is more precise than that.
fn microseconds(value: &[u8]) -> Option<i64> {
    let text = plain(value);
    let digits = text.iter().skip(20).take_while(|byte| text[19] == b'.' && byte.is_ascii_digit());
    clock::parse_rfc3339(&text)
        .filter(|_| digits.skip(6).all(|digit| *digit == b'0'))
        .map(|ticks| ticks / 10)
}

impl Kind {
    fn holds(self, value: &[u8]) -> bool {
        match self {
            Kind::Boolean => matches!(value, b"true" | b"false"),
            Kind::Integer => parsed::<i64>(value).is_some(),
            Kind::Double => match parsed::<i128>(value) {
                Some(integer) => integer as f64 as i128 == integer,
                None => parsed(value).is_some_and(|number| !json::number::is_long(&number)),
            },
            Kind::Decimal => decimal_parts(&plain(value)).is_some(),
            Kind::Date => ticks_of_date(value).is_some(),
            Kind::Timestamp => microseconds(value).is_some(),
            Kind::Text => value[0] == b'"',
            Kind::Json => true,
        }
    }
}

impl Column {
    fn new(collection: &Collection, name: &str) -> Column {
        let declared = collection.shape().properties.get(name).map(|property| &property.shape);
        let (types, format) =
            declared.map_or((Types::ANY, None), |shape| (shape.types - Types::NULL, shape.format));
        let kinds: &[_] = match (types, format) {
            (Types::STRING, Some(Format::Number | Format::Integer)) => &[Kind::Decimal, Kind::Text],
            (Types::STRING, Some(Format::Date)) => &[Kind::Date, Kind::Text],
            (Types::STRING, Some(Format::DateTime)) => &[Kind::Timestamp, Kind::Text],
            (Types::BOOLEAN, _) => &[Kind::Boolean],
            (Types::INTEGER, _) => &[Kind::Integer, Kind::Decimal],
            (Types::NUMBER | Types::FRACTION, _) => &[Kind::Double, Kind::Decimal],
            (_, Some(Format::Number | Format::Integer)) => {
                &[Kind::Double, Kind::Decimal, Kind::Text]
            }
            _ if !types.overlaps(Types::SCALAR) => &[],
            _ => &[Kind::Text, Kind::Boolean, Kind::Integer, Kind::Double],
        };
        Column { kinds: kinds.into(), digits: (1, 0) }
    }

    fn observe(&mut self, value: &[u8]) {
        self.kinds.retain(|kind| kind.holds(value));
        if self.kinds.contains(&Kind::Decimal)
            && let Some((whole, fraction)) = decimal_parts(&plain(value))
        {
            self.digits = (
                self.digits.0.max(whole.iter().filter(|byte| byte.is_ascii_digit()).count()),
                self.digits.1.max(fraction.len()),
            );
            self.kinds.retain(|kind| {
                *kind != Kind::Decimal || self.digits.0 + self.digits.1 <= DECIMAL_DIGITS
            });
        }
    }

    fn kind(&self) -> Kind {
        self.kinds.first().copied().unwrap_or(Kind::Json)
    }

    fn declaration(&self, name: &str) -> Result<Type, ParquetError> {
        let of = |physical, logical| {
            Type::primitive_type_builder(name, physical)
                .with_repetition(Repetition::OPTIONAL)
                .with_logical_type(logical)
        };
        let (scale, precision) = (self.digits.1 as i32, DECIMAL_DIGITS as i32);
        let builder = match self.kind() {
            Kind::Boolean => of(Physical::BOOLEAN, None),
            Kind::Integer => of(Physical::INT64, None),
            Kind::Double => of(Physical::DOUBLE, None),
            Kind::Decimal => {
                of(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale, precision)))
                    .with_length(size_of::<i128>() as i32)
                    .with_precision(precision)
                    .with_scale(scale)
            }
            Kind::Date => of(Physical::INT32, Some(LogicalType::Date)),
            Kind::Timestamp => {
                of(Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MICROS)))
            }
            Kind::Text => of(Physical::BYTE_ARRAY, Some(LogicalType::String)),
            Kind::Json => of(Physical::BYTE_ARRAY, Some(LogicalType::Json)),
        };
        builder.build()
    }

    fn write(
        &self,
        to: &mut SerializedColumnWriter,
        cells: &[Option<&[u8]>],
    ) -> Result<usize, ParquetError> {
        fn typed<T: DataType>(
            to: &mut SerializedColumnWriter,
            cells: &[Option<&[u8]>],
            convert: impl Fn(&[u8]) -> Option<T::T>,
        ) -> Result<usize, ParquetError> {
            let values =
                cells.iter().flatten().map(|cell| convert(cell)).collect::<Option<Vec<_>>>();
            let values = values
                .ok_or_else(|| ParquetError::General("a value does not fit its column".into()))?;
            let levels = Vec::from_iter(cells.iter().map(|cell| i16::from(cell.is_some())));
            to.typed::<T>().write_batch(&values, Some(&levels), None)
        }
        let decimal = |cell: &[u8]| {
            let text = plain(cell);
            let (whole, fraction) = decimal_parts(&text)?;
            let unscaled: i128 =
                parsed(&[whole, fraction, &b"0".repeat(self.digits.1 - fraction.len())].concat())?;
            Some(unscaled.to_be_bytes().to_vec().into())
        };
        match self.kind() {
            Kind::Boolean => typed::<BoolType>(to, cells, parsed),
            Kind::Integer => typed::<Int64Type>(to, cells, parsed),
            Kind::Double => typed::<DoubleType>(to, cells, parsed),
            Kind::Decimal => typed::<FixedLenByteArrayType>(to, cells, decimal),
            Kind::Date => typed::<Int32Type>(to, cells, |cell| {
                Some((ticks_of_date(cell)? / TICKS_PER_DAY) as i32)
            }),
            Kind::Timestamp => typed::<Int64Type>(to, cells, microseconds),
            Kind::Text => {
                typed::<ByteArrayType>(to, cells, |cell| Some(plain(cell).into_owned().into()))
            }
            Kind::Json => typed::<ByteArrayType>(to, cells, |cell| Some(cell.to_vec().into())),
        }
    }
}

/// Shows `visit` the documents of `file`, a row group's at a time.
fn each_group(
    mut file: &File,
    mut visit: impl FnMut(&[&[u8]]) -> Result<(), ParquetError>,
) -> Result<(), ParquetError> {
    file.rewind()?;
    let (mut file, mut lines) = (BufReader::new(file), Vec::new());
    loop {
        lines.clear();
        while lines.len() < GROUP_BYTES && file.read_until(b'\n', &mut lines)? > 0 {}
        match lines.strip_suffix(b"\n") {
            Some(lines) => visit(&Vec::from_iter(lines.split(|byte| *byte == b'\n')))?,
            None => return Ok(()),
        }
    }
}

fn convert(collection: &Collection, lines: &File, to: &File) -> Result<(), ParquetError> {
    let name_of = |label: &[u8]| String::from_utf8_lossy(&plain(label)).into_owned();
    let key = Vec::from_iter(collection.key.iter().map(|part| &part.field.pointer.0[0]));
    let declared = collection
        .shape()
        .properties
        .keys()
        .filter(|name| *name != "_meta")
        .chain(key.iter().copied());
    let mut by_label: BTreeMap<_, _> =
        declared.map(|name| (text::label(name), Column::new(collection, name))).collect();
    each_group(lines, |documents| {
        for (label, value) in documents.iter().flat_map(|document| text::members(document)) {
            if !by_label.contains_key(label) {
                by_label.insert(label.into(), Column::new(collection, &name_of(label)));
            }
            by_label
                .get_mut(label)
                .filter(|_| value != b"null")
                .into_iter()
                .for_each(|column| column.observe(value));
        }
        Ok(())
    })?;

    let mut columns = Vec::from_iter(by_label);
    columns.sort_by_key(|(label, _)| {
        key.iter().position(|name| **name == name_of(label)).unwrap_or(key.len())
    });
    let places: BTreeMap<_, _> =
        columns.iter().enumerate().map(|(place, (label, _))| (&label[..], place)).collect();
    let fields =
        columns.iter().map(|(label, column)| column.declaration(&name_of(label)).map(Arc::new));
    let schema = Type::group_type_builder("document")
        .with_fields(fields.collect::<Result<_, _>>()?)
        .build()?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(to, schema.into(), properties.into())?;
    each_group(lines, |documents| {
        let mut cells = vec![vec![None; documents.len()]; columns.len()];
        for (row, document) in documents.iter().enumerate() {
            text::members(document).for_each(|(label, value)| {
                cells[places[label]][row] = (value != b"null").then_some(value)
            });
        }
        let mut group = writer.next_row_group()?;
        for ((_, column), cells) in columns.iter().zip(&cells) {
            if let Some(mut stored) = group.next_column()? {
                column.write(&mut stored, cells)?;
                stored.close()?;
            }
        }
        group.close().map(drop)
    })?;
    writer.close().map(drop)
}

/// Writes the documents that `lines` has, one a line, `to` a Parquet file.
pub fn write(collection: &Collection, lines: &File, to: &File) -> Result<()> {
    convert(collection, lines, to).map_err(|cause| Error::new(format!("cannot write it: {cause}")))
}
