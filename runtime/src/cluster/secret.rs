//! Turns the secret that the processes share into TLS settings.
//!
//! Each process derives the same key from the secret, and trusts only a certificate of that key.
//! So the handshake proves the secret in both directions, and never sends it.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use crate::error::{Error, Result};

/// Whoever can connect sees the public key, and can test guesses against it at leisure.
const SHORTEST: usize = 16;
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
/// What comes before the seed of an Ed25519 key in PKCS #8, by RFC 8410.
const KEY_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const NAME: &str = "flowc";

#[derive(Clone)]
pub struct Secret {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Secret {
    pub fn read(path: &Path) -> Result<Secret> {
        let text = super::read_text(path)?;
        if text.trim().len() < SHORTEST {
            let shown = path.display();
            return Err(Error::new(format!(
                "the secret in `{shown}` has under {SHORTEST} characters"
            ))
            .hint("make one with `openssl rand -hex 32`, and copy the file to every host"));
        }
        Secret::derive(text.trim())
            .map_err(|cause| Error::new(format!("cannot set up TLS: {cause}")))
    }

    fn derive(secret: &str) -> Result<Secret, Box<dyn std::error::Error>> {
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
        Ok(Secret { client: Arc::new(client), server: Arc::new(server) })
    }

    /// One end of a connection, before its handshake.
    pub fn session(&self, is_caller: bool) -> Result<Connection, rustls::Error> {
        let name = NAME.try_into().expect("it is a valid name");
        match is_caller {
            true => ClientConnection::new(self.client.clone(), name).map(Connection::from),
            false => ServerConnection::new(self.server.clone()).map(Connection::from),
        }
    }
}
