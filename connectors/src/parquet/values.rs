//! What the stored values of a Parquet column mean, as JSON.

use base64::prelude::*;
use flowc_runtime::input::formats::{Epoch, Target, decimal_text};
use flowc_runtime::json;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::Type;

/// The values of one leaf column for some rows. A list of levels is empty if the column does not
/// need it.
pub struct Column {
    pub definitions: Vec<i16>,
    pub repetitions: Vec<i16>,
    pub values: Vec<Stored>,
}

pub enum Stored {
    Boolean(bool),
    Integer(i64),
    /// A time as Spark and Hive store it.
    Nanoseconds(i128),
    Float(f32),
    Double(f64),
    Bytes(ByteArray),
}

/// The Julian day on which 1970 starts.
const JULIAN_1970: i128 = 2_440_588;

impl Column {
    pub fn read(reader: &mut ColumnReader, rows: usize) -> Result<Column> {
        fn typed<T: DataType>(
            reader: &mut ColumnReaderImpl<T>,
            rows: usize,
            stored: impl Fn(T::T) -> Stored,
        ) -> Result<Column> {
            let (mut definitions, mut repetitions, mut values) =
                (Vec::new(), Vec::new(), Vec::new());
            let (read, ..) = reader.read_records(
                rows,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut values,
            )?;
            let column = Column {
                definitions,
                repetitions,
                values: values.into_iter().map(stored).collect(),
            };
            (read == rows)
                .then_some(column)
                .ok_or_else(|| ParquetError::General("a column ends early".into()))
        }
        match reader {
            ColumnReader::BoolColumnReader(reader) => typed(reader, rows, Stored::Boolean),
            ColumnReader::Int32ColumnReader(reader) => {
                typed(reader, rows, |value| Stored::Integer(value.into()))
            }
            ColumnReader::Int64ColumnReader(reader) => typed(reader, rows, Stored::Integer),
            ColumnReader::Int96ColumnReader(reader) => typed(reader, rows, |value| {
                let [low, high, day] = [0, 1, 2].map(|part| i128::from(value.data()[part]));
                Stored::Nanoseconds((day - JULIAN_1970) * 86_400_000_000_000 + (high << 32 | low))
            }),
            ColumnReader::FloatColumnReader(reader) => typed(reader, rows, Stored::Float),
            ColumnReader::DoubleColumnReader(reader) => typed(reader, rows, Stored::Double),
            ColumnReader::ByteArrayColumnReader(reader) => typed(reader, rows, Stored::Bytes),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                typed(reader, rows, |value| Stored::Bytes(value.into()))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Meaning {
    /// The physical value as it is. Bytes are written as base64.
    Plain,
    /// An unsigned integer, with the mask of its bits.
    Unsigned(u64),
    /// A decimal, with its scale.
    Decimal(i32),
    Count(Epoch),
    Text,
    Json,
    Uuid,
    Interval,
}

impl Meaning {
    /// `None` for a type that flowc does not read.
    pub fn of(leaf: &Type, target: &Target) -> Option<Meaning> {
        use ConvertedType as Old;
        let nanoseconds = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => Epoch::MILLISECONDS,
            TimeUnit::MICROS => Epoch::MICROSECONDS,
            TimeUnit::NANOS => Epoch::NANOSECONDS,
        };
        let info = leaf.get_basic_info();
        let is_text = target.types - json::Types::NULL == json::Types::STRING && !target.is_base64;
        Some(match (info.logical_type_ref(), info.converted_type()) {
            (Some(LogicalType::Time(time)), _) => {
                Meaning::Count(Epoch::SinceMidnight(nanoseconds(&time.unit)))
            }
            (Some(LogicalType::Timestamp(time)), _) => {
                Meaning::Count(Epoch::Since1970(nanoseconds(&time.unit)))
            }
            (Some(LogicalType::Uuid), _) => Meaning::Uuid,
            (Some(LogicalType::Float16), _) | (_, Old::BSON) => return None,
            (_, Old::UTF8 | Old::ENUM) => Meaning::Text,
            (_, Old::JSON) if is_text => Meaning::Text,
            (_, Old::JSON) => Meaning::Json,
            (_, Old::DECIMAL) => Meaning::Decimal(leaf.get_scale()),
            (_, Old::DATE) => Meaning::Count(Epoch::DaysSince1970),
            (_, Old::TIME_MILLIS) => Meaning::Count(Epoch::SinceMidnight(Epoch::MILLISECONDS)),
            (_, Old::TIME_MICROS) => Meaning::Count(Epoch::SinceMidnight(Epoch::MICROSECONDS)),
            (_, Old::TIMESTAMP_MILLIS) => Meaning::Count(Epoch::Since1970(Epoch::MILLISECONDS)),
            (_, Old::TIMESTAMP_MICROS) => Meaning::Count(Epoch::Since1970(Epoch::MICROSECONDS)),
            (_, Old::UINT_8 | Old::UINT_16 | Old::UINT_32) => Meaning::Unsigned(u32::MAX.into()),
            (_, Old::UINT_64) => Meaning::Unsigned(u64::MAX),
            (_, Old::INTERVAL) => Meaning::Interval,
            // Older writers do not mark their strings.
            _ if is_text && leaf.get_physical_type() == Physical::BYTE_ARRAY => Meaning::Text,
            _ => Meaning::Plain,
        })
    }

    /// Appends the JSON of `value`, or fails with what is wrong with it.
    #[inline]
    pub fn write(self, out: &mut Vec<u8>, value: &Stored) -> Result<(), &'static str> {
        let mut decimal = |unscaled: &[u8], scale| {
            decimal_text(unscaled, scale)
                .map(|text| out.extend(text.into_bytes()))
                .ok_or("is not a decimal")
        };
        match (self, value) {
            (Meaning::Decimal(scale), Stored::Integer(unscaled)) => {
                return decimal(&unscaled.to_be_bytes(), scale);
            }
            (Meaning::Decimal(scale), Stored::Bytes(unscaled)) => {
                return decimal(unscaled.data(), scale);
            }
            (Meaning::Unsigned(bits), Stored::Integer(value)) => {
                json::write(out, &(value.cast_unsigned() & bits))
            }
            (Meaning::Count(epoch), Stored::Integer(count)) => {
                json::write(out, &epoch.to_rfc3339((*count).into())?)
            }
            (_, Stored::Nanoseconds(count)) => {
                json::write(out, &Epoch::Since1970(Epoch::NANOSECONDS).to_rfc3339(*count)?)
            }
            (_, Stored::Integer(value)) => json::write(out, value),
            (_, Stored::Boolean(value)) => json::write(out, value),
            (_, Stored::Float(value)) if value.is_finite() => json::write(out, value),
            (_, Stored::Double(value)) if value.is_finite() => json::write(out, value),
            (_, Stored::Float(value)) => json::write(out, not_finite((*value).into())),
            (_, Stored::Double(value)) => json::write(out, not_finite(*value)),
            (Meaning::Text, Stored::Bytes(text)) => json::write(
                out,
                std::str::from_utf8(text.data()).or(Err(
                    "is not UTF-8; if it is binary, give the field `contentEncoding: base64`",
                ))?,
            ),
            (Meaning::Json, Stored::Bytes(text)) => {
                json::write(out, &json::parse(text.data()).or(Err("is not JSON"))?)
            }
            (Meaning::Uuid, Stored::Bytes(bytes)) => {
                let hex = format!(
                    "{:032x}",
                    u128::from_be_bytes(bytes.data().try_into().or(Err("is not a UUID"))?)
                );
                json::write(
                    out,
                    &[&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
                )
            }
            (Meaning::Interval, Stored::Bytes(bytes)) => {
                let parts: [[u8; 4]; 3] =
                    bytes.data().as_chunks().0.try_into().or(Err("is not an interval"))?;
                let [months, days, milliseconds] = parts.map(u32::from_le_bytes);
                json::write(out, &format!("P{months}M{days}DT{}S", f64::from(milliseconds) / 1e3))
            }
            (_, Stored::Bytes(bytes)) => json::write(out, &BASE64_STANDARD.encode(bytes.data())),
        }
        Ok(())
    }
}

/// JSON has no such number, so it is a string, as in a capture.
fn not_finite(value: f64) -> &'static str {
    match value {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    }
}

impl std::fmt::Display for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Stored::Boolean(value) => value.fmt(f),
            Stored::Integer(value) => value.fmt(f),
            Stored::Nanoseconds(value) => value.fmt(f),
            Stored::Float(value) => value.fmt(f),
            Stored::Double(value) => value.fmt(f),
            Stored::Bytes(bytes) => String::from_utf8_lossy(bytes.data()).fmt(f),
        }
    }
}
