//! Batches between nodes that use TLS, and a gRPC port that asks for a certificate.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tidegate::{Certificates, Node, NodeBuilder};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

use crate::rig::{BATCH_BYTES, BATCH_ROWS, GrpcTls, Rig, Setup, on_each_transport};
use crate::{coalesced, collect, keys, numbered};

/// A certificate and its key, and the new authority that signed it.
struct Pem {
    chain: String,
    key: String,
    authority: String,
}

impl Pem {
    fn new(host: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "the cluster's authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let chain = CertificateParams::new([host.into()]).unwrap().signed_by(&key, &authority).unwrap().pem();
        Self { chain, key: key.serialize_pem(), authority: authority.pem() }
    }

    fn certificates(&self) -> Certificates {
        Certificates::from_pem(self.chain.as_bytes(), self.key.as_bytes(), self.authority.as_bytes()).unwrap()
    }

    fn identity(&self) -> Identity {
        Identity::from_pem(&self.chain, &self.key)
    }
}

fn with_secret(node: NodeBuilder) -> NodeBuilder {
    node.secret("the cluster's secret")
}

async fn check_delivery(setup: Setup, secure: impl Fn(NodeBuilder) -> NodeBuilder) {
    let rig = Rig::with_nodes(
        setup,
        [(); 2].map(|()| secure(Node::builder())),
        GrpcTls::default(),
        vec![numbered(0..50)],
    );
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
    let certificates = Pem::new("127.0.0.1").certificates();
    on_each_transport(async |setup| {
        check_delivery(setup, |node| node.certificates(certificates.clone())).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_fails_with_the_cause_and_never_falls_back() {
    on_each_transport(async |setup| {
        let elsewhere = Pem::new("elsewhere").certificates();
        let misnamed = [(); 2].map(|()| Node::builder().certificates(elsewhere.clone()));
        let plain = [with_secret(Node::builder()), with_secret(Node::builder()).encrypt(false)];
        for (nodes, cause) in [(misnamed, "wrong name"), (plain, "uses TLS")] {
            let error =
                collect(&Rig::with_nodes(setup, nodes, GrpcTls::default(), vec![numbered(0..1)]), coalesced)
                    .await
                    .unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    })
    .await;
}

/// The settings are those of the example in `docs/datafusion.md`.
#[tokio::test(flavor = "multi_thread")]
async fn the_grpc_port_serves_only_a_caller_with_the_clusters_certificate() {
    let (ours, theirs) = (Pem::new("127.0.0.1"), Pem::new("127.0.0.1"));
    let authority = Certificate::from_pem(&ours.authority);
    let server = ServerTlsConfig::new().identity(ours.identity()).client_ca_root(authority.clone());
    let anonymous = ClientTlsConfig::new().ca_certificate(authority);
    on_each_transport(async |setup| {
        let start = |client| {
            let nodes = [(); 2].map(|()| Node::builder().certificates(ours.certificates()));
            Rig::with_nodes(
                setup,
                nodes,
                GrpcTls { server: Some(server.clone()), client },
                vec![numbered(0..5)],
            )
        };
        let member = start(Some(anonymous.clone().identity(ours.identity())));
        assert!(keys(&collect(&member, coalesced).await.unwrap()).eq(0..5 * BATCH_ROWS));

        for client in [None, Some(anonymous.clone()), Some(anonymous.clone().identity(theirs.identity()))] {
            let stranger = start(client);
            let error = collect(&stranger, coalesced).await.unwrap_err().to_string();
            assert!(error.contains(stranger.url.as_str()), "{error}");
        }
    })
    .await;
}
