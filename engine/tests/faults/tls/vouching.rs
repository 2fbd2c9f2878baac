//! What a certificate in the list of authorities vouches for.

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, KeyUsagePurpose, date_time_ymd};
use tidegate::{ErrorKind, Node};

use super::HOST;
use super::authority::{Authority, Pem, authority_params};
use crate::support::{assert_error, deadline};

/// A self-signed certificate for [`HOST`], which is an authority's but for `change`.
fn listed(name: &str, change: impl FnOnce(&mut CertificateParams)) -> Authority {
    let mut params = authority_params(name);
    params.subject_alt_names = CertificateParams::new([HOST.into()]).unwrap().subject_alt_names;
    change(&mut params);
    Authority::self_signed(params, KeyPair::generate().unwrap())
}

/// How a node that lists `authorities` answers one that shows `shown`: as the dialer, and as the listener.
fn verdicts(authorities: &[&Authority], shown: Pem) -> [tidegate::Result<()>; 2] {
    let sound = Authority::new("sound");
    let start = |pem: Pem| Node::builder().listen("127.0.0.1:0").certificates(pem.load()).start().unwrap();
    let (judge, peer) = (start(sound.issue(HOST).trusting(authorities)), start(shown.trusting(&[&sound])));
    [(&judge, &peer), (&peer, &judge)]
        .map(|(dialer, listener)| dialer.inspect(&listener.addresses()[0]).map(drop))
}

#[track_caller]
fn assert_accepted(authorities: &[&Authority], shown: Pem) {
    for verdict in verdicts(authorities, shown) {
        verdict.unwrap();
    }
}

#[track_caller]
fn assert_refused(authorities: &[&Authority], shown: Pem, cause: &str) {
    for verdict in verdicts(authorities, shown) {
        assert_error(&verdict.unwrap_err(), ErrorKind::Denied, &[cause]);
    }
}

#[test]
fn a_certificate_that_is_no_authority_vouches_for_itself_alone() {
    let _deadline = deadline();
    for is_ca in [IsCa::ExplicitNoCa, IsCa::NoCa] {
        let [first, second] = ["first", "second"].map(|name| listed(name, |params| params.is_ca = is_ca));
        let both = [&first, &second];
        assert_accepted(&both, first.itself());
        assert_accepted(&both, second.itself());
        assert_refused(&both, second.issue(HOST), "not signed by an authority");
    }
}

#[test]
fn an_authority_whose_key_may_not_sign_certificates_vouches_for_none() {
    let _deadline = deadline();
    let [signer, other] = [KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign]
        .map(|usage| listed("ours", |params| params.key_usages = vec![usage]));
    assert_accepted(&[&signer], signer.issue(HOST));
    assert_refused(&[&other], other.issue(HOST), "not signed by an authority");
}

#[test]
fn an_authority_vouches_only_while_it_is_valid() {
    let _deadline = deadline();
    let key = KeyPair::generate().unwrap().serialize_pem();
    let [expired, current, early] = [(1990, 2001), (2001, 3000), (3000, 4000)].map(|(from, until)| {
        let mut params = authority_params("renewed");
        (params.not_before, params.not_after) = (date_time_ymd(from, 1, 1), date_time_ymd(until, 1, 1));
        Authority::self_signed(params, KeyPair::from_pem(&key).unwrap())
    });
    assert_refused(&[&expired, &Authority::new("another")], expired.issue(HOST), "has expired");
    assert_refused(&[&early], early.issue(HOST), "not valid yet");
    assert_accepted(&[&expired, &early, &current], expired.issue(HOST));
}

#[test]
fn an_authority_is_held_to_its_path_length() {
    let _deadline = deadline();
    let [direct, indirect] = [0, 1]
        .map(|most| listed("root", |params| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(most))));
    let through_intermediate = |root: &Authority| {
        let pem = root.intermediate().issue(HOST);
        Pem { chain: pem.chain + &pem.authorities + &root.itself().chain, ..pem }
    };
    assert_accepted(&[&direct], direct.issue(HOST));
    assert_accepted(&[&indirect], through_intermediate(&indirect));
    assert_refused(&[&direct], through_intermediate(&direct), "no TLS session");
}
