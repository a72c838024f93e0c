//! Turns a file's bytes into UTF-8.

use std::io::{self, Read};
use std::path::Path;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstandard,
}

impl Compression {
    pub fn of(path: &Path) -> Option<Compression> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "gz" | "gzip" => Some(Compression::Gzip),
            "zst" | "zstd" => Some(Compression::Zstandard),
            _ => None,
        }
    }
}

/// Decompresses `bytes` if `path` ends in `.gz` or `.zst`.
pub fn decompress(
    path: &Path,
    bytes: impl Read + Send + 'static,
) -> io::Result<Box<dyn Read + Send>> {
    Ok(match Compression::of(path) {
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        Some(Compression::Zstandard) => Box::new(zstd::Decoder::new(bytes)?),
        None => Box::new(bytes),
    })
}

/// Follows a byte-order mark. Without one, the bytes are left as they are.
pub fn decode<R: Read>(bytes: R) -> impl Read + use<R> {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}
