//! Where a channel's bytes lie.

use tidegate_shm::Reader;

use super::counts::ChannelGauges;
use super::remote::RemoteReader;

/// It has a tag of its own, so that a read tells a ring from the others by one comparison.
#[derive(Default)]
#[repr(u8)]
pub(crate) enum Source {
    /// Nowhere yet, as the channel is not open.
    #[default]
    Closed,
    /// In the producer's pool.
    Ring(Reader),
    /// In this node's receive slabs.
    Remote(Box<RemoteReader>),
}

impl Source {
    /// Reads the channel's gauges from any thread.
    pub(super) fn meter(&self) -> Box<dyn Fn() -> ChannelGauges + Send> {
        match self {
            Self::Closed => Box::new(ChannelGauges::default),
            Self::Ring(ring) => {
                let gauge = ring.gauge();
                Box::new(move || ChannelGauges { queued_bytes: gauge.queued_bytes(), ..Default::default() })
            }
            Self::Remote(remote) => {
                let queue = remote.queue().clone();
                Box::new(move || queue.gauges())
            }
        }
    }
}
