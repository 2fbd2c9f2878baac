//! What both sides of a handshake do on their socket.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::node::state::{NodeState, random};
use crate::proto::handshake::{HELLO_BYTES, Hello, Purpose, check_magic};
use crate::{Config, Error, ErrorExt, ErrorKind, Features, Result};

pub(super) trait AsyncSocket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncSocket for T {}

/// The error of a connection that failed before it was up. It is worth another try.
pub(super) fn lost(peer: &str) -> impl Fn(io::Error) -> Error {
    move |error| match error.raw_os_error() {
        Some(libc::EMFILE) => Error::os(format_args!("connect to {peer}"), &error),
        _ => Error::new(ErrorKind::Unreachable, format!("cannot reach {peer}: {error}")).caused_by(&error),
    }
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

pub(super) struct Greeting<'a>(pub(super) &'a NodeState);

impl Greeting<'_> {
    pub(super) fn secret(&self) -> &[u8] {
        self.0.config.secret.as_deref().unwrap_or_default()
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
            features: Features::SUPPORTED,
            has_secret: self.0.config.secret.is_some(),
            liveness_timeout: self.0.config.liveness_timeout,
            incarnation: self.0.incarnation,
            nonce: random()?,
            token,
        };
        let bytes = hello.encode();
        stream.write_all(&bytes).await.map(|()| bytes).map_err(lost(peer))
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
                0 => return Err(lost(peer)(io::Error::other("it closed the connection"))),
                len => filled += len,
            }
            check_magic(&bytes[..filled], peer)?;
        }
        Ok(bytes)
    }

    pub(super) fn check(&self, bytes: &[u8; HELLO_BYTES], peer: &str) -> Result<Hello> {
        let hello = Hello::decode(bytes, peer)?;
        hello.check_secret(self.0.config.secret.is_some(), peer).map(|()| hello)
    }
}
