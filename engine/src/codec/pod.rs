//! Plain-old-data, read where it lies.

use std::marker::PhantomData;

use bytemuck::PodCastError;

use super::{Codec, CodecError};

/// Sends a [`bytemuck::Pod`] as its bytes, in the host's byte order, and reads it in place.
///
/// Open the partition with an [`alignment`](crate::PartitionBuilder::alignment) of at least
/// `align_of::<T>()`.
#[derive(Debug)]
pub struct PodCodec<T>(PhantomData<fn(T) -> T>);

impl<T> PodCodec<T> {
    /// The codec has no settings.
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T> Default for PodCodec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: bytemuck::Pod> Codec for PodCodec<T> {
    type Value = T;
    type Decoded<'a> = &'a T;

    #[inline]
    fn encode<'a>(&'a mut self, value: &'a T) -> Result<&'a [u8], CodecError> {
        Ok(bytemuck::bytes_of(value))
    }

    #[inline]
    fn decode<'a>(&self, record: &'a [u8]) -> Result<&'a T, CodecError> {
        bytemuck::try_from_bytes(record).map_err(|error| explain::<T>(error, record.len()))
    }
}

#[cold]
fn explain<T>(error: PodCastError, record_bytes: usize) -> CodecError {
    let name = std::any::type_name::<T>();
    match error {
        PodCastError::TargetAlignmentGreaterAndInputNotAligned => {
            format!("`{name}` needs a partition opened with `alignment({})`", align_of::<T>())
        }
        _ => format!("`{name}` has {} bytes, and the record has {record_bytes}", size_of::<T>()),
    }
    .into()
}
