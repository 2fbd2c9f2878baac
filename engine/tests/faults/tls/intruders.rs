//! Peers that speak good TLS, and are not who they seem.
#![expect(deprecated, reason = "the tests have rustls on ring, as many programs still do")]

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, ServerConfig, ServerConnection, SignatureScheme,
    StreamOwned,
};
use tidegate::{ErrorKind, Node};
use tidegate_testkit::until;
use tidegate_transport::proto::handshake::{
    BINDING_BYTES, HELLO_BYTES, Hello, MAGIC, PROOF_BYTES, Role, Transcript, WELCOME_BYTES, bound_secret,
    choice,
};

use super::authority::{Authority, Pem};
use super::{HOST, refusal};
use crate::common::Via;
use crate::common::handshake::{hello, socket_of};
use crate::support::{assert_error, deadline, exchange};

/// Believes any listener.
#[derive(Debug)]
struct Credulous {
    wants_raw_key: bool,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Credulous {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        unreachable!("the node has only TLS 1.3")
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        default_provider().signature_verification_algorithms.supported_schemes()
    }

    fn requires_raw_public_keys(&self) -> bool {
        self.wants_raw_key
    }
}

type Client = StreamOwned<ClientConnection, TcpStream>;

/// Without `pem`, it dials as a node with only the secret does.
fn dial(node: &Node, pem: Option<&Pem>) -> Client {
    let verifier = Arc::new(Credulous { wants_raw_key: pem.is_none() });
    let config =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let config = config.unwrap().dangerous().with_custom_certificate_verifier(verifier);
    let config = match pem {
        None => config.with_no_client_auth(),
        Some(pem) => {
            let chain = vec![CertificateDer::from_pem_slice(pem.chain.as_bytes()).unwrap()];
            config
                .with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(pem.key.as_bytes()).unwrap())
                .unwrap()
        }
    };
    let session = ClientConnection::new(config.into(), HOST.try_into().unwrap()).unwrap();
    StreamOwned::new(session, TcpStream::connect(socket_of(&node.addresses()[0])).unwrap())
}

fn pass<const N: usize>(from: &mut impl Read, to: &mut impl Write) -> [u8; N] {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).unwrap();
    to.write_all(&bytes).and_then(|()| to.flush()).unwrap();
    bytes
}

#[test]
fn a_relay_that_ends_tls_on_both_sides_cannot_pass_the_proof_on() {
    let _deadline = deadline();
    let [producer, consumer] = [(); 2].map(|()| Via::Uring.listening().secret("s").start().unwrap());
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", relay.local_addr().unwrap()).parse().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let key =
                PrivateKeyDer::from_pem_slice(Authority::new("any").issue(HOST).key.as_bytes()).unwrap();
            let key = rustls::crypto::ring::sign::any_supported_type(&key).unwrap();
            let shown = CertifiedKey::new(vec![key.public_key().unwrap().to_vec().into()], key);
            let resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(shown.into()));
            let config = ServerConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions();
            let config = config.unwrap().with_no_client_auth().with_cert_resolver(resolver);
            let mut near =
                StreamOwned::new(ServerConnection::new(config.into()).unwrap(), relay.accept().unwrap().0);
            let mut far = dial(&producer, None);
            assert!(pass::<HELLO_BYTES>(&mut near, &mut far).starts_with(MAGIC));
            assert!(pass::<HELLO_BYTES>(&mut far, &mut near).starts_with(MAGIC));
            pass::<PROOF_BYTES>(&mut near, &mut far);
            pass::<WELCOME_BYTES>(&mut far, &mut near);
        });
        assert_error(&refusal(&consumer, &address), ErrorKind::Denied, &["secret is wrong", "ends TLS"]);
    });
}

/// Shakes hands as the node of `incarnation`, up to the welcome. Returns the listener's incarnation too.
fn pose_as(incarnation: u128, node: &Node, pem: &Pem) -> (Client, u128) {
    let mut client = dial(node, Some(pem));
    let own = Hello { incarnation, ..Hello::decode(&hello(), "").unwrap() };
    let mut transcript = Transcript { dialer: own.encode(), listener: [0; HELLO_BYTES] };
    client.write_all(&transcript.dialer).unwrap();
    client.read_exact(&mut transcript.listener).unwrap();
    let binding =
        client.conn.export_keying_material([0; BINDING_BYTES], b"EXPORTER-tidegate-secret-proof", None);
    client.write_all(&transcript.prove(Role::Dialer, &bound_secret(b"", &binding.unwrap()))).unwrap();
    client.read_exact(&mut [0; WELCOME_BYTES]).unwrap();
    (client, Hello::decode(&transcript.listener, "").unwrap().incarnation)
}

#[test]
fn a_trusted_peer_cannot_take_the_place_of_another() {
    let _deadline = deadline();
    let authority = Authority::new("ours");
    let nodes =
        [(); 2].map(|()| Via::Uring.listening().certificates(authority.issue(HOST).load()).start().unwrap());
    let intruder = authority.issue("elsewhere");
    let mut nodes = nodes.map(|node| (pose_as(1, &node, &intruder).1, node));
    // The node with the lower incarnation is the one that would settle for a connection that exists.
    nodes.sort_by_key(|(incarnation, _)| *incarnation);
    let [(_, consumer), (incarnation, producer)] = nodes;
    let (mut client, _) = pose_as(incarnation, &consumer, &intruder);
    client.write_all(&[choice::KEEP]).unwrap();
    assert_eq!(pass(&mut client, &mut std::io::sink()), [choice::KEEP]);
    until(|| consumer.metrics().connections == 1);

    exchange(&producer, &consumer, &producer.addresses()[0]);
}

#[test]
fn a_session_ends_with_close_notify_whatever_ends_it() {
    let (_deadline, authority) = (deadline(), Authority::new("ours"));
    let not_a_frame = [&[choice::KEEP][..], &[0xff; 64]].concat();
    for last in [&[choice::DROP][..], &not_a_frame, &[choice::KEEP]] {
        let node = Via::Uring.listening().certificates(authority.issue(HOST).load()).start().unwrap();
        let (mut client, _) = pose_as(1, &node, &authority.issue("elsewhere"));
        client.write_all(last).unwrap();
        std::thread::scope(|scope| {
            if last == [choice::KEEP] {
                until(|| node.metrics().connections == 1);
                scope.spawn(|| node.shutdown());
            }
            // Without the alert, rustls reports an unexpected end.
            client.read_to_end(&mut Vec::new()).unwrap();
            drop(client);
        });
    }
}
