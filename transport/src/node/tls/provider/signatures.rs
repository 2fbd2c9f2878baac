//! Signing a handshake with a node's private key, and the algorithms that check a peer's signatures.

use std::sync::Arc;

use aws_lc_rs::encoding::{AsDer, PublicKeyX509Der};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, PqdsaKeyPair, RsaKeyPair};
use rustls::crypto::{KeyProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{PrivateKeyDer, SubjectPublicKeyInfoDer};
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, SignatureAlgorithm, SignatureScheme as Scheme};
use webpki::aws_lc_rs as verify;

use super::failed;

pub(super) static VERIFIERS: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: webpki::ALL_VERIFICATION_ALGS,
    mapping: &[
        (Scheme::ECDSA_NISTP256_SHA256, &[verify::ECDSA_P256_SHA256]),
        (Scheme::ECDSA_NISTP384_SHA384, &[verify::ECDSA_P384_SHA384]),
        (Scheme::ECDSA_NISTP521_SHA512, &[verify::ECDSA_P521_SHA512]),
        (Scheme::ED25519, &[verify::ED25519]),
        (Scheme::ML_DSA_44, &[verify::ML_DSA_44]),
        (Scheme::ML_DSA_65, &[verify::ML_DSA_65]),
        (Scheme::ML_DSA_87, &[verify::ML_DSA_87]),
        (Scheme::RSA_PSS_SHA256, &[verify::RSA_PSS_2048_8192_SHA256_LEGACY_KEY]),
        (Scheme::RSA_PSS_SHA384, &[verify::RSA_PSS_2048_8192_SHA384_LEGACY_KEY]),
        (Scheme::RSA_PSS_SHA512, &[verify::RSA_PSS_2048_8192_SHA512_LEGACY_KEY]),
        // These tell a peer what its chain may be signed with. rustls refuses them for the handshake itself.
        (Scheme::RSA_PKCS1_SHA256, &[verify::RSA_PKCS1_2048_8192_SHA256]),
        (Scheme::RSA_PKCS1_SHA384, &[verify::RSA_PKCS1_2048_8192_SHA384]),
        (Scheme::RSA_PKCS1_SHA512, &[verify::RSA_PKCS1_2048_8192_SHA512]),
    ],
};

#[derive(Debug)]
pub(super) struct KeyLoader;

impl KeyProvider for KeyLoader {
    fn load_private_key(&self, der: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        let kinds = "it is not a key of RSA with 2048 to 8192 bits, P-256, P-384, P-521, Ed25519 or ML-DSA; make one of those";
        let (scheme, pair) = Pair::parse(der.secret_der()).ok_or_else(|| Error::General(kinds.into()))?;
        Ok(Arc::new(NodeKey { scheme, pair: pair.into() }))
    }
}

/// Its `Debug` form shows only the public half.
#[derive(Debug)]
enum Pair {
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    MlDsa(PqdsaKeyPair),
    Rsa(RsaKeyPair),
}

impl Pair {
    /// Reads PKCS #8, SEC 1 or PKCS #1. RSA gets the one scheme that every TLS 1.3 peer must know.
    fn parse(der: &[u8]) -> Option<(Scheme, Self)> {
        let ecdsa =
            |scheme, curve| Some((scheme, Self::Ecdsa(EcdsaKeyPair::from_private_key_der(curve, der).ok()?)));
        let ml_dsa = |scheme, size| Some((scheme, Self::MlDsa(PqdsaKeyPair::from_pkcs8(size, der).ok()?)));
        let rsa = || RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)).ok();
        ecdsa(Scheme::ECDSA_NISTP256_SHA256, &signature::ECDSA_P256_SHA256_ASN1_SIGNING)
            .or_else(|| ecdsa(Scheme::ECDSA_NISTP384_SHA384, &signature::ECDSA_P384_SHA384_ASN1_SIGNING))
            .or_else(|| ecdsa(Scheme::ECDSA_NISTP521_SHA512, &signature::ECDSA_P521_SHA512_ASN1_SIGNING))
            .or_else(|| Some((Scheme::RSA_PSS_SHA256, Self::Rsa(rsa()?))))
            .or_else(|| Some((Scheme::ED25519, Self::Ed25519(Ed25519KeyPair::from_pkcs8(der).ok()?))))
            .or_else(|| ml_dsa(Scheme::ML_DSA_44, &signature::ML_DSA_44_SIGNING))
            .or_else(|| ml_dsa(Scheme::ML_DSA_65, &signature::ML_DSA_65_SIGNING))
            .or_else(|| ml_dsa(Scheme::ML_DSA_87, &signature::ML_DSA_87_SIGNING))
    }

    fn public_key(&self) -> Result<PublicKeyX509Der<'static>, Unspecified> {
        match self {
            Self::Ecdsa(pair) => pair.public_key().as_der(),
            Self::Ed25519(pair) => pair.public_key().as_der(),
            Self::MlDsa(pair) => pair.public_key().as_der(),
            Self::Rsa(pair) => pair.public_key().as_der(),
        }
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        match self {
            Self::Ecdsa(pair) => Ok(pair.sign(&SystemRandom::new(), message)?.as_ref().into()),
            Self::Ed25519(pair) => Ok(pair.try_sign(message)?.as_ref().into()),
            Self::MlDsa(pair) => {
                let mut signed = vec![0; pair.algorithm().signature_len()];
                pair.sign(message, &mut signed).map(|_| signed)
            }
            Self::Rsa(pair) => {
                let mut signed = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PSS_SHA256, &SystemRandom::new(), message, &mut signed)
                    .map(|()| signed)
            }
        }
    }
}

/// A private key, and the scheme that it signs with.
#[derive(Clone, Debug)]
struct NodeKey {
    scheme: Scheme,
    pair: Arc<Pair>,
}

impl SigningKey for NodeKey {
    fn choose_scheme(&self, offered: &[Scheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.pair.public_key().ok()?.as_ref().to_vec().into())
    }

    /// Only TLS 1.2 chooses by it, and has no number for ML-DSA.
    fn algorithm(&self) -> SignatureAlgorithm {
        match *self.pair {
            Pair::Ecdsa(_) => SignatureAlgorithm::ECDSA,
            Pair::Ed25519(_) => SignatureAlgorithm::ED25519,
            Pair::MlDsa(_) => SignatureAlgorithm::Unknown(0),
            Pair::Rsa(_) => SignatureAlgorithm::RSA,
        }
    }
}

impl Signer for NodeKey {
    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.pair.sign(message).map_err(failed("sign the handshake"))
    }
}
