//! Describes a value's structure, without its contents, as a set of hashes.
//!
//! A walk hashes the kind of each thing that it meets. Wherever values of one type can differ (an
//! `Option`, a variant, an element of a collection) the hash forks, and the fork's final hash is one
//! *shape*. The walk goes on from the hash before the fork. So a type has one shape for each such
//! choice, not for each combination, and the order and the number of elements do not matter.

use std::fmt::Display;

use serde::de::value::Error;
use serde::ser::{self, Error as _, Serialize, Serializer};

use super::depth::too_deep;

pub(super) type Shape = u64;

type Walked<T> = Result<T, Error>;

/// Passes each shape of `value` to `found`, some more than once. It fails for a value that
/// postcard's format plainly cannot hold.
#[inline]
pub(super) fn walk<T: Serialize>(value: &T, max_depth: usize, mut found: impl FnMut(Shape)) -> Walked<()> {
    let whole = value.serialize(Walker { found: &mut found, hash: 0, depth: 0, max_depth })?;
    found(whole);
    Ok(())
}

/// The shapes of `value`, sorted.
pub(super) fn all<T: Serialize>(value: &T, max_depth: usize) -> Walked<Vec<Shape>> {
    let mut shapes = std::collections::BTreeSet::new();
    walk(value, max_depth, |shape| _ = shapes.insert(shape))?;
    Ok(Vec::from_iter(shapes))
}

/// What a walk can meet.
#[rustfmt::skip]
enum Kind {
    Bool, Char, F32, F64, I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, Text, Bytes, Unit,
    Option, Variant, Newtype, Fields, Sequence, Map, Fork, End,
}

#[inline]
fn mix(hash: u64, kind: Kind, number: usize) -> u64 {
    let hash = (hash ^ ((number as u64) << 8 | (kind as u64 + 1))).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 32
}

/// A serializer that writes nothing. It returns the hash that the walk goes on from.
struct Walker<'a, F> {
    found: &'a mut F,
    hash: u64,
    depth: usize,
    max_depth: usize,
}

impl<'a, F: FnMut(Shape)> Walker<'a, F> {
    /// Walks a value one level down, starting from `hash`.
    #[inline]
    fn nested<T: Serialize + ?Sized>(&mut self, hash: u64, value: &T) -> Walked<u64> {
        if self.depth == self.max_depth {
            return Err(Error::custom(too_deep(self.max_depth)));
        }
        value.serialize(Walker { found: self.found, hash, depth: self.depth + 1, max_depth: self.max_depth })
    }

    /// Walks choice `number` of an option or an enum, with its one value if it has any.
    #[inline]
    fn choice<T: Serialize + ?Sized>(mut self, kind: Kind, number: u32, value: Option<&T>) -> Walked<u64> {
        let before = mix(self.hash, kind, 0);
        let fork = mix(before, Kind::Fork, number as usize);
        let shape = value.map_or(Ok(fork), |value| self.nested(fork, value))?;
        (self.found)(shape);
        Ok(before)
    }

    #[inline]
    fn fields(mut self, variant: Option<u32>, len: usize) -> Walked<Fields<'a, F>> {
        let before_fork = variant.map(|number| {
            let before = mix(self.hash, Kind::Variant, 0);
            self.hash = mix(before, Kind::Fork, number as usize);
            before
        });
        self.hash = mix(self.hash, Kind::Fields, len);
        Ok(Fields { walker: self, before_fork })
    }

    #[inline]
    fn collection(mut self, kind: Kind, len: Option<usize>) -> Walked<Collection<'a, F>> {
        let unknown = || Error::custom("a map or a sequence does not give its length, as with `flatten`");
        self.hash = mix(self.hash, kind, 0);
        Ok(Collection { walker: self, missing: len.ok_or_else(unknown)?, last: [None; 2] })
    }
}

macro_rules! leaves {
    ($($method:ident($($type:ty)?) $kind:ident,)*) => {$(
        #[inline]
        fn $method(self $(, _: $type)?) -> Walked<u64> {
            Ok(mix(self.hash, Kind::$kind, 0))
        }
    )*};
}

impl<'a, F: FnMut(Shape)> Serializer for Walker<'a, F> {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = Collection<'a, F>;
    type SerializeMap = Collection<'a, F>;
    type SerializeTuple = Fields<'a, F>;
    type SerializeTupleStruct = Fields<'a, F>;
    type SerializeTupleVariant = Fields<'a, F>;
    type SerializeStruct = Fields<'a, F>;
    type SerializeStructVariant = Fields<'a, F>;

    leaves! {
        serialize_bool(bool) Bool, serialize_char(char) Char, serialize_f32(f32) F32, serialize_f64(f64) F64,
        serialize_i8(i8) I8, serialize_i16(i16) I16, serialize_i32(i32) I32, serialize_i64(i64) I64,
        serialize_u8(u8) U8, serialize_u16(u16) U16, serialize_u32(u32) U32, serialize_u64(u64) U64,
        serialize_i128(i128) I128, serialize_u128(u128) U128, serialize_str(&str) Text,
        serialize_bytes(&[u8]) Bytes, serialize_unit() Unit, serialize_unit_struct(&'static str) Unit,
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn collect_str<T: Display + ?Sized>(self, _: &T) -> Walked<u64> {
        self.serialize_str("")
    }

    fn serialize_none(self) -> Walked<u64> {
        self.choice(Kind::Option, 0, None::<&()>)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked<u64> {
        self.choice(Kind::Option, 1, Some(value))
    }

    fn serialize_unit_variant(self, _: &str, number: u32, _: &str) -> Walked<u64> {
        self.choice(Kind::Variant, number, None::<&()>)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        number: u32,
        _: &str,
        value: &T,
    ) -> Walked<u64> {
        self.choice(Kind::Variant, number, Some(value))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(mut self, _: &str, value: &T) -> Walked<u64> {
        self.nested(mix(self.hash, Kind::Newtype, 0), value)
    }

    fn serialize_seq(self, len: Option<usize>) -> Walked<Collection<'a, F>> {
        self.collection(Kind::Sequence, len)
    }

    fn serialize_map(self, len: Option<usize>) -> Walked<Collection<'a, F>> {
        self.collection(Kind::Map, len)
    }

    fn serialize_tuple(self, len: usize) -> Walked<Fields<'a, F>> {
        self.fields(None, len)
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Walked<Fields<'a, F>> {
        self.fields(None, len)
    }

    fn serialize_struct(self, _: &str, len: usize) -> Walked<Fields<'a, F>> {
        self.fields(None, len)
    }

    fn serialize_tuple_variant(self, _: &str, number: u32, _: &str, len: usize) -> Walked<Fields<'a, F>> {
        self.fields(Some(number), len)
    }

    fn serialize_struct_variant(self, _: &str, number: u32, _: &str, len: usize) -> Walked<Fields<'a, F>> {
        self.fields(Some(number), len)
    }
}

/// The fields of a tuple, a struct or a variant.
struct Fields<'a, F> {
    walker: Walker<'a, F>,
    /// For a variant, the hash to go on from.
    before_fork: Option<u64>,
}

macro_rules! fields {
    ($($trait:ident::$method:ident($($name:ty)?),)*) => {$(
        impl<F: FnMut(Shape)> ser::$trait for Fields<'_, F> {
            type Ok = u64;
            type Error = Error;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Walked<()> {
                self.walker.hash = self.walker.nested(self.walker.hash, value)?;
                Ok(())
            }

            $(fn skip_field(&mut self, name: $name) -> Walked<()> {
                Err(Error::custom(format!("the field `{name}` is skipped, which postcard's format cannot express")))
            })?

            #[inline]
            fn end(self) -> Walked<u64> {
                let hash = mix(self.walker.hash, Kind::End, 0);
                Ok(self.before_fork.inspect(|_| (self.walker.found)(hash)).unwrap_or(hash))
            }
        }
    )*};
}

fields! {
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(&'static str),
    SerializeStructVariant::serialize_field(&'static str),
}

/// The elements of a sequence, or the keys and values of a map.
struct Collection<'a, F> {
    walker: Walker<'a, F>,
    /// The announced length less the elements so far. It wraps if there are too many.
    missing: usize,
    /// The shapes of the last element or key, and of the last map value. The next is usually the same.
    last: [Option<Shape>; 2],
}

impl<F: FnMut(Shape)> Collection<'_, F> {
    #[inline]
    fn member<T: Serialize + ?Sized>(&mut self, is_map_value: bool, value: &T) -> Walked<()> {
        let role = usize::from(is_map_value);
        let shape = self.walker.nested(mix(self.walker.hash, Kind::Fork, role), value)?;
        if self.last[role].replace(shape) != Some(shape) {
            (self.walker.found)(shape);
        }
        self.missing = self.missing.wrapping_sub(usize::from(!is_map_value));
        Ok(())
    }

    #[inline]
    fn finish(self) -> Walked<u64> {
        match self.missing {
            0 => Ok(self.walker.hash),
            _ => Err(Error::custom("a map or a sequence does not have the length that it gave")),
        }
    }
}

impl<F: FnMut(Shape)> ser::SerializeSeq for Collection<'_, F> {
    type Ok = u64;
    type Error = Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked<()> {
        self.member(false, value)
    }

    fn end(self) -> Walked<u64> {
        self.finish()
    }
}

impl<F: FnMut(Shape)> ser::SerializeMap for Collection<'_, F> {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Walked<()> {
        self.member(false, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked<()> {
        self.member(true, value)
    }

    fn end(self) -> Walked<u64> {
        self.finish()
    }
}
