//! What the connectors' crate adds to the runtime. A binary has only the parts that it can use.
//!
//! Their libraries are kept out of the runtime, so that it compiles once for every pipeline.

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::input::blocks::Cutter;
use crate::input::formats::Source;
use crate::input::live::OpenCapture;
use crate::output::materialize::OpenDestination;
use crate::spec::Collection;

#[derive(Clone, Copy)]
pub struct Connectors {
    pub capture: OpenCapture,
    pub destination: OpenDestination,
    pub read_parquet: fn(File, Source) -> Result<Cutter>,
    /// Writes the collection's documents, which the first file has as lines, to the second.
    pub write_parquet: fn(&Collection, &File, &File) -> Result<()>,
    /// Sets up TLS between processes that have this secret.
    pub tls: fn(&str) -> Result<TlsStarter>,
}

impl Connectors {
    pub const NONE: Connectors = Connectors {
        capture: |_, _| Err(not_built()),
        destination: |_, _| Err(not_built()),
        read_parquet: |_, _| Err(not_built()),
        write_parquet: |_, _, _| Err(not_built()),
        tls: |_| Err(not_built()),
    };
}

pub fn not_built() -> Error {
    Error::new("this binary was built without that connector").hint("make one with `flowc build`")
}

/// Makes the handshake on a new connection, given whether this end has called the other.
pub type TlsStarter =
    Arc<dyn Fn(&mut TcpStream, bool) -> io::Result<Box<dyn TlsSession>> + Send + Sync>;

/// One end of an encrypted connection. It never touches the socket, and so never waits.
pub trait TlsSession: Send {
    /// Takes in some of the bytes that have arrived, and says how many.
    fn receive(&mut self, encrypted: &[u8]) -> io::Result<usize>;
    /// Fails with `WouldBlock` until more has been received.
    fn read(&mut self, plain: &mut [u8]) -> io::Result<usize>;
    /// Appends to `out` what is to be sent for some of `plain`, and says for how much.
    fn encrypt(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<usize>;
    /// Appends to `out` what tells the other end that nothing follows.
    fn close(&mut self, out: &mut Vec<u8>) -> io::Result<()>;
}
