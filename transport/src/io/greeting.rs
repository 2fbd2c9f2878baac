//! What both sides of a handshake do on their socket.

use std::borrow::Cow;
use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::node::state::{NodeState, random};
use crate::proto::handshake::{BINDING_BYTES, HELLO_BYTES, Hello, Purpose, bound_secret, check_magic};
use crate::{Config, Error, ErrorExt, ErrorKind, Result};

pub(super) trait AsyncSocket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncSocket for T {}

/// The error of a connection that failed before it was up. Unless TLS refused it, it is worth another try.
pub(super) fn lost(peer: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        #[cfg(feature = "tls")]
        if let Some(refusal) = crate::proto::tls::explain_io(&error, peer) {
            return refusal;
        }
        let unreachable =
            |cause: &str| Error::new(ErrorKind::Unreachable, format!("cannot reach {peer}: {cause}"));
        match error.raw_os_error() {
            Some(libc::EMFILE) => Error::os(format_args!("connect to {peer}"), &error),
            _ if error.kind() == io::ErrorKind::UnexpectedEof => unreachable("it closed the connection"),
            _ => unreachable(&error.to_string()).caused_by(&error),
        }
    }
}

/// Writes `bytes`, all the way to the socket.
pub(super) async fn send(stream: &mut impl AsyncSocket, bytes: &[u8], peer: &str) -> Result<()> {
    stream.write_all(bytes).await.map_err(lost(peer))?;
    stream.flush().await.map_err(lost(peer))
}

pub(super) fn cannot_set_up(error: io::Error) -> Error {
    Error::os("set up a connection", &error)
}

/// Sets a TCP socket's options, before it connects or listens.
pub(super) fn tune(socket: &socket2::Socket, config: &Config) -> Result<()> {
    socket.set_tcp_nodelay(true).map_err(|error| Error::os("set TCP_NODELAY", &error))?;
    let Some(name) = &config.congestion_control else { return Ok(()) };
    socket.set_tcp_congestion(name.as_bytes()).map_err(|error| {
        let advice = "see net.ipv4.tcp_allowed_congestion_control";
        Error::invalid(format!("cannot use the congestion control \"{name}\": {error}; {advice}"))
            .caused_by(&error)
    })
}

pub(super) struct Greeting<'a> {
    pub(super) node: &'a NodeState,
    /// What stands for the connection's TLS session, if it has one.
    pub(super) binding: Option<[u8; BINDING_BYTES]>,
}

impl Greeting<'_> {
    /// What the proofs on this connection are made from.
    pub(super) fn secret(&self) -> Cow<'_, [u8]> {
        let secret = self.node.config.secret.as_deref().unwrap_or_default();
        self.binding.map_or(secret.into(), |binding| bound_secret(secret, &binding).to_vec().into())
    }

    /// Sends this node's hello, and returns its bytes.
    pub(super) async fn send(
        &self,
        stream: &mut impl AsyncSocket,
        peer: &str,
        purpose: Purpose,
        token: u128,
    ) -> Result<[u8; HELLO_BYTES]> {
        let hello = Hello {
            purpose,
            has_secret: self.node.config.secret.is_some(),
            connections: self.node.config.connections as u8,
            liveness_timeout: self.node.config.liveness_timeout,
            incarnation: self.node.incarnation,
            nonce: random()?,
            token,
        };
        let bytes = hello.encode();
        send(stream, &bytes, peer).await.map(|()| bytes)
    }

    /// Reads the peer's hello, and gives up at the first byte that shows it is not one.
    pub(super) async fn receive(
        &self,
        stream: &mut impl AsyncSocket,
        peer: &str,
    ) -> Result<[u8; HELLO_BYTES]> {
        let (mut bytes, mut filled) = ([0; HELLO_BYTES], 0);
        while filled < HELLO_BYTES {
            match stream.read(&mut bytes[filled..]).await.map_err(lost(peer))? {
                0 => return Err(lost(peer)(io::ErrorKind::UnexpectedEof.into())),
                len => filled += len,
            }
            check_magic(&bytes[..filled], peer)?;
        }
        Ok(bytes)
    }

    pub(super) fn check(&self, bytes: &[u8; HELLO_BYTES], peer: &str) -> Result<Hello> {
        let hello = Hello::decode(bytes, peer)?;
        hello.check_secret(self.node.config.secret.is_some(), peer).map(|()| hello)
    }
}
