//! The cryptography behind TLS: the program's rustls provider if it installed one, and else AWS-LC.
//!
//! rustls has a provider for AWS-LC, but behind a cargo feature, and features are shared by the whole program.
//! `ClientConfig::builder()` panics once two providers' features are on. So whichever one a library turns on,
//! it breaks the programs that use the other. These files bind AWS-LC to rustls's traits without that feature,
//! for TLS 1.3 alone. They implement no algorithm.

mod ciphers;
mod exchange;
mod hashes;
mod signatures;

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom};

/// It never installs a provider, as that choice is the program's.
pub(super) fn current() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| {
        Arc::new(CryptoProvider {
            cipher_suites: ciphers::SUITES.iter().map(Into::into).collect(),
            kx_groups: exchange::GROUPS.into(),
            signature_verification_algorithms: signatures::VERIFIERS,
            secure_random: &Random,
            key_provider: &signatures::KeyLoader,
        })
    })
}

#[derive(Debug)]
struct Random;

impl SecureRandom for Random {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

/// AWS-LC does not say why a call failed.
fn failed<E>(action: &str) -> impl Fn(E) -> rustls::Error {
    move |_| rustls::Error::General(format!("AWS-LC could not {action}"))
}
