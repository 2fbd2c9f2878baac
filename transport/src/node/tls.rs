//! What a node shows and trusts in a TLS handshake: certificates, or a throwaway key.

mod authorities;
mod certificates;
mod pem_files;
mod provider;

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, ServerConfig, SignatureScheme, WantsVerifier,
};

use crate::proto::tls::explain_certificate;
use crate::{Error, ErrorExt, Result};
use authorities::Authorities;
pub use certificates::Certificates;

/// The protocol names that both ends offer. They differ, so that a mix of the two ways is refused by name.
const WITH_CERTIFICATES: &[u8] = b"tidegate";
const WITH_SECRET: &[u8] = b"tidegate-secret";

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
            Self::Certificates(certificates) => certificates.current(),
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
        let chain = pem_files::chain(chain).map_err(unusable("the TLS certificate"))?;
        let key = pem_files::key(key).map_err(unusable("the TLS key"))?;
        let authorities = pem_files::certificates(authorities).map_err(unusable("the TLS authorities"))?;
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
            (Err(rustls::Error::InconsistentKeys(_)), _) => Err(Error::invalid(
                "the TLS key does not belong to the first certificate of the chain; put this node's own \
                     certificate first, and give the key that it was made for",
            )),
            (Err(rustls::Error::General(why)), _) => Err(unusable("the TLS key")(why)),
            (Err(rustls::Error::InvalidCertificate(fault)), _) => {
                Err(unusable("the TLS certificate")(format!("it {}", explain_certificate(&fault))))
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
