//! Any serde type, in postcard's format.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Codec, CodecError};

/// Sends any serde type in the [postcard](https://docs.rs/postcard) format, version 1.
///
/// The format does not describe itself, so both ends must use the same definition of `T`.
#[derive(Debug)]
pub struct SerdeCodec<T> {
    scratch: Vec<u8>,
    value: PhantomData<fn(T) -> T>,
}

impl<T> SerdeCodec<T> {
    /// The codec has no settings.
    pub fn new() -> Self {
        Self { scratch: Vec::new(), value: PhantomData }
    }
}

impl<T> Default for SerdeCodec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Serialize + DeserializeOwned> Codec for SerdeCodec<T> {
    type Value = T;
    type Decoded<'a> = T;

    fn encode<'a>(&'a mut self, value: &'a T) -> Result<&'a [u8], CodecError> {
        self.scratch.clear();
        postcard::to_io(value, &mut self.scratch)?;
        Ok(&self.scratch)
    }

    fn decode(&self, record: &[u8]) -> Result<T, CodecError> {
        match postcard::take_from_bytes(record)? {
            (value, []) => Ok(value),
            (_, rest) => Err(format!("{} bytes follow the value", rest.len()).into()),
        }
    }
}
