//! A TCP connection during its handshake, inside TLS if the node asks for that.

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream};

use super::greeting::{AsyncSocket, Greeting, cannot_set_up, lost};
use super::mailbox::{Established, PeerSocket};
use super::tcp::TcpConnection;
use crate::proto::control::ConnectionId;
use crate::proto::handshake::{
    BINDING_BYTES, HELLO_BYTES, Hello, MAGIC, TLS_HANDSHAKE, bare_hello, check_version, uses_tls,
};
use crate::proto::{Connection, Stream};
use crate::{NodeState, Peer, Result, Transport};

pub(super) trait NetSocket: AsyncSocket {
    /// The bare socket, and the stream that must wrap whatever is sent on it.
    fn into_parts(self: Box<Self>, peer: &str) -> (TcpStream, Option<Box<dyn Stream>>);
}

impl NetSocket for TcpStream {
    fn into_parts(self: Box<Self>, _: &str) -> (TcpStream, Option<Box<dyn Stream>>) {
        (*self, None)
    }
}

/// A connection that is ready for Tidegate's own handshake.
pub(super) struct Secured {
    pub(super) stream: Box<dyn NetSocket>,
    /// With TLS: a value that only the two ends of this session know.
    pub(super) binding: Option<[u8; BINDING_BYTES]>,
    /// The peer's verified certificate, if it has one.
    pub(super) certificate: Option<Vec<u8>>,
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS needs the node and the host"))]
impl Secured {
    fn plain(socket: TcpStream) -> Self {
        Self { stream: Box::new(socket), binding: None, certificate: None }
    }

    pub(super) async fn connect(node: &NodeState, socket: TcpStream, host: &str, peer: &str) -> Result<Self> {
        #[cfg(feature = "tls")]
        if let Some(credentials) = &node.credentials {
            return super::tls::connect(credentials, socket, node.config.name_to_check(host), peer).await;
        }
        Ok(Self::plain(socket))
    }

    /// Calls `on_tls` as soon as the client has begun a TLS handshake.
    pub(super) async fn accept(
        node: &NodeState,
        socket: TcpStream,
        peer: &str,
        on_tls: impl FnOnce(),
    ) -> Result<Self> {
        let mut first = [0; HELLO_BYTES];
        let len = socket.peek(&mut first).await.map_err(lost(peer))?;
        // Also a node that uses TLS tells its version in the clear, which is the first thing to put right.
        if let Err(error) = check_version(&first[..len], peer) {
            close_gently(socket, &bare_hello(), node).await;
            return Err(error);
        }
        let begins_tls = first[0] == TLS_HANDSHAKE;
        begins_tls.then(on_tls);
        #[cfg(feature = "tls")]
        if let Some(credentials) = &node.credentials {
            return super::tls::accept(node, credentials, socket, peer).await;
        }
        if begins_tls {
            // This is no TLS record, from which the client can tell what is wrong.
            close_gently(socket, MAGIC, node).await;
            return Err(uses_tls(peer));
        }
        Ok(Self::plain(socket))
    }

    /// Whether a peer with `certificate` may stand for `host`.
    pub(super) fn may_be(certificate: Option<&[u8]>, host: &str) -> bool {
        #[cfg(feature = "tls")]
        if let Some(certificate) = certificate {
            return super::tls::names(certificate, host);
        }
        true
    }
}

impl Greeting<Box<dyn NetSocket>> {
    /// Hands the connection over, once its handshake is finished.
    pub(super) fn established(
        self,
        node: &NodeState,
        id: ConnectionId,
        accepted: bool,
    ) -> Result<Established> {
        let (&Hello { incarnation, liveness_timeout, .. }, name) =
            (self.handshake.hello(), &self.handshake.peer);
        let (socket, stream) = self.stream.into_parts(name);
        let protocol = Connection::new(name.as_str().into(), node.config.liveness_timeout, liveness_timeout);
        let connection = TcpConnection::new(socket.into_std().map_err(cannot_set_up)?, stream, protocol);
        let socket = PeerSocket::Tcp(Box::new(connection));
        let peer = Peer { name: name.clone(), transport: Transport::Tcp };
        Ok(Established { id, socket, peer, incarnation, accepted })
    }
}

impl Greeting<UnixStream> {
    /// Hands the connection over, once its handshake is finished. The peer goes by `name` from now on.
    pub(super) fn established(self, id: ConnectionId, accepted: bool, name: String) -> Result<Established> {
        let socket = PeerSocket::Unix(self.stream.into_std().map_err(cannot_set_up)?);
        let (peer, incarnation) =
            (Peer { name, transport: Transport::Shm }, self.handshake.hello().incarnation);
        Ok(Established { id, socket, peer, incarnation, accepted })
    }
}

/// Sends `last`, and reads until the client closes. Closing with bytes unread would reset the connection,
/// and the client might never see why it was refused.
pub(super) async fn close_gently(mut socket: TcpStream, last: &[u8], node: &NodeState) {
    let part = async {
        socket.write_all(last).await?;
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(node.config.handshake_timeout / 10, part).await;
}
