//! Parquet files, as input and as output.

mod assemble;
mod read;
mod values;
mod write;

pub use read::read;
pub use write::write;
