//! The three cipher suites of TLS 1.3, and the protection of its records (RFC 8446, section 5.2).

use aws_lc_rs::aead::{self, Aad, LessSafeKey, UnboundKey};
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter, Nonce,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
    UnsupportedOperationError, make_tls13_aad,
};
use rustls::crypto::tls13::HkdfUsingHmac;
use rustls::{CipherSuite, ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, Tls13CipherSuite};

use super::hashes::{SHA_256, SHA_384};

/// rustls changes an AES-GCM key after this many records. RFC 8446 allows 2^24.5.
const GCM_RECORDS: u64 = 1 << 24;

/// In the order of preference.
pub(super) static SUITES: [Tls13CipherSuite; 3] = [
    Tls13CipherSuite {
        common: CipherSuiteCommon {
            suite: CipherSuite::TLS13_AES_256_GCM_SHA384,
            hash_provider: &SHA_384,
            confidentiality_limit: GCM_RECORDS,
        },
        hkdf_provider: &HkdfUsingHmac(&SHA_384),
        aead_alg: &Cipher(&aead::AES_256_GCM),
        quic: None,
    },
    Tls13CipherSuite {
        common: CipherSuiteCommon {
            suite: CipherSuite::TLS13_AES_128_GCM_SHA256,
            hash_provider: &SHA_256,
            confidentiality_limit: GCM_RECORDS,
        },
        hkdf_provider: &HkdfUsingHmac(&SHA_256),
        aead_alg: &Cipher(&aead::AES_128_GCM),
        quic: None,
    },
    Tls13CipherSuite {
        common: CipherSuiteCommon {
            suite: CipherSuite::TLS13_CHACHA20_POLY1305_SHA256,
            hash_provider: &SHA_256,
            confidentiality_limit: u64::MAX,
        },
        hkdf_provider: &HkdfUsingHmac(&SHA_256),
        aead_alg: &Cipher(&aead::CHACHA20_POLY1305),
        quic: None,
    },
];

struct Cipher(&'static aead::Algorithm);

impl Cipher {
    fn keyed(&self, key: &AeadKey, iv: Iv) -> Box<TrafficKey> {
        let key = UnboundKey::new(self.0, key.as_ref()).expect("rustls derives a key of `key_len` bytes");
        Box::new(TrafficKey { key: LessSafeKey::new(key), iv })
    }
}

impl Tls13AeadAlgorithm for Cipher {
    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.keyed(&key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        self.keyed(&key, iv)
    }

    /// Only kernel TLS needs this.
    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

/// Protects one direction of a session.
struct TrafficKey {
    key: LessSafeKey,
    iv: Iv,
}

impl TrafficKey {
    /// rustls numbers the records, and gives no number twice under one key.
    fn nonce(&self, sequence: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, sequence).0)
    }
}

impl MessageEncrypter for TrafficKey {
    /// The content is followed by one byte for its true type, and by the tag.
    fn encrypted_payload_len(&self, content_len: usize) -> usize {
        content_len + 1 + self.key.algorithm().tag_len()
    }

    fn encrypt(
        &mut self,
        record: OutboundPlainMessage<'_>,
        sequence: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let len = self.encrypted_payload_len(record.payload.len());
        let mut sealed = PrefixedPayload::with_capacity(len);
        sealed.extend_from_chunks(&record.payload);
        sealed.extend_from_slice(&[record.typ.into()]);
        let header = Aad::from(make_tls13_aad(len));
        let tag = self.key.seal_in_place_separate_tag(self.nonce(sequence), header, sealed.as_mut());
        sealed.extend_from_slice(tag.map_err(|_| Error::EncryptError)?.as_ref());
        // From the outside, every protected record looks like application data of TLS 1.2.
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, sealed))
    }
}

impl MessageDecrypter for TrafficKey {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = Aad::from(make_tls13_aad(record.payload.len()));
        let opened = self.key.open_in_place(self.nonce(sequence), header, &mut record.payload);
        let len = opened.map_err(|_| Error::DecryptError)?.len();
        record.payload.truncate(len);
        record.into_tls13_unpadded_message()
    }
}
