//! Turns a file's bytes into UTF-8.

use std::io::{self, Read};
use std::path::Path;

/// Decompresses `bytes` if `path` ends in `.gz` or `.zst`.
pub fn decompress(
    path: &Path,
    bytes: impl Read + Send + 'static,
) -> io::Result<Box<dyn Read + Send>> {
    Ok(match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("gz" | "gzip") => Box::new(flate2::read::MultiGzDecoder::new(bytes)),
        Some("zst" | "zstd") => Box::new(zstd::Decoder::new(bytes)?),
        _ => Box::new(bytes),
    })
}

/// Follows a byte-order mark. Without one, the bytes are left as they are.
pub fn decode<R: Read>(bytes: R) -> impl Read + use<R> {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}
