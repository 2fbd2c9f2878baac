//! Tidegate beside the program's own rustls, which in these tests is on ring.
#![expect(deprecated, reason = "these are the calls that such programs make")]

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use rcgen::KeyPair;
use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom, ring};
use rustls::{ClientConfig, NamedGroup};
use tidegate::{ErrorKind, Node};
use tidegate_testkit::{Process, role, say};

use super::HOST;
use super::authority::{Authority, Pem};
use crate::common::{Pair, Via, gate};
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{assert_error, deadline, each, exchange};

fn exchange_with_each_credential(via: Via, mut check: impl FnMut()) {
    let certificates = Authority::new("ours").issue(HOST).load();
    let with_secret = Pair::with(via, |node| node.secret("s").encrypt(true));
    for pair in [with_secret, Pair::with(via, |node| node.certificates(certificates.clone()))] {
        exchange(&pair.producer, &pair.consumer, &pair.address);
        check();
    }
}

fn groups(provider: &CryptoProvider) -> Vec<NamedGroup> {
    provider.kx_groups.iter().map(|group| group.name()).collect()
}

#[test]
fn a_program_that_installs_no_provider_gets_the_one_of_its_own_features() {
    isolated(&[], [Via::Poll], |via| {
        exchange_with_each_credential(via, || assert!(CryptoProvider::get_default().is_none()));
        assert_eq!(groups(ClientConfig::builder().crypto_provider()), groups(&ring::default_provider()));
    });
}

/// rustls picks a provider by itself only if the whole program has turned on exactly one. So this is what
/// keeps a program on any provider working.
#[test]
fn the_library_turns_on_no_provider_of_rustls() {
    let _deadline = deadline();
    let tree = "tree --frozen --package tidegate --edges normal --prefix none --format {lib}:{f}";
    let output = Command::new(env!("CARGO")).args(tree.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let crates = String::from_utf8(output.stdout).unwrap();
    assert_eq!(crates.lines().find_map(|line| line.strip_prefix("rustls:")), Some("std"));
}

#[derive(Debug)]
struct CountedRandom(AtomicUsize);

impl SecureRandom for CountedRandom {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        self.0.fetch_add(1, Ordering::SeqCst);
        ring::default_provider().secure_random.fill(bytes)
    }
}

#[test]
fn the_provider_that_a_program_installed_is_used() {
    static RANDOM: CountedRandom = CountedRandom(AtomicUsize::new(0));
    isolated(&[], [Via::Poll], |via| {
        CryptoProvider { secure_random: &RANDOM, ..ring::default_provider() }.install_default().unwrap();
        exchange_with_each_credential(via, || assert!(RANDOM.0.swap(0, Ordering::SeqCst) > 0));
    });
}

#[test]
fn an_installed_provider_without_tls_1_3_is_an_error() {
    isolated(&[], [Via::Poll], |via| {
        CryptoProvider { cipher_suites: Vec::new(), ..ring::default_provider() }.install_default().unwrap();
        let error = via.builder().secret("s").encrypt(true).start().unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["provider that this program installed"]);
    });
}

#[test]
fn a_node_on_ring_is_understood_with_each_cipher_and_group() {
    let node = || Via::Poll.listening().secret("s").encrypt(true).start().unwrap();
    if let Some(role) = role() {
        let (_deadline, index) = (deadline(), role[0].parse::<usize>().unwrap());
        let mut provider = ring::default_provider();
        provider.cipher_suites = vec![provider.cipher_suites[index]];
        provider.kx_groups = vec![provider.kx_groups[index]];
        provider.install_default().unwrap();
        let node = node();
        let mut partition = node.partition("p").open().unwrap();
        Stream::new(3, 40_000).write(&mut partition, 0, 10).unwrap();
        assert!(node.inspect(&role[1]).unwrap().encrypted);
        say(&node.addresses()[0]);
        return partition.finish().wait().unwrap();
    }
    each(0..3, |index| {
        let node = node();
        let mut peer = Process::spawn(format!("{index} {}", node.addresses()[0]));
        let mut gate = gate(&node, &peer.hear().parse().unwrap(), "p", 1);
        assert_eq!(Stream::new(3, 40_000).read(&mut gate).unwrap(), 10);
        peer.succeed();
    });
}

#[test]
fn every_kind_of_key_signs_and_is_told_from_another() {
    let kinds = [
        &rcgen::PKCS_ECDSA_P256_SHA256,
        &rcgen::PKCS_ECDSA_P384_SHA384,
        &rcgen::PKCS_ECDSA_P521_SHA512,
        &rcgen::PKCS_ED25519,
        &rcgen::PKCS_RSA_SHA256,
        &rcgen::PKCS_ML_DSA_44,
        &rcgen::PKCS_ML_DSA_65,
        &rcgen::PKCS_ML_DSA_87,
    ];
    each(kinds, |kind| {
        let authority = Authority::new("ours");
        let pem = authority.issue_for(&KeyPair::generate_for(kind).unwrap(), HOST, 4000);
        let node = || Node::builder().listen("127.0.0.1:0").certificates(pem.load()).start().unwrap();
        assert!(node().inspect(&node().addresses()[0]).unwrap().encrypted);

        let Pem { chain, authorities, .. } = authority.issue(HOST);
        let mixed =
            tidegate::Certificates::from_pem(chain.as_bytes(), pem.key.as_bytes(), authorities.as_bytes());
        assert_error(&mixed.unwrap_err(), ErrorKind::InvalidArgument, &["does not belong"]);
    });
}
