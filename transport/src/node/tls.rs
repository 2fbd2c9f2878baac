//! What a node shows and trusts in a TLS handshake: certificates, or a throwaway key.

mod authorities;
mod provider;

use std::fmt;
use std::sync::{Arc, Mutex};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, ServerConfig, SignatureScheme, WantsVerifier,
};

use crate::{Error, ErrorExt, Result, lock};
use authorities::Authorities;

/// The protocol names that both ends offer. They differ, so that a mix of the two ways is refused by name.
const WITH_CERTIFICATES: &[u8] = b"tidegate";
const WITH_SECRET: &[u8] = b"tidegate-secret";

/// A node's certificate chain and private key, and the authorities whose certificates it accepts.
///
/// Clones share the value, so keep one to [`rotate`](Certificates::rotate) a running node's.
#[derive(Clone)]
pub struct Certificates(Arc<Mutex<TlsConfigs>>);

impl Certificates {
    /// Reads PEM: this node's certificate followed by any intermediate ones, its unencrypted private
    /// key, and one or more authorities. The certificate must be valid for servers and for clients.
    ///
    /// An authority counts only while it is valid. A self-signed certificate in that list that is not an
    /// authority's, such as one with `CA:FALSE`, vouches for itself alone.
    pub fn from_pem(chain: &[u8], key: &[u8], authorities: &[u8]) -> Result<Self> {
        TlsConfigs::with_certificates(chain, key, authorities).map(|configs| Self(Arc::new(configs.into())))
    }

    /// Replaces all three for the connections that open from now on. Those that are open go on. After
    /// an error nothing has changed.
    pub fn rotate(&self, chain: &[u8], key: &[u8], authorities: &[u8]) -> Result<()> {
        TlsConfigs::with_certificates(chain, key, authorities).map(|configs| *lock(&self.0) = configs)
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificates").finish_non_exhaustive()
    }
}

/// The source of the rustls settings for each new connection.
pub(crate) enum Credentials {
    Certificates(Certificates),
    /// TLS only encrypts. The proof of the secret, which is bound to the session, says who the peer is.
    Secret(TlsConfigs),
}

impl Credentials {
    pub(crate) fn new(certificates: Option<Certificates>) -> Result<Self> {
        match certificates {
            Some(certificates) => Ok(Self::Certificates(certificates)),
            None => TlsConfigs::with_throwaway_key().map(Self::Secret),
        }
    }

    pub(crate) fn current(&self) -> TlsConfigs {
        match self {
            Self::Certificates(certificates) => lock(&certificates.0).clone(),
            Self::Secret(configs) => configs.clone(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct TlsConfigs {
    pub(crate) dialer: Arc<ClientConfig>,
    pub(crate) listener: Arc<ServerConfig>,
}

impl TlsConfigs {
    fn with_certificates(chain: &[u8], key: &[u8], authorities: &[u8]) -> Result<Self> {
        let chain = read_pem::<CertificateDer>(chain, "the TLS certificate", "certificate")?;
        let key = read_pem::<PrivateKeyDer>(key, "the TLS key", "unencrypted private key")?.remove(0);
        let authorities = read_pem(authorities, "the TLS authorities", "certificate")?;
        let provider = provider::current();
        let authorities = Authorities::new(authorities, provider.signature_verification_algorithms);
        let authorities = Arc::new(authorities.map_err(unusable("the TLS authorities"))?);
        let (dialer, listener) = builders(&provider)?;
        let listener = listener
            .with_client_cert_verifier(authorities.clone())
            .with_single_cert(chain.clone(), key.clone_key());
        let dialer = dialer
            .dangerous()
            .with_custom_certificate_verifier(authorities)
            .with_client_auth_cert(chain, key);
        match (dialer, listener) {
            (Ok(dialer), Ok(listener)) => Ok(Self::new(dialer, listener, WITH_CERTIFICATES)),
            (Err(rustls::Error::InconsistentKeys(_)), _) => {
                Err(Error::invalid("the TLS key does not belong to the first certificate of the chain"))
            }
            (Err(error), _) | (_, Err(error)) => Err(unusable("the TLS certificate and key")(error)),
        }
    }

    /// TLS needs the listener to sign with some key. It shows a bare one, as in RFC 7250, and on P-256, which
    /// every provider has.
    fn with_throwaway_key() -> Result<Self> {
        let provider = provider::current();
        let (dialer, listener) = builders(&provider)?;
        let (public, private) = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)
            .and_then(|pair| Ok((pair.public_key().as_der()?, pair.to_pkcs8v1()?)))
            .map_err(unusable("a new TLS key"))?;
        let key =
            provider.key_provider.load_private_key(PrivateKeyDer::Pkcs8(private.as_ref().to_vec().into()));
        let shown =
            CertifiedKey::new(vec![public.as_ref().to_vec().into()], key.map_err(unusable("a new TLS key"))?);
        let listener = listener
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown.into())));
        let dialer = dialer
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyKey(provider.signature_verification_algorithms)))
            .with_no_client_auth();
        Ok(Self::new(dialer, listener, WITH_SECRET))
    }

    /// No session is resumed, so every connection checks the certificates that are current.
    fn new(mut dialer: ClientConfig, mut listener: ServerConfig, protocol: &[u8]) -> Self {
        dialer.resumption = rustls::client::Resumption::disabled();
        listener.send_tls13_tickets = 0;
        (dialer.alpn_protocols, listener.alpn_protocols) = (vec![protocol.into()], vec![protocol.into()]);
        Self { dialer: dialer.into(), listener: listener.into() }
    }
}

type Builder<Side> = ConfigBuilder<Side, WantsVerifier>;

/// The beginnings of the dialer's and the listener's settings, for TLS 1.3 alone.
fn builders(provider: &Arc<CryptoProvider>) -> Result<(Builder<ClientConfig>, Builder<ServerConfig>)> {
    let versions = [&rustls::version::TLS13];
    let dialer = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
    let listener = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
    dialer
        .and_then(|dialer| Ok((dialer, listener?)))
        .map_err(unusable("the rustls provider that this program installed for TLS 1.3"))
}

fn unusable<E: fmt::Display>(what: &str) -> impl Fn(E) -> Error {
    move |error| Error::invalid(format!("cannot use {what}: {error}"))
}

/// The sections of one type in `pem`, of which there is at least one.
fn read_pem<T: PemObject>(pem: &[u8], what: &str, section: &str) -> Result<Vec<T>> {
    let text = str::from_utf8(pem).map_err(|_| unusable(what)("it is not PEM text in ASCII or UTF-8"))?;
    // The parser would take a section that follows a byte-order mark or an indent for a comment.
    let lines = text.split(['\r', '\n', '\u{feff}']).map(str::trim);
    let clean = Vec::from_iter(lines).join("\n");
    match T::pem_slice_iter(clean.as_bytes()).collect::<Result<Vec<T>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(what)(format!("it holds no {section} in PEM form"))),
        Ok(found) => Ok(found),
        // The parser's own message may quote a line of the key.
        Err(_) => Err(unusable(what)("a PEM section is damaged or cut short")),
    }
}

/// Accepts whichever key the listener shows, if it holds that key.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
