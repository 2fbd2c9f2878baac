//! Batches between nodes that use TLS.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tidegate::{Certificates, Node, NodeBuilder};

use crate::rig::{BATCH_BYTES, BATCH_ROWS, Rig, Setup, on_each_transport};
use crate::{coalesced, collect, keys, numbered};

/// Certificates for `host`, which trust their own new authority.
fn certificates(host: &str) -> Certificates {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "the cluster's authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let chain = CertificateParams::new([host.into()]).unwrap().signed_by(&key, &authority).unwrap().pem();
    Certificates::from_pem(chain.as_bytes(), key.serialize_pem().as_bytes(), authority.pem().as_bytes())
        .unwrap()
}

fn with_secret(node: NodeBuilder) -> NodeBuilder {
    node.secret("the cluster's secret").encrypt(true)
}

async fn check_delivery(setup: Setup, secure: impl Fn(NodeBuilder) -> NodeBuilder) {
    let rig = Rig::with_nodes(setup, [(); 2].map(|()| secure(Node::builder())), vec![numbered(0..50)]);
    assert!(keys(&collect(&rig, coalesced).await.unwrap()).eq(0..50 * BATCH_ROWS));
    let coordinator = rig.nodes[1].metrics();
    assert!(coordinator.encrypted);
    assert_eq!(coordinator.received_bytes > 50 * BATCH_BYTES as u64, setup.tcp_only);
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_travel_under_the_secret_alone() {
    on_each_transport(async |setup| check_delivery(setup, with_secret).await).await;
}

/// The worker announces a wildcard, so this passes only if the host of its URL is dialed and checked.
#[tokio::test(flavor = "multi_thread")]
async fn a_workers_certificate_is_for_the_host_of_its_url() {
    let certificates = certificates("127.0.0.1");
    on_each_transport(async |setup| {
        check_delivery(setup, |node| node.certificates(certificates.clone())).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_fails_with_the_cause_and_never_falls_back() {
    on_each_transport(async |setup| {
        let elsewhere = certificates("elsewhere");
        let misnamed = [(); 2].map(|()| Node::builder().certificates(elsewhere.clone()));
        let plain = [with_secret(Node::builder()), Node::builder().secret("the cluster's secret")];
        for (nodes, cause) in [(misnamed, "wrong name"), (plain, "uses TLS")] {
            let error =
                collect(&Rig::with_nodes(setup, nodes, vec![numbered(0..1)]), coalesced).await.unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    })
    .await;
}
