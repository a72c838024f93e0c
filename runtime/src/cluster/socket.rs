//! A connection to another process, with or without TLS. One thread may read it while another writes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use crate::run::connectors::{TlsSession, TlsStarter};
use crate::run::mutex::lock;

/// How long a host may be silent before it counts as gone.
const SILENCE: Duration = Duration::from_secs(30);

pub struct Socket {
    tcp: TcpStream,
    tls: Option<Tls>,
}

/// Invariant: the session is never locked while the socket is waited for. Two peers that both write
/// more than the network holds would otherwise never read.
struct Tls {
    session: Arc<Mutex<Box<dyn TlsSession>>>,
    incoming: Arc<Mutex<BufReader<TcpStream>>>,
    outgoing: Vec<u8>,
}

impl Socket {
    /// Wraps a connection, and makes the TLS handshake if `tls` is given. Reads time out after
    /// `patience`, until that is changed.
    pub fn new(
        mut tcp: TcpStream,
        tls: Option<(&TlsStarter, bool)>,
        patience: Duration,
    ) -> io::Result<Socket> {
        tcp.set_nonblocking(false)?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(patience))?;
        let probes = TcpKeepalive::new().with_time(SILENCE / 6).with_interval(SILENCE / 10);
        SockRef::from(&tcp).set_tcp_keepalive(&probes)?;
        #[cfg(target_os = "linux")]
        SockRef::from(&tcp).set_tcp_user_timeout(Some(SILENCE))?;

        let Some((start, is_caller)) = tls else { return Ok(Socket { tcp, tls: None }) };
        let session = start(&mut tcp, is_caller)?;
        let incoming = Arc::new(BufReader::with_capacity(64 << 10, tcp.try_clone()?).into());
        let tls = Tls { session: Arc::new(session.into()), incoming, outgoing: Vec::new() };
        Ok(Socket { tcp, tls: Some(tls) })
    }

    pub fn wait_for_ever(&self) -> io::Result<()> {
        self.tcp.set_read_timeout(None)
    }
}

impl Tls {
    fn share(&self) -> Tls {
        Tls { session: self.session.clone(), incoming: self.incoming.clone(), outgoing: Vec::new() }
    }

    /// Sends the bytes that `act` gets from the session.
    fn send<T>(
        &mut self,
        mut tcp: &TcpStream,
        act: impl FnOnce(&mut dyn TlsSession, &mut Vec<u8>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.outgoing.clear();
        let outcome = act(&mut **lock(&self.session), &mut self.outgoing)?;
        tcp.write_all(&self.outgoing).map(|()| outcome)
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(Tls { session, incoming, .. }) = &self.tls else { return self.tcp.read(buffer) };
        let mut incoming = lock(incoming);
        loop {
            match lock(session).read(buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            let received = incoming.fill_buf()?;
            let taken = lock(session).receive(received)?;
            incoming.consume(taken);
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.send(&self.tcp, |session, out| session.encrypt(bytes, out)),
            None => self.tcp.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(any(test, feature = "generated"))]
impl timely::communication::allocator::zero_copy::stream::Stream for Socket {
    fn try_clone(&self) -> io::Result<Socket> {
        Ok(Socket { tcp: self.tcp.try_clone()?, tls: self.tls.as_ref().map(Tls::share) })
    }

    fn set_nonblocking(&self, is_nonblocking: bool) -> io::Result<()> {
        self.tcp.set_nonblocking(is_nonblocking)
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        if let Some(tls) = &self.tls {
            tls.share().send(&self.tcp, |session, out| session.close(out))?;
        }
        self.tcp.shutdown(how)
    }
}
