//! Which TCP connection leads to which node, so that two nodes keep only one between them even if
//! they dial each other at once. Handshakes consult it in their last step. The extra connections that
//! the `connections` setting asks for are not in it.

use foldhash::HashMap;

use super::control::ConnectionId;

struct PeerEntry {
    incarnation: u128,
    /// What the peer showed on this connection, if it uses certificates.
    certificate: Option<Vec<u8>>,
    /// Its handshake is over.
    is_up: bool,
    /// The peer has passed a listener while the handshake ran.
    admitted: bool,
}

/// One node's TCP connections, those that are up and those that are about to be.
pub(crate) struct Peers {
    own_incarnation: u128,
    connections: HashMap<ConnectionId, PeerEntry>,
}

impl Peers {
    pub(crate) fn new(own_incarnation: u128) -> Self {
        Self { own_incarnation, connections: HashMap::default() }
    }

    /// Holds a place for connection `id` to a peer. The node with the lower incarnation decides: if
    /// that is this one, and it has a connection to the peer, the answer is false.
    pub(crate) fn reserve(
        &mut self,
        id: ConnectionId,
        incarnation: u128,
        certificate: Option<Vec<u8>>,
    ) -> bool {
        let refused = self.own_incarnation < incarnation
            && self.connections.values().any(|entry| entry.incarnation == incarnation);
        if !refused {
            self.connections
                .insert(id, PeerEntry { incarnation, certificate, is_up: false, admitted: false });
        }
        !refused
    }

    /// The handshake of `id` is over. True if its peer has passed a listener meanwhile.
    pub(crate) fn confirm(&mut self, id: ConnectionId) -> bool {
        self.connections.get_mut(&id).is_some_and(|entry| {
            entry.is_up = true;
            entry.admitted
        })
    }

    /// Frees the place of `id`, unless its handshake ended well.
    pub(crate) fn withdraw(&mut self, id: ConnectionId) {
        if self.connections.get(&id).is_some_and(|entry| !entry.is_up) {
            self.remove(id);
        }
    }

    pub(crate) fn remove(&mut self, id: ConnectionId) {
        self.connections.remove(&id);
    }

    /// A peer has passed a listener. Returns its connections that are up.
    pub(crate) fn admit(&mut self, incarnation: u128) -> Vec<ConnectionId> {
        let its = self.connections.iter_mut().filter(|(_, entry)| entry.incarnation == incarnation);
        its.filter_map(|(id, entry)| {
            entry.admitted = true;
            entry.is_up.then_some(*id)
        })
        .collect()
    }

    /// The newest connection to a peer that is up, and whose certificate `fits`. Any peer can claim another's
    /// incarnation, but not its name.
    pub(crate) fn find(
        &self,
        incarnation: u128,
        fits: impl Fn(Option<&[u8]>) -> bool,
    ) -> Option<ConnectionId> {
        let its =
            self.connections.iter().filter(|(_, entry)| entry.is_up && entry.incarnation == incarnation);
        its.filter(|(_, entry)| fits(entry.certificate.as_deref())).map(|(id, _)| *id).max()
    }
}
