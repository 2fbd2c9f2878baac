//! Limits how deep a deserializer recurses, so that no record can overflow the reader's stack.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

pub(super) fn too_deep(max_depth: usize) -> String {
    format!("the value is nested more than {max_depth} levels deep; see `SerdeCodec::with_max_depth`")
}

/// Wraps a deserializer, and in turn each visitor, accessor and seed through which serde reaches a
/// nested value.
pub(super) struct Limited<'a, T> {
    inner: T,
    limit: Limit<'a>,
}

#[derive(Clone, Copy)]
struct Limit<'a> {
    levels_left: usize,
    /// Set when the limit is hit, because postcard's errors carry no message.
    exceeded: &'a Cell<bool>,
}

impl<'a, T> Limited<'a, T> {
    pub(super) fn new(inner: T, levels: usize, exceeded: &'a Cell<bool>) -> Self {
        Limit { levels_left: levels, exceeded }.wrap(inner)
    }
}

impl<'a> Limit<'a> {
    #[inline]
    fn wrap<T>(self, inner: T) -> Limited<'a, T> {
        Limited { inner, limit: self }
    }

    /// Wraps the deserializer of a value one level down.
    #[inline]
    fn descend<'de, D: Deserializer<'de>>(self, nested: D) -> Result<Limited<'a, D>, D::Error> {
        let Some(levels_left) = self.levels_left.checked_sub(1) else {
            self.exceeded.set(true);
            return Err(D::Error::custom("too deep"));
        };
        Ok(Self { levels_left, ..self }.wrap(nested))
    }
}

/// Methods for values that contain no others, whose visitors need no wrapping.
macro_rules! forward_leaves {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($name,)* visitor)
        }
    )*};
}

macro_rules! forward_containers {
    ($($method:ident($($name:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($name,)* self.limit.wrap(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Limited<'_, D> {
    type Error = D::Error;

    forward_leaves! {
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit() deserialize_unit_struct(name: &'static str)
        // Postcard refuses these three.
        deserialize_any() deserialize_identifier() deserialize_ignored_any()
    }

    forward_containers! {
        deserialize_option() deserialize_seq() deserialize_map() deserialize_tuple(len: usize)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Limited<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    #[inline]
    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, nested: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.limit.descend(nested)?)
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, nested: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.limit.descend(nested)?)
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.limit.wrap(elements))
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.limit.wrap(entries))
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.limit.wrap(variant))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Limited<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, nested: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.limit.descend(nested)?)
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Limited<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.limit.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Limited<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.limit.wrap(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.limit.wrap(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Limited<'a, A> {
    type Error = A::Error;
    type Variant = Limited<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (tag, contents) = self.inner.variant_seed(seed)?;
        Ok((tag, self.limit.wrap(contents)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Limited<'_, A> {
    type Error = A::Error;

    #[inline]
    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.limit.wrap(seed))
    }

    forward_containers! { tuple_variant(len: usize) struct_variant(fields: &'static [&'static str]) }
}
