//! Key exchange: on an elliptic curve, or on X25519 together with the post-quantum ML-KEM-768.

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::kem::{DecapsulationKey, EncapsulationKey, ML_KEM_768};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved};

use super::failed;

const X25519_SHARE_BYTES: usize = 32;
/// The first byte of a point on a NIST curve in the one form that TLS 1.3 allows.
const UNCOMPRESSED: u8 = 4;
const BAD_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

/// In the order of preference. The plain curves are for peers on another provider.
pub(super) static GROUPS: [&dyn SupportedKxGroup; 4] = [
    &Hybrid,
    &X25519,
    &Curve(NamedGroup::secp256r1, &agreement::ECDH_P256),
    &Curve(NamedGroup::secp384r1, &agreement::ECDH_P384),
];
static X25519: Curve = Curve(NamedGroup::X25519, &agreement::X25519);

#[derive(Debug)]
struct Curve(NamedGroup, &'static agreement::Algorithm);

impl Curve {
    fn new_key(&self) -> Result<CurveKey, Error> {
        let private = PrivateKey::generate(self.1).map_err(failed("make a key"))?;
        let share = private.compute_public_key().map_err(failed("make a key"))?.as_ref().to_vec();
        Ok(CurveKey { group: self.0, private, share })
    }
}

impl SupportedKxGroup for Curve {
    fn name(&self) -> NamedGroup {
        self.0
    }

    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        Ok(Box::new(self.new_key()?))
    }
}

/// One side's key for one exchange on a curve.
struct CurveKey {
    group: NamedGroup,
    private: PrivateKey,
    share: Vec<u8>,
}

impl CurveKey {
    /// `prefix`, followed by the secret that this key and the peer's share agree on.
    fn agree(self, prefix: &[u8], peer_share: &[u8]) -> Result<SharedSecret, Error> {
        // AWS-LC would take other encodings too.
        if peer_share.len() != self.share.len() || (self.group != X25519.0 && peer_share[0] != UNCOMPRESSED) {
            return Err(BAD_SHARE);
        }
        let peer = UnparsedPublicKey::new(self.private.algorithm(), peer_share);
        agreement::agree(&self.private, peer, BAD_SHARE, |secret| Ok([prefix, secret].concat().into()))
    }
}

impl ActiveKeyExchange for CurveKey {
    fn group(&self) -> NamedGroup {
        self.group
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn complete(self: Box<Self>, peer_share: &[u8]) -> Result<SharedSecret, Error> {
        self.agree(&[], peer_share)
    }
}

/// X25519MLKEM768. In both shares and in the secret, the part of ML-KEM comes before that of X25519.
#[derive(Debug)]
struct Hybrid;

fn split_hybrid(share: &[u8]) -> Result<(&[u8], &[u8; X25519_SHARE_BYTES]), Error> {
    share.split_last_chunk().ok_or(BAD_SHARE)
}

impl SupportedKxGroup for Hybrid {
    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }

    /// The dialer offers an ML-KEM key.
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let (kem, curve) =
            (DecapsulationKey::generate(&ML_KEM_768).map_err(failed("make a key"))?, X25519.new_key()?);
        let offered =
            kem.encapsulation_key().and_then(|key| key.key_bytes()).map_err(failed("make a key"))?;
        let share = [offered.as_ref(), &curve.share[..]].concat();
        Ok(Box::new(HybridKey { kem, curve, share }))
    }

    /// The listener answers with a secret that it has sealed to that key.
    fn start_and_complete(&self, dialer_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let ((offered, curve_share), curve) = (split_hybrid(dialer_share)?, X25519.new_key()?);
        let offered = EncapsulationKey::new(&ML_KEM_768, offered).map_err(|_| BAD_SHARE)?;
        let (sealed, secret) = offered.encapsulate().map_err(|_| BAD_SHARE)?;
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: [sealed.as_ref(), &curve.share[..]].concat(),
            secret: curve.agree(secret.as_ref(), curve_share)?,
        })
    }
}

/// The dialer's keys for one hybrid exchange.
struct HybridKey {
    kem: DecapsulationKey,
    curve: CurveKey,
    share: Vec<u8>,
}

impl ActiveKeyExchange for HybridKey {
    fn group(&self) -> NamedGroup {
        Hybrid.name()
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn complete(self: Box<Self>, listener_share: &[u8]) -> Result<SharedSecret, Error> {
        let (sealed, curve_share) = split_hybrid(listener_share)?;
        let secret = self.kem.decapsulate(sealed.into()).map_err(|_| BAD_SHARE)?;
        self.curve.agree(secret.as_ref(), curve_share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_agree_and_refuse_a_malformed_share() {
        for group in GROUPS {
            let dialer = group.start().unwrap();
            let (offer, listener) =
                (dialer.pub_key().to_vec(), group.start_and_complete(dialer.pub_key()).unwrap());
            assert_eq!(
                dialer.complete(&listener.pub_key).unwrap().secret_bytes(),
                listener.secret.secret_bytes()
            );

            let malformed =
                |share: &[u8]| [vec![], share[1..].into(), [share, &[0]].concat(), vec![0; share.len()]];
            for share in malformed(&offer) {
                assert_eq!(group.start_and_complete(&share).err(), Some(BAD_SHARE), "{group:?}");
            }
            for share in malformed(&listener.pub_key) {
                assert_eq!(group.start().unwrap().complete(&share).err(), Some(BAD_SHARE), "{group:?}");
            }
        }
    }
}
