//! A node's settings.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Address, Error, ErrorExt, Result, limits};

/// What runs a node's TCP connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Driver {
    /// io_uring where the host allows it, else polling. It takes Linux 5.10, and a build for glibc.
    #[default]
    Auto,
    /// io_uring, receiving into registered buffers. Starting fails where it is forbidden.
    Uring,
    /// Readiness polling on plain sockets.
    Poll,
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Poll => "poll",
        })
    }
}

/// Whether a partition's records are compressed on TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// They travel as they are.
    #[default]
    None,
    /// With LZ4, for as long as they shrink and the link is slower than the compressor.
    Lz4,
}

/// The settings behind `tidegate::NodeBuilder`, which documents each.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Config {
    pub listen: Vec<Address>,
    pub budget_bytes: usize,
    pub max_window_bytes: Option<usize>,
    pub secret: Option<Vec<u8>>,
    pub insecure: bool,
    /// `None` unless the user has chosen.
    pub encrypt: Option<bool>,
    #[cfg(feature = "tls")]
    pub certificates: Option<crate::Certificates>,
    pub tls_name: Option<String>,
    pub allowed_users: Vec<u32>,
    pub observable: bool,
    pub serve_dialed_peers: bool,
    pub driver: Driver,
    pub caller_driven: bool,
    pub io_threads: usize,
    pub connections: usize,
    pub zero_copy_send: bool,
    pub io_cpus: Vec<usize>,
    pub congestion_control: Option<String>,
    pub huge_pages: bool,
    pub liveness_timeout: Duration,
    pub handshake_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            budget_bytes: 256 << 20,
            max_window_bytes: None,
            secret: None,
            insecure: false,
            encrypt: None,
            #[cfg(feature = "tls")]
            certificates: None,
            tls_name: None,
            allowed_users: Vec::new(),
            observable: true,
            serve_dialed_peers: false,
            driver: Driver::Auto,
            caller_driven: false,
            io_threads: 1,
            connections: 1,
            zero_copy_send: false,
            io_cpus: Vec::new(),
            congestion_control: None,
            huge_pages: false,
            liveness_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(5),
        }
    }
}

impl Config {
    fn has_certificates(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.certificates.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }

    /// Whether a TCP peer must prove who it is.
    fn authenticates(&self) -> bool {
        self.secret.is_some() || self.has_certificates()
    }

    /// Whether TCP connections are to run inside TLS. A build without the feature cannot comply.
    pub(crate) fn wants_tls(&self) -> bool {
        self.has_certificates() || (self.secret.is_some() && self.encrypt != Some(false))
    }

    /// The name that the certificate of a listener at `host` must have.
    pub(crate) fn name_to_check<'a>(&'a self, host: &'a str) -> &'a str {
        self.tls_name.as_deref().unwrap_or(host)
    }

    /// Whether the node listens only on loopback, and lets in only those users there that `shm://` would.
    pub(crate) fn is_private(&self) -> bool {
        !self.authenticates() && !self.insecure
    }

    /// Why no connection may leave loopback: it would be in the clear, and the user has not asked for that.
    pub(crate) fn missing_tls(&self) -> Option<&'static str> {
        (self.wants_tls() && !cfg!(feature = "tls")).then_some(
            "beyond loopback a secret means TLS, which this build lacks; turn on the cargo feature `tls`, or \
             set encrypt(false) to send records in the clear",
        )
    }

    pub(crate) fn check(&self) -> Result<()> {
        let timeouts = Duration::from_millis(50)..=Duration::from_secs(86_400);
        if self.budget_bytes < limits::MIN_BUDGET_BYTES {
            let (given, least) = (self.budget_bytes, limits::MIN_BUDGET_BYTES);
            let message = format!(
                "a memory budget of {given} bytes is too small; set memory_budget_bytes to {least} or more"
            );
            return Err(Error::new(crate::ErrorKind::Budget, message));
        }
        let fault = if self.encrypt == Some(true) && !cfg!(feature = "tls") {
            "encrypt needs the cargo feature `tls`"
        } else if self.encrypt == Some(true) && !self.authenticates() {
            "encrypt needs a shared secret or certificates, or anybody could be the peer"
        } else if self.tls_name.is_some() && !self.has_certificates() {
            "tls_name needs certificates"
        } else if self.secret.as_ref().is_some_and(Vec::is_empty) {
            "the secret is empty"
        } else if self.max_window_bytes.is_some_and(|bytes| bytes < limits::MIN_CREDIT_BYTES as usize) {
            "max_window_bytes must be 6 KiB or more, which every channel has"
        } else if !(1..=64).contains(&self.io_threads) {
            "io_threads must be from 1 to 64"
        } else if !(1..=limits::PEER_CONNECTIONS).contains(&self.connections) {
            "connections must be from 1 to 64"
        } else if self.zero_copy_send && (self.driver == Driver::Poll || self.caller_driven) {
            "zero_copy_send needs the io_uring driver"
        } else if self.caller_driven && (self.driver == Driver::Uring || self.io_threads > 1) {
            "caller_driven needs the polling driver and one I/O thread"
        } else if !timeouts.contains(&self.liveness_timeout) || !timeouts.contains(&self.handshake_timeout) {
            "liveness_timeout and handshake_timeout must be from 50 ms to a day"
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }
}
