//! TLS between the processes of a cluster, from the secret that they share.
//!
//! Each process derives the same key from the secret, and trusts only a certificate of that key.
//! So the handshake proves the secret in both directions, and never sends it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroU32;
use std::sync::Arc;

use flowc_runtime::run::connectors::{TlsSession, TlsStarter};
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

/// Key derivation is made slow, because anyone who can connect sees the public key and can test
/// guesses offline.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// What comes before the seed of an Ed25519 key in PKCS #8, by RFC 8410.
const KEY_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const NAME: &str = "flowc";

pub fn starter(secret: &str) -> Result<TlsStarter, Box<dyn std::error::Error>> {
    let (algorithm, mut seed) = (ring::pbkdf2::PBKDF2_HMAC_SHA256, [0; 32]);
    ring::pbkdf2::derive(algorithm, ROUNDS, NAME.as_bytes(), secret.as_bytes(), &mut seed);
    let key = PrivatePkcs8KeyDer::from([KEY_HEADER, &seed].concat());
    let pair = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)?;
    let certificate = CertificateParams::new([NAME.into()])?.self_signed(&pair)?.der().clone();

    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate.clone())?;
    #[allow(deprecated, reason = "the other provider takes minutes to compile")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let roots = Arc::new(roots);
    let callers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate.clone()], key.clone_key().into())?;
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(callers.build()?)
        .with_single_cert(vec![certificate], key.into())?;
    let (client, server) = (Arc::new(client), Arc::new(server));
    Ok(Arc::new(move |tcp: &mut TcpStream, is_caller| {
        let name = NAME.try_into().expect("it is a valid name");
        let connection = match is_caller {
            true => ClientConnection::new(client.clone(), name).map(Connection::from),
            false => ServerConnection::new(server.clone()).map(Connection::from),
        };
        let mut connection = connection.map_err(io::Error::other)?;
        while connection.is_handshaking() {
            connection.complete_io(tcp)?;
        }
        Ok(Box::new(Session(connection)))
    }))
}

struct Session(Connection);

impl Session {
    fn drain(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        while self.0.wants_write() {
            self.0.write_tls(out)?;
        }
        Ok(())
    }
}

impl TlsSession for Session {
    fn receive(&mut self, mut encrypted: &[u8]) -> io::Result<usize> {
        let taken = self.0.read_tls(&mut encrypted)?;
        let processed = self.0.process_new_packets();
        processed.map(|_| taken).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
    }

    fn read(&mut self, plain: &mut [u8]) -> io::Result<usize> {
        self.0.reader().read(plain)
    }

    fn encrypt(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
        let taken = self.0.writer().write(plain)?;
        self.drain(out).map(|()| taken)
    }

    fn close(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        self.0.send_close_notify();
        self.drain(out)
    }
}
