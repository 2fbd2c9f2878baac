//! How a channel or a partition ended.

use std::sync::OnceLock;

use crate::{Error, Result};

/// Why nothing more will flow.
#[derive(Clone, Debug)]
pub enum EndReason {
    /// The consumer read everything, up to and including the producer's last event.
    Finished,
    /// The consumer left before that.
    Cancelled,
    /// The producer gave up, in these words.
    Failed(String),
    /// Neither end chose it: a peer was lost or broke the protocol, a node stopped, or a callback
    /// panicked.
    Broken(Error),
}

/// Holds an [`EndReason`]. The first one stands, so every thread reports the same.
#[derive(Debug, Default)]
pub struct Ending(OnceLock<EndReason>);

impl Ending {
    /// Records `reason` unless there is one already, and returns the one that stands.
    pub fn set(&self, reason: EndReason) -> &EndReason {
        self.0.get_or_init(|| reason)
    }

    /// `None` until it has ended.
    #[inline]
    pub fn get(&self) -> Option<&EndReason> {
        self.0.get()
    }

    /// Fails if the reason is [`EndReason::Broken`].
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(EndReason::Broken(error)) = self.get() { Err(error.clone()) } else { Ok(()) }
    }

    /// Whether the reason is [`EndReason::Finished`].
    pub fn is_finished(&self) -> bool {
        matches!(self.get(), Some(EndReason::Finished))
    }
}
