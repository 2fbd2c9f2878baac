//! Barriers and cancel markers, ahead of their place in the stream.

use serde::{Deserialize, Serialize};
use tidegate_shm::{Corrupt, Reader};

use crate::limits;
use crate::record::{barrier_flags, tag};

/// A barrier or a cancel marker that waits behind unread data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// The body of its event, or the id of a cancel marker.
    pub body: Vec<u8>,
    /// The channel's bytes of data before it.
    pub position: u64,
    /// Its [flags](crate::record::barrier_flags).
    pub flags: u8,
}

/// Looks for barriers in a ring, past its unread data.
#[derive(Default)]
pub(crate) struct BarrierScan {
    is_past_end_of_data: bool,
}

impl BarrierScan {
    /// Each barrier and cancel marker is reported once.
    pub(crate) fn next(&mut self, ring: &mut Reader) -> Result<Option<Announcement>, Corrupt> {
        while let Some((event, extent)) = ring.scan_event()? {
            self.is_past_end_of_data |= event.tag == tag::END_OF_DATA;
            if event.tag == tag::CANCEL {
                let (body, flags) = (event.value.to_le_bytes().to_vec(), barrier_flags::CANCEL);
                return Ok(Some(Announcement { body, position: extent.position(), flags }));
            }
            if event.tag == tag::BARRIER {
                if event.len > limits::EVENT_BODY_BYTES {
                    return Err(Corrupt("an event is over its size limit"));
                }
                let place = if self.is_past_end_of_data { barrier_flags::AFTER_END_OF_DATA } else { 0 };
                let (body, flags) = (ring.bytes_at(&extent).to_vec(), barrier_flags::from_value(event.value));
                return Ok(Some(Announcement { body, position: extent.position(), flags: flags | place }));
            }
        }
        Ok(None)
    }
}
