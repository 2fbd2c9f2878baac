//! Both sides of the TLS handshake, which comes before Tidegate's own.

use std::io;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::greeting::lost;
use super::net_socket::{NetSocket, Secured, close_gently};
use crate::node::tls::Credentials;
use crate::proto::Stream;
use crate::proto::handshake::BINDING_BYTES;
use crate::proto::tls::TlsStream;
use crate::{Error, ErrorExt, ErrorKind, NodeState, Result};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-tidegate-secret-proof";

impl NetSocket for tokio_rustls::TlsStream<TcpStream> {
    fn into_parts(self: Box<Self>, peer: &str) -> (TcpStream, Option<Box<dyn Stream>>) {
        fn split(parts: (TcpStream, impl Into<rustls::Connection>)) -> (TcpStream, rustls::Connection) {
            (parts.0, parts.1.into())
        }
        let (socket, session) = match *self {
            Self::Client(stream) => split(stream.into_inner()),
            Self::Server(stream) => split(stream.into_inner()),
        };
        (socket, Some(Box::new(TlsStream::new(session, peer.into()))))
    }
}

pub(super) async fn connect(
    credentials: &Credentials,
    socket: TcpStream,
    host: &str,
    peer: &str,
) -> Result<Secured> {
    let name = match credentials {
        Credentials::Certificates(_) => server_name(host)?,
        // Nothing checks it, and an address is not sent to the listener as a name would be.
        Credentials::Secret(_) => std::net::Ipv4Addr::UNSPECIFIED.into(),
    };
    let stream = TlsConnector::from(credentials.current().dialer).connect(name, socket).await;
    let stream = stream.map_err(lost(peer))?;
    let binding = stream.get_ref().1.export_keying_material([0; BINDING_BYTES], EXPORTER_LABEL, None);
    session(credentials, stream.into(), binding, peer)
}

pub(super) async fn accept(
    node: &NodeState,
    credentials: &Credentials,
    socket: TcpStream,
    peer: &str,
) -> Result<Secured> {
    let stream = match TlsAcceptor::from(credentials.current().listener).accept(socket).into_fallible().await
    {
        Ok(stream) => stream,
        Err((error, socket)) => {
            // The client has been sent an alert.
            close_gently(socket, b"", node).await;
            return Err(lost(peer)(error));
        }
    };
    let binding = stream.get_ref().1.export_keying_material([0; BINDING_BYTES], EXPORTER_LABEL, None);
    session(credentials, stream.into(), binding, peer)
}

fn session(
    credentials: &Credentials,
    stream: tokio_rustls::TlsStream<TcpStream>,
    binding: Result<[u8; BINDING_BYTES], rustls::Error>,
    peer: &str,
) -> Result<Secured> {
    let binding = binding.map_err(|error| lost(peer)(io::Error::other(error)))?;
    let chain = stream.get_ref().1.peer_certificates();
    let chain = chain.filter(|_| matches!(credentials, Credentials::Certificates(_)));
    let certificate = chain.and_then(<[_]>::first).map(|certificate| certificate.to_vec());
    Ok(Secured { stream: Box::new(stream), binding: Some(binding), certificate })
}

fn server_name(host: &str) -> Result<ServerName<'static>> {
    let without_zone = host.split('%').next().unwrap_or(host);
    ServerName::try_from(without_zone.to_owned()).map_err(|_| {
        Error::new(ErrorKind::InvalidAddress, format!("no certificate can have the name \"{host}\""))
    })
}

/// Whether `certificate`, which a handshake has verified, is valid for `host`.
pub(super) fn names(certificate: &[u8], host: &str) -> bool {
    let certificate = CertificateDer::from(certificate);
    match (ParsedCertificate::try_from(&certificate), server_name(host)) {
        (Ok(certificate), Ok(name)) => rustls::client::verify_server_name(&certificate, &name).is_ok(),
        _ => false,
    }
}
