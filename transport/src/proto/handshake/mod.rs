//! The handshake that starts every connection, on TCP and on Unix sockets. These are its messages, and
//! [`Handshake`] takes one side through them.
//!
//! ```text
//! dialer                          listener
//!   hello (88 bytes)         ──►
//!                            ◄──  hello
//!   proof (32)               ──►
//!                            ◄──  welcome (56): status, process id, upgrade token, proof
//!   choice (1), on TCP only  ──►
//!                            ◄──  choice
//!
//! hello    0 "TIDEGATE"   8 version: u16   10 version again: u16   12 purpose: u8
//!         13 has a secret: u8   14 connections wanted: u8   20 liveness timeout in ms: u32
//!         24 incarnation: u128   40 nonce: 32 bytes   72 upgrade token: u128
//! welcome  0 status: u8   4 process id: u32   8 upgrade token: u128, or 0   24 proof
//! proof    HMAC-SHA-256(secret, role label, dialer's hello, listener's hello)
//! ```
//!
//! A hello's size and its first 12 bytes are the same in every version, so that two nodes of different
//! versions can each name the other's.
//!
//! The dialer proves first, so a stranger gets nothing to guess the secret from.
//!
//! With TLS, all of this runs inside the session, and the proofs use [`bound_secret`] as the secret.

mod machine;

use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{Error, ErrorExt, ErrorKind, Result};
pub use machine::Handshake;

/// The version of the handshake, the frames and the control messages.
pub const WIRE_VERSION: u16 = 2;
/// The first bytes that either side sends.
pub const MAGIC: &[u8; 8] = b"TIDEGATE";
/// The size of a [`Hello`].
pub const HELLO_BYTES: usize = 88;
/// The size of a proof.
pub const PROOF_BYTES: usize = 32;
/// The size of a [`Welcome`].
pub const WELCOME_BYTES: usize = 24 + PROOF_BYTES;
/// The size of the value that stands for one TLS session.
pub const BINDING_BYTES: usize = 32;
/// The first byte of a TLS record of the handshake, and of one with an alert.
pub(crate) const TLS_HANDSHAKE: u8 = 22;
const TLS_ALERT: u8 = 21;

/// Why the dialer calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// For channels on this connection.
    Channels = 1,
    /// For channels, over shared memory if that can be had.
    Upgrade = 2,
    /// For one snapshot of the node's metrics.
    Inspect = 3,
}

/// Each side's first message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Hello {
    pub purpose: Purpose,
    pub has_secret: bool,
    pub connections: u8,
    pub liveness_timeout: Duration,
    /// Random, and new each time a node starts.
    pub incarnation: u128,
    pub nonce: [u8; 32],
    pub token: u128,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the field lies inside its message")
}

fn denied(message: String) -> Error {
    Error::new(ErrorKind::Denied, message)
}

/// The advice when only one of two nodes uses TLS.
pub(crate) const AGREE_ON_TLS: &str =
    "give both nodes the same secret or certificates, and turn encryption off on both or on neither";

pub(crate) fn uses_tls(peer: &str) -> Error {
    denied(format!("{peer} uses TLS, and this node does not; {AGREE_ON_TLS}"))
}

/// Checks the first bytes from `peer`, however few have come.
pub fn check_magic(bytes: &[u8], peer: &str) -> Result<()> {
    if bytes.iter().zip(MAGIC).all(|(got, expected)| got == expected) {
        return Ok(());
    }
    if let [TLS_ALERT] | [TLS_ALERT, 3, ..] = bytes {
        return Err(uses_tls(peer));
    }
    let start = bytes[..bytes.len().min(16)].escape_ascii();
    Err(Error::new(ErrorKind::Protocol, format!("{peer} is not a Tidegate node: it began with \"{start}\"")))
}

/// Fails if `bytes` begin a hello of another version. Any other bytes pass.
pub(crate) fn check_version(bytes: &[u8], peer: &str) -> Result<()> {
    match bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).copied().map(u16::from_le_bytes) {
        Some(version) if version != WIRE_VERSION => Err(denied(format!(
            "{peer} speaks protocol version {version}, and this node version {WIRE_VERSION}; upgrade the older one"
        ))),
        _ => Ok(()),
    }
}

/// A hello that tells the version and nothing else.
pub(crate) fn bare_hello() -> [u8; HELLO_BYTES] {
    let mut bytes = [0; HELLO_BYTES];
    bytes[..8].copy_from_slice(MAGIC);
    bytes[8..10].copy_from_slice(&WIRE_VERSION.to_le_bytes());
    bytes[10..12].copy_from_slice(&WIRE_VERSION.to_le_bytes());
    bytes
}

impl Hello {
    /// Its bytes.
    pub fn encode(&self) -> [u8; HELLO_BYTES] {
        let mut bytes = bare_hello();
        (bytes[12], bytes[13], bytes[14]) = (self.purpose as u8, self.has_secret.into(), self.connections);
        bytes[20..24].copy_from_slice(&(self.liveness_timeout.as_millis() as u32).to_le_bytes());
        bytes[24..40].copy_from_slice(&self.incarnation.to_le_bytes());
        bytes[40..72].copy_from_slice(&self.nonce);
        bytes[72..].copy_from_slice(&self.token.to_le_bytes());
        bytes
    }

    /// Reads `peer`'s hello.
    pub fn decode(bytes: &[u8; HELLO_BYTES], peer: &str) -> Result<Self> {
        check_magic(bytes, peer)?;
        check_version(bytes, peer)?;
        let purpose = [Purpose::Channels, Purpose::Upgrade, Purpose::Inspect]
            .into_iter()
            .find(|p| *p as u8 == bytes[12]);
        let liveness_ms = u32::from_le_bytes(field(bytes, 20));
        Ok(Self {
            purpose: purpose
                .filter(|_| liveness_ms >= 50)
                .ok_or_else(|| Error::protocol(peer, "its hello is malformed"))?,
            has_secret: bytes[13] != 0,
            connections: bytes[14],
            liveness_timeout: Duration::from_millis(liveness_ms.into()),
            incarnation: u128::from_le_bytes(field(bytes, 24)),
            nonce: field(bytes, 40),
            token: u128::from_le_bytes(field(bytes, 72)),
        })
    }

    /// Checks that `peer`, who sent this hello, and this node agree on whether there is a secret.
    pub fn check_secret(&self, have_secret: bool, peer: &str) -> Result<()> {
        match (self.has_secret, have_secret) {
            (true, false) => {
                Err(denied(format!("{peer} needs a shared secret; give this node the same one")))
            }
            (false, true) => {
                Err(denied(format!("{peer} has no shared secret, but this node has; give both the same one")))
            }
            _ => Ok(()),
        }
    }
}

/// Who proves. The label keeps one side's proof from serving as the other's.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    Dialer,
    Listener,
}

/// The secret for the proofs of one TLS session. A relay in the middle has two sessions with different
/// bindings, so a proof that it passes on is wrong.
pub fn bound_secret(secret: &[u8], binding: &[u8; BINDING_BYTES]) -> [u8; PROOF_BYTES] {
    keyed(secret).chain_update(b"tidegate session").chain_update(binding).finalize().into_bytes().into()
}

fn keyed(secret: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret).expect("HMAC takes a key of any length")
}

/// Both hellos, as they were sent.
#[allow(missing_docs)]
pub struct Transcript {
    pub dialer: [u8; HELLO_BYTES],
    pub listener: [u8; HELLO_BYTES],
}

impl Transcript {
    fn mac(&self, role: Role, secret: &[u8]) -> Hmac<Sha256> {
        let label: &[u8] = match role {
            Role::Dialer => b"tidegate dialer",
            Role::Listener => b"tidegate listener",
        };
        keyed(secret).chain_update(label).chain_update(self.dialer).chain_update(self.listener)
    }

    /// The proof that `role` knows `secret`, which is empty if there is none.
    pub fn prove(&self, role: Role, secret: &[u8]) -> [u8; PROOF_BYTES] {
        self.mac(role, secret).finalize().into_bytes().into()
    }

    /// Checks a proof in constant time.
    pub fn verify(&self, role: Role, secret: &[u8], proof: &[u8; PROOF_BYTES]) -> bool {
        self.mac(role, secret).verify_slice(proof).is_ok()
    }
}

/// The listener's answer to a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Status {
    Accepted = 0,
    WrongSecret = 1,
    WrongUser = 2,
    WrongToken = 3,
    TooManyPeers = 4,
    NotObservable = 5,
}

impl Status {
    /// What this status from `peer` means to the dialer.
    pub fn check(self, peer: &str) -> Result<()> {
        let why = match self {
            Self::Accepted => return Ok(()),
            Self::WrongSecret => "the shared secret is wrong; give both nodes the same one",
            Self::WrongUser => {
                "it runs as another user; allow that with allow_user on both nodes, or use tcp:// with a secret"
            }
            Self::WrongToken => "that socket takes no channels; use an address that the node listens on",
            Self::NotObservable => "it is not observable",
            Self::TooManyPeers => {
                let message = format!("{peer} has reached its limit of {} peers", crate::limits::CONNECTIONS);
                return Err(Error::new(ErrorKind::Limit, message));
            }
        };
        Err(denied(format!("{peer} refused the connection: {why}")))
    }
}

/// The listener's second message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Welcome {
    pub status: Status,
    pub pid: u32,
    pub token: u128,
    pub proof: [u8; PROOF_BYTES],
}

impl Welcome {
    /// Its bytes.
    pub fn encode(&self) -> [u8; WELCOME_BYTES] {
        let mut bytes = [0; WELCOME_BYTES];
        bytes[0] = self.status as u8;
        bytes[4..8].copy_from_slice(&self.pid.to_le_bytes());
        bytes[8..24].copy_from_slice(&self.token.to_le_bytes());
        bytes[24..].copy_from_slice(&self.proof);
        bytes
    }

    /// Reads `peer`'s welcome.
    pub fn decode(bytes: &[u8; WELCOME_BYTES], peer: &str) -> Result<Self> {
        use Status::*;
        let statuses = [Accepted, WrongSecret, WrongUser, WrongToken, TooManyPeers, NotObservable];
        let status = statuses.into_iter().find(|status| *status as u8 == bytes[0]);
        Ok(Self {
            status: status
                .ok_or_else(|| denied(format!("{peer} refused the connection with status {}", bytes[0])))?,
            pid: u32::from_le_bytes(field(bytes, 4)),
            token: u128::from_le_bytes(field(bytes, 8)),
            proof: field(bytes, 24),
        })
    }
}

/// What becomes of a TCP connection. Of two nodes, the one with the lower incarnation says
/// whether they have one already, so two that dial each other at once still end up with one.
pub mod choice {
    /// Carry channels on it.
    pub const KEEP: u8 = 1;
    /// Close it: the channels go on the connection that exists, or over shared memory.
    pub const DROP: u8 = 2;
    /// From the dialer: keep it beside the one that exists.
    pub const EXTRA: u8 = 3;

    /// [`KEEP`] or [`DROP`].
    pub fn of(keep: bool) -> u8 {
        if keep { KEEP } else { DROP }
    }
}
