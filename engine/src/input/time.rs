//! One channel's place in event time.

/// The watermark of a channel that has promised nothing yet.
pub(super) const NO_TIME: i64 = i64::MIN;
/// The watermark of a channel that will send no more records.
pub(super) const END_OF_TIME: i64 = i64::MAX;

/// One channel's last watermark, and whether it is idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChannelTime {
    pub watermark: i64,
    pub idle: bool,
}

impl ChannelTime {
    pub fn has_left(self) -> bool {
        self.watermark == END_OF_TIME
    }

    pub fn is_active(self) -> bool {
        !self.idle && !self.has_left()
    }
}
