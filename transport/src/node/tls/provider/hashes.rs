//! SHA-2, for the handshake's transcript and for the HMAC from which rustls derives keys.

use aws_lc_rs::{digest, hmac};
use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::crypto::hmac::{Hmac, Key, Tag};

pub(super) static SHA_256: Sha2 = Sha2 { name: HashAlgorithm::SHA256, hmac: &hmac::HMAC_SHA256 };
pub(super) static SHA_384: Sha2 = Sha2 { name: HashAlgorithm::SHA384, hmac: &hmac::HMAC_SHA384 };

pub(super) struct Sha2 {
    name: HashAlgorithm,
    hmac: &'static hmac::Algorithm,
}

impl Hash for Sha2 {
    fn start(&self) -> Box<dyn Context> {
        Box::new(RunningHash(digest::Context::new(self.hmac.digest_algorithm())))
    }

    fn hash(&self, bytes: &[u8]) -> Output {
        Output::new(digest::digest(self.hmac.digest_algorithm(), bytes).as_ref())
    }

    fn output_len(&self) -> usize {
        self.hmac.digest_algorithm().output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.name
    }
}

#[derive(Clone)]
struct RunningHash(digest::Context);

impl Context for RunningHash {
    fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(self: Box<Self>) -> Output {
        Output::new(self.0.finish().as_ref())
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(self.clone())
    }

    fn fork_finish(&self) -> Output {
        self.fork().finish()
    }
}

impl Hmac for Sha2 {
    fn with_key(&self, key: &[u8]) -> Box<dyn Key> {
        Box::new(HmacKey(hmac::Key::new(*self.hmac, key)))
    }

    fn hash_output_len(&self) -> usize {
        self.output_len()
    }
}

struct HmacKey(hmac::Key);

impl Key for HmacKey {
    fn sign_concat(&self, first: &[u8], middle: &[&[u8]], last: &[u8]) -> Tag {
        let mut mac = hmac::Context::with_key(&self.0);
        [&[first], middle, &[last]].into_iter().flatten().for_each(|part| mac.update(part));
        Tag::new(mac.sign().as_ref())
    }

    fn tag_len(&self) -> usize {
        self.0.algorithm().digest_algorithm().output_len()
    }
}
