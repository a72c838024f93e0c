//! Cuts a Parquet file into batches of rows. Only a page of each column is open at a time.

use std::fs::File;
use std::sync::Arc;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::input::blocks::{Block, Cutter, Job};
use flowc_runtime::input::formats::Source;
use parquet::basic::Compression;
use parquet::column::reader::ColumnReader;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::assemble::Plan;
use super::values::Column;

/// About how much of the file makes a batch, before compression.
const BATCH_BYTES: usize = 128 << 10;
const BATCH_ROWS: usize = 2048;

struct Batches {
    file: SerializedFileReader<File>,
    next_group: usize,
    /// The column readers of the current row group.
    readers: Vec<ColumnReader>,
    rows_left: usize,
    rows_in_batch: usize,
}

pub fn damaged(source: &Source, cause: impl std::fmt::Display) -> Error {
    source
        .error(format!("this is not a whole Parquet file: {cause}"))
        .hint("if it was cut short or damaged, export it again")
}

impl Batches {
    /// The next rows' columns, and how many rows they have. There are none at the end.
    fn next(&mut self) -> Result<(Vec<Column>, usize), ParquetError> {
        while self.rows_left == 0 && self.next_group < self.file.num_row_groups() {
            let group = self.file.get_row_group(self.next_group)?;
            let readers = (0..group.num_columns()).map(|column| group.get_column_reader(column));
            (self.readers, self.next_group) =
                (readers.collect::<Result<_, _>>()?, self.next_group + 1);
            self.rows_left = group.metadata().num_rows().try_into()?;
            let row_bytes =
                usize::try_from(group.metadata().total_byte_size())? / self.rows_left.max(1);
            self.rows_in_batch = (BATCH_BYTES / row_bytes.max(1)).clamp(1, BATCH_ROWS);
        }
        let rows = self.rows_left.min(self.rows_in_batch);
        self.rows_left -= rows;
        let columns = self.readers.iter_mut().map(|reader| Column::read(reader, rows));
        Ok((columns.collect::<Result<_, _>>()?, rows))
    }
}

pub fn read(file: File, source: Source) -> Result<Cutter> {
    let file = SerializedFileReader::new(file).map_err(|cause| damaged(&source, cause))?;
    let (metadata, groups) = (file.metadata().file_metadata(), file.metadata().row_groups());
    let mut codecs =
        groups.iter().flat_map(|group| group.columns()).map(|column| column.compression());
    if codecs.any(|codec| matches!(codec, Compression::BROTLI(_) | Compression::LZO)) {
        return Err(source
            .error("the file is compressed with Brotli or LZO")
            .hint("write it with Snappy, Zstandard, gzip or LZ4"));
    } else if groups.iter().map(|group| i128::from(group.num_rows())).sum::<i128>()
        != metadata.num_rows().into()
    {
        return Err(damaged(&source, "its row groups do not add up to its rows"));
    }
    let plan = Arc::new(Plan::new(metadata.schema(), source)?);
    let mut batches =
        Batches { file, next_group: 0, readers: Vec::new(), rows_left: 0, rows_in_batch: 0 };
    let mut failure = None;
    Ok(Box::new(move || -> Result<Job> {
        // A reader that has failed is in no state to be asked again.
        failure.clone().map_or(Ok(()), Err)?;
        let (columns, rows) =
            batches.next().map_err(|cause| failure.insert(damaged(&plan.source, cause)).clone())?;
        let (plan, block) = (
            plan.clone(),
            Block { lines: rows as u64, has_successor: rows > 0, ..Block::default() },
        );
        Ok(Box::new(move || plan.assemble(&columns, block)))
    }))
}
