//! Serde types, in postcard's format. That format has no field names and no type tags, so a type that
//! reads differently than it writes would decode as another value. [`shape`] lets the writer notice
//! that, and [`depth`] keeps a reader from overflowing its stack.

mod depth;
mod shape;

use std::cell::Cell;
use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Codec, CodecError};
use depth::Limited;
use shape::Shape;

const DEFAULT_MAX_DEPTH: usize = 512;
/// The most shapes that a codec remembers. Only a recursive or a very large type has more.
const MAX_KNOWN_SHAPES: usize = 4096;

/// Sends a serde type in the [postcard](https://docs.rs/postcard) format, version 1.
///
/// The format does not describe itself, so both ends must use the same definition of `T`, and `T`
/// must read the fields that it writes. Encoding refuses a value that would not come back:
///
/// - one with a field that `skip_serializing_if` leaves out, or that is skipped in one direction only
/// - one with a `flatten` field, an untagged or internally tagged enum, or a `serde_json::Value`
/// - an enum variant that follows a skipped one
/// - one that is nested deeper than [`with_max_depth`](Self::with_max_depth) allows
///
/// To find these, the codec decodes a value on trial whenever it has a part, such as a variant, that
/// no value had before. It compares structure, not contents: hand-written `Serialize` and
/// `Deserialize` implementations must still agree on what their numbers and strings mean.
#[derive(Debug)]
pub struct SerdeCodec<T> {
    scratch: Vec<u8>,
    max_depth: usize,
    /// The shapes that have passed a trial, sorted.
    known_shapes: Vec<Shape>,
    value: PhantomData<fn(T) -> T>,
}

impl<T> SerdeCodec<T> {
    /// A codec with the default limit on depth.
    pub fn new() -> Self {
        Self {
            scratch: Vec::new(),
            max_depth: DEFAULT_MAX_DEPTH,
            known_shapes: Vec::new(),
            value: PhantomData,
        }
    }

    /// How deep a value may be nested, in both directions: 512 levels by default. Each field, element
    /// and `Some` is one level below its container. Every level takes room on the thread's stack.
    #[must_use]
    pub fn with_max_depth(self, levels: usize) -> Self {
        Self { max_depth: levels, ..Self::new() }
    }
}

impl<T> Default for SerdeCodec<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Serialize + DeserializeOwned> SerdeCodec<T> {
    /// Checks that the record in `scratch` decodes to something of the same shapes as `value`.
    #[cold]
    fn trial(&mut self, value: &T) -> Result<(), CodecError> {
        let refusal = |fault: &dyn std::fmt::Display| {
            format!("this `{}` would not decode as it was written: {fault}", std::any::type_name::<T>())
        };
        let decoded = self.decode(&self.scratch).map_err(|fault| refusal(&fault))?;
        let shapes = shape::all(value, self.max_depth)?;
        if shape::all(&decoded, self.max_depth).ok().as_ref() != Some(&shapes) {
            return Err(refusal(&"it comes back with other fields or variants; are some skipped?").into());
        }
        if self.known_shapes.len() + shapes.len() > MAX_KNOWN_SHAPES {
            self.known_shapes.clear();
        }
        self.known_shapes.extend(shapes.into_iter().take(MAX_KNOWN_SHAPES));
        self.known_shapes.sort();
        self.known_shapes.dedup();
        Ok(())
    }
}

impl<T: Serialize + DeserializeOwned> Codec for SerdeCodec<T> {
    type Value = T;
    type Decoded<'a> = T;

    fn encode<'a>(&'a mut self, value: &'a T) -> Result<&'a [u8], CodecError> {
        let mut is_known = true;
        shape::walk(value, self.max_depth, |shape| {
            is_known &= self.known_shapes.binary_search(&shape).is_ok()
        })?;
        self.scratch.clear();
        postcard::to_io(value, &mut self.scratch)?;
        if !is_known {
            self.trial(value)?;
        }
        Ok(&self.scratch)
    }

    fn decode(&self, record: &[u8]) -> Result<T, CodecError> {
        let (mut reader, exceeded) = (postcard::Deserializer::from_bytes(record), Cell::new(false));
        let value = T::deserialize(Limited::new(&mut reader, self.max_depth, &exceeded)).map_err(
            |error| match error {
                _ if exceeded.get() => depth::too_deep(self.max_depth).into(),
                postcard::Error::WontImplement => {
                    "the type needs a self-describing format, as untagged and internally tagged enums do"
                        .into()
                }
                error => CodecError::from(error),
            },
        )?;
        match reader.finalize()? {
            [] => Ok(value),
            rest => Err(format!("{} bytes follow the value", rest.len()).into()),
        }
    }
}
