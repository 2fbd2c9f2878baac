//! Typed records: a [`Codec`] turns values into records and back.

mod pod;
#[cfg(feature = "serde")]
mod serde;

use tidegate_transport::{Error, ErrorExt, ErrorKind, Result};

#[cfg(feature = "serde")]
pub use self::serde::SerdeCodec;
use crate::{Partition, Records};
pub use pod::PodCodec;

/// Why a [`Codec`] refused a value or a record.
pub type CodecError = Box<dyn std::error::Error + Send + Sync>;

/// Turns values into records and back.
///
/// ```
/// use tidegate::{Address, Item, Node, PodCodec};
///
/// let node = Node::builder().start()?;
/// let mut codec = PodCodec::<[f64; 2]>::new();
/// let mut points = node.partition("points").alignment(align_of::<f64>()).open()?;
/// points.write_value(0, &mut codec, &[52.5, 13.4])?;
/// points.flush();
///
/// let mut gate = node.gate().channel(Address::this_node(), "points", 0).open()?;
/// let Some(Item::Records(records)) = gate.next()? else { unreachable!() };
/// for point in records.decode(&codec) {
///     assert_eq!(point?, &[52.5, 13.4]); // A reference into the producer's buffer.
/// }
/// # Ok::<(), tidegate::Error>(())
/// ```
pub trait Codec {
    /// What a producer writes.
    type Value: ?Sized;
    /// What a consumer gets. It may borrow from the record.
    type Decoded<'a>;

    /// The record for `value`: its own bytes, or those of a buffer that the codec reuses.
    fn encode<'a>(&'a mut self, value: &'a Self::Value) -> Result<&'a [u8], CodecError>;

    /// The value in `record`.
    fn decode<'a>(&self, record: &'a [u8]) -> Result<Self::Decoded<'a>, CodecError>;
}

#[cold]
fn failure(action: &str, cause: &CodecError, channel: usize) -> Error {
    Error::new(ErrorKind::Codec, format!("cannot {action}: {cause}")).on_channel(channel)
}

impl Partition {
    /// [`write`](Self::write)s `value`. For the other ways of writing, call [`Codec::encode`].
    #[inline]
    pub fn write_value<C: Codec>(
        &mut self,
        subpartition: usize,
        codec: &mut C,
        value: &C::Value,
    ) -> Result<()> {
        let record = codec.encode(value).map_err(|cause| failure("encode a value", &cause, subpartition))?;
        self.write(subpartition, record)
    }
}

impl<'a> Records<'a> {
    /// The records that are left, as values, without using them up. One that fails to decode is
    /// an error that names the channel, and the records after it still come.
    #[inline]
    pub fn decode<'c, C: Codec>(
        &self,
        codec: &'c C,
    ) -> impl Iterator<Item = Result<C::Decoded<'a>>> + use<'a, 'c, C> {
        let channel = self.channel();
        self.iter().map(move |record| {
            codec.decode(record).map_err(|cause| failure("decode a record", &cause, channel))
        })
    }
}
