//! The flags that say how an input file is written, which a run and `flowc discover` share.

use std::path::Path;

use clap::ValueEnum;

use crate::input::Compression;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
pub struct FileFlags {
    /// json, csv, tsv, parquet or debezium, for every input or for one collection's [default: by the file's name]
    #[arg(long = "input-format", value_name = "[COLLECTION=]FORMAT", value_parser = parse_format)]
    pub input_formats: Vec<(Option<String>, InputFormat)>,

    /// What a CSV's 03/04/2026 means [default: as its first rows show]
    #[arg(long, value_enum, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,

    /// What comes before a fraction in a CSV [default: as its first rows show]
    #[arg(long, value_enum, value_name = "MARK")]
    pub decimal_mark: Option<DecimalMark>,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum InputFormat {
    #[value(aliases = ["jsonl", "ndjson"])]
    Json,
    Csv,
    Tsv,
    Parquet,
    Debezium,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    /// The day comes first
    Dmy,
    /// The month comes first
    Mdy,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

impl FileFlags {
    fn chosen(&self, collection: &str) -> Option<InputFormat> {
        let last_for =
            |wanted| self.input_formats.iter().rfind(|(name, _)| name.as_deref() == wanted);
        last_for(Some(collection)).or_else(|| last_for(None)).map(|(_, format)| *format)
    }

    pub fn names_format(&self, collection: &str) -> bool {
        self.chosen(collection).is_some()
    }

    /// The format of one of `collection`'s files.
    pub fn format_of(&self, collection: &str, path: &Path) -> InputFormat {
        let inner = Compression::of(path).and(path.file_stem()).map_or(path, Path::new);
        let by_name = match inner.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => InputFormat::Csv,
            Some("tsv" | "tab") => InputFormat::Tsv,
            Some("parquet" | "parq" | "pq") => InputFormat::Parquet,
            _ => InputFormat::Json,
        };
        self.chosen(collection).unwrap_or(by_name)
    }
}

fn parse_format(text: &str) -> Result<(Option<String>, InputFormat), &'static str> {
    let (collection, format) = text.rsplit_once('=').unzip();
    let format = InputFormat::from_str(format.unwrap_or(text), true);
    Ok((
        collection.map(Into::into),
        format.or(Err("expected json, csv, tsv, parquet or debezium"))?,
    ))
}
