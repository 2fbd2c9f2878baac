//! What both sides of a handshake do on their socket.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::node::state::{NodeState, random};
use crate::proto::handshake::{BINDING_BYTES, HELLO_BYTES, Handshake, Purpose, Role};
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

/// A handshake on its socket.
pub(super) struct Greeting<S> {
    pub(super) stream: S,
    pub(super) handshake: Handshake,
}

impl<S: AsyncSocket> Greeting<S> {
    /// See [`Handshake::new`].
    pub(super) fn new(
        node: &NodeState,
        stream: S,
        side: (Role, Purpose, u128),
        binding: Option<[u8; BINDING_BYTES]>,
        peer: &str,
    ) -> Result<Self> {
        Ok(Self { stream, handshake: Handshake::new(node, side, binding, random()?, peer.into()) })
    }

    /// Writes the handshake's output, all the way to the socket.
    pub(super) async fn send(&mut self) -> Result<()> {
        let Self { stream, handshake } = self;
        stream.write_all(&std::mem::take(&mut handshake.output)).await.map_err(lost(&handshake.peer))?;
        stream.flush().await.map_err(lost(&handshake.peer))
    }

    /// Sends, and then reads the peer's next message.
    pub(super) async fn exchange(&mut self) -> Result<()> {
        self.send().await?;
        let mut bytes = [0; HELLO_BYTES];
        loop {
            let read = self.stream.read(&mut bytes[..self.handshake.wanted_bytes()]).await;
            let read =
                read.and_then(|len| if len > 0 { Ok(len) } else { Err(io::ErrorKind::UnexpectedEof.into()) });
            let len = read.map_err(lost(&self.handshake.peer))?;
            match self.handshake.receive(&bytes[..len]) {
                Ok(false) => {}
                Ok(true) => return Ok(()),
                Err(error) => return self.part(Err(error)).await,
            }
        }
    }

    /// Sends what is left, and closes the sending side, which ends a TLS session in order.
    pub(super) async fn part<T>(&mut self, outcome: T) -> T {
        if self.send().await.is_ok() {
            let _ = self.stream.shutdown().await;
        }
        outcome
    }
}
