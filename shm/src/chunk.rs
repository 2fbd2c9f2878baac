//! What a reader gets in one step, on every transport.

/// The tag of data. The other fifteen are the caller's, for events.
pub const DATA: u8 = 0;

/// Describes a run of whole records, a part of one large record, or an event. Its reader lends the bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    /// [`DATA`], or an event's tag.
    pub tag: u8,
    /// The size of the data, or of the event's body.
    pub len: usize,
    /// The records that end in it.
    pub records: u32,
    /// An event's value, or the bytes of a spanning record that are still to come.
    pub value: u64,
}
