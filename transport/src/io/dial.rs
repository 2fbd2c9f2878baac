//! One attempt to reach an address: finding or making the connections that lead there.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;

use super::call::{Called, call_first, call_unix, look_up, within_deadline};
use super::greeting::{AsyncSocket, Greeting, lost};
use super::net_socket::Secured;
use super::tasks::TaskContext;
use crate::address::AddressKind;
use crate::proto::control::{ConnectionId, Route, THIS_NODE};
use crate::proto::handshake::{Hello, Purpose, choice};
use crate::{Address, Error, ErrorExt, NodeState, Result, Transport, limits};

/// What a host name or a path stood for when it was dialed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Endpoint {
    Net(SocketAddr),
    /// A socket file's device and inode.
    File(u64, u64),
}

/// The connections that a name or a path led to.
struct KnownRoute {
    route: Route,
    /// Of the node that answered on TCP.
    incarnation: Option<u128>,
}

/// Makes the connections that the state machine asks for.
pub(super) struct Connector {
    context: Rc<TaskContext>,
    /// A name is looked up for each new gate. If it still stands for the same, its connections are reused.
    known: RefCell<HashMap<(Address, Endpoint), KnownRoute>>,
}

impl Connector {
    pub(super) fn new(context: Rc<TaskContext>) -> Rc<Self> {
        Rc::new(Self { context, known: RefCell::default() })
    }

    /// The connections that lead to `address`. An error of kind `Unreachable` is worth another try.
    pub(super) async fn connect(&self, address: &Address) -> Result<Route> {
        let local = || within_deadline(&self.context.node, address, self.connect_unix(address, address, 0));
        match &address.0 {
            AddressKind::ThisNode => Ok(vec![THIS_NODE]),
            AddressKind::Net { host, port, tcp_only } => {
                self.connect_net(address, host, *port, *tcp_only).await
            }
            AddressKind::Peer(incarnation) if *incarnation == self.context.node.incarnation => {
                Ok(vec![THIS_NODE])
            }
            AddressKind::Peer(incarnation) => {
                let up = self.context.connections.borrow();
                let route =
                    Route::from_iter(up.iter().filter(|(_, its)| *its == incarnation).map(|(id, _)| *id));
                if route.is_empty() {
                    return Err(lost(&address.to_string())(io::Error::other(
                        "it is not connected to this node",
                    )));
                }
                Ok(route)
            }
            AddressKind::Name(_) => Ok(vec![local().await?]),
            AddressKind::Path(path) => {
                let file = path.metadata().ok().map(|file| Endpoint::File(file.dev(), file.ino()));
                if let Some(route) = self.known(address, |endpoint| file.is_none_or(|file| file == endpoint))
                {
                    return Ok(route);
                }
                let route = vec![local().await?];
                file.inspect(|&file| self.remember(address, file, &route, None));
                Ok(route)
            }
        }
    }

    async fn connect_net(&self, address: &Address, host: &str, port: u16, tcp_only: bool) -> Result<Route> {
        let node = &self.context.node;
        let targets = match look_up(address, host, port).await {
            Ok(targets) => targets,
            // A failing resolver does not cut off a peer that is connected.
            Err(error) => return self.known(address, |_| true).ok_or(error),
        };
        let is_current = |endpoint| matches!(endpoint, Endpoint::Net(target) if targets.contains(&target));
        if let Some(route) = self.known(address, is_current) {
            return Ok(route);
        }
        let purpose = if tcp_only { Purpose::Channels } else { Purpose::Upgrade };
        let called = call_first(node, address, host, &targets, purpose).await?;
        let (target, &Hello { incarnation, connections, .. }) =
            (called.target, called.greeting.handshake.hello());
        let wanted = usize::from(connections).max(node.config.connections).min(limits::PEER_CONNECTIONS);
        let (id, transport) = within_deadline(node, address, self.finish_tcp(called, address, host)).await?;
        let mut route = vec![id];
        if transport == Transport::Tcp {
            route.extend(self.surviving_extras(address, target, incarnation));
            let extra =
                |_| within_deadline(node, address, self.connect_extra(address, host, target, incarnation));
            for outcome in join_all((route.len()..wanted).map(extra)).await {
                route.extend(
                    outcome.inspect_err(|error| log!(WARN, "going on with fewer connections: {error}")),
                );
            }
        }
        self.remember(address, Endpoint::Net(target), &route, Some(incarnation));
        Ok(route)
    }

    /// The newest route that is all up, and that `address` led to through an endpoint that is `current`.
    fn known(&self, address: &Address, current: impl Fn(Endpoint) -> bool) -> Option<Route> {
        let (known, up) = (self.known.borrow(), self.context.connections.borrow());
        let its = known.iter().filter(|((name, endpoint), _)| name == address && current(*endpoint));
        its.map(|(_, known)| &known.route)
            .filter(|route| route.iter().all(|id| up.contains_key(id)))
            .max()
            .cloned()
    }

    /// The extra connections of an earlier route to the same node that are still up.
    fn surviving_extras(&self, address: &Address, target: SocketAddr, incarnation: u128) -> Route {
        let (known, up) = (self.known.borrow(), self.context.connections.borrow());
        let earlier = known.get(&(address.clone(), Endpoint::Net(target)));
        let extras =
            earlier.filter(|known| known.incarnation == Some(incarnation)).map(|known| &known.route[1..]);
        extras.into_iter().flatten().copied().filter(|id| up.contains_key(id)).collect()
    }

    fn remember(&self, address: &Address, endpoint: Endpoint, route: &Route, incarnation: Option<u128>) {
        let (mut known, up) = (self.known.borrow_mut(), self.context.connections.borrow());
        known.retain(|_, known| known.route.iter().any(|id| up.contains_key(id)));
        known.insert((address.clone(), endpoint), KnownRoute { route: route.clone(), incarnation });
    }

    /// Connects to the Unix socket at `socket`, which the user knows as `address`.
    async fn connect_unix(&self, socket: &Address, address: &Address, token: u128) -> Result<ConnectionId> {
        let node = &self.context.node;
        let (greeting, process) = call_unix(node, [socket, address], Purpose::Channels, token).await?;
        let incarnation = greeting.handshake.hello().incarnation;
        if incarnation == node.incarnation {
            return Ok(THIS_NODE);
        }
        let (id, name) = (node.new_id(), format!("{address} ({})", process.name(Some(incarnation))));
        self.context.establish(greeting.established(id, false, name)?).await.map(|()| id)
    }

    /// The last step of a TCP handshake: moves to shared memory, keeps the connection, or settles for
    /// the one that exists.
    async fn finish_tcp(
        &self,
        mut called: Called,
        address: &Address,
        host: &str,
    ) -> Result<(ConnectionId, Transport)> {
        let (incarnation, (pid, token)) =
            (called.greeting.handshake.hello().incarnation, called.greeting.handshake.offer);
        if token != 0 && matches!(address.0, AddressKind::Net { tcp_only: false, .. }) {
            match self.connect_unix(&Address::of_node(pid, incarnation), address, token).await {
                Ok(id) => {
                    called.greeting.handshake.choose(choice::DROP);
                    return called.greeting.part(Ok((id, Transport::Shm))).await;
                }
                Err(error) => log!(DEBUG, "{address} stays on TCP: {error}"),
            }
        }
        let name = self.context.node.config.name_to_check(host);
        let find = |fits| {
            self.context.peers.borrow().find(incarnation, |shown| Secured::may_be(shown, name) == fits)
        };
        // A connection that claims this node under another name must neither be used nor keep this one out.
        let is_extra = find(false).is_some();
        let reservation =
            (!is_extra).then(|| self.context.reserve(incarnation, called.certificate.take())).flatten();
        let (proposal, id) = match &reservation {
            Some(reservation) => (choice::KEEP, reservation.id),
            None => (if is_extra { choice::EXTRA } else { choice::DROP }, self.context.node.new_id()),
        };
        let id = self.propose(called, proposal, id).await?.or_else(|| find(true));
        id.map(|id| (id, Transport::Tcp)).ok_or_else(|| {
            lost(&address.to_string())(io::Error::other(
                "an earlier connection to it is still opening or closing",
            ))
        })
    }

    /// One more connection to the node of `incarnation`, which has just answered at `target`.
    async fn connect_extra(
        &self,
        address: &Address,
        host: &str,
        target: SocketAddr,
        incarnation: u128,
    ) -> Result<ConnectionId> {
        let node = &self.context.node;
        let called = call_first(node, address, host, &[target], Purpose::Channels).await?;
        let is_same = called.greeting.handshake.hello().incarnation == incarnation;
        let id =
            self.propose(called, if is_same { choice::EXTRA } else { choice::DROP }, node.new_id()).await?;
        id.ok_or_else(|| lost(&address.to_string())(io::Error::other("another node answered")))
    }

    /// Says what should become of the connection. If both sides keep it, it is taken into use as `id`.
    async fn propose(&self, called: Called, proposal: u8, id: ConnectionId) -> Result<Option<ConnectionId>> {
        let mut greeting = called.greeting;
        greeting.handshake.choose(proposal);
        greeting.exchange().await?;
        if proposal == choice::DROP || greeting.handshake.choice != choice::KEEP {
            return greeting.part(Ok(None)).await;
        }
        self.context.establish(greeting.established(&self.context.node, id, false)?).await.map(|()| Some(id))
    }
}

/// What the node at `address` says of itself.
pub(super) async fn inspect(node: &NodeState, address: &Address) -> Result<Vec<u8>> {
    async fn fetch(mut greeting: Greeting<impl AsyncSocket>, peer: &str) -> Result<Vec<u8>> {
        let len = greeting.stream.read_u64_le().await.map_err(lost(peer))?;
        if len > limits::SNAPSHOT_BYTES as u64 {
            return Err(Error::protocol(peer, "its snapshot is over the size limit"));
        }
        let mut body = Vec::new();
        (&mut greeting.stream).take(len).read_to_end(&mut body).await.map_err(lost(peer))?;
        greeting.part(Ok(body)).await
    }
    let peer = address.to_string();
    within_deadline(node, address, async {
        match &address.0 {
            AddressKind::ThisNode => Ok((node.describe)(node)),
            AddressKind::Peer(_) => Err(Error::invalid("a node can be inspected only where it listens")),
            AddressKind::Net { host, port, .. } => {
                let targets = look_up(address, host, *port).await?;
                fetch(call_first(node, address, host, &targets, Purpose::Inspect).await?.greeting, &peer)
                    .await
            }
            AddressKind::Name(_) | AddressKind::Path(_) => {
                fetch(call_unix(node, [address; 2], Purpose::Inspect, 0).await?.0, &peer).await
            }
        }
    })
    .await
}
