//! Schemas in Arrow's C form, with two things that Arrow's Rust crates lose on the way.
//!
//! They refuse metadata that is not UTF-8. Such an entry travels with its key and its value in hex, and
//! [`ESCAPE`] before the key. And they do not export that a map's keys are sorted.
#![allow(unsafe_code)]

use std::collections::HashMap;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_schema::ffi::Flags;
use arrow_schema::{ArrowError, DataType, Field, Schema};

const ESCAPE: &str = "tidegate:hex:";

type Converted<T = FFI_ArrowSchema> = Result<T, ArrowError>;
type Entry = (Vec<u8>, Vec<u8>);

pub(crate) fn import(schema: &FFI_ArrowSchema) -> Converted<Field> {
    Field::try_from(schema).or_else(|_| Field::try_from(&copy(schema, None, escape)?))
}

pub(crate) fn export(schema: &Schema) -> Converted {
    let is_escaped = |metadata: &HashMap<String, String>| metadata.keys().any(|key| key.starts_with(ESCAPE));
    let needs_repair =
        |field: &&Field| is_escaped(field.metadata()) || matches!(field.data_type(), DataType::Map(_, true));
    let exported = FFI_ArrowSchema::try_from(schema)?;
    if !is_escaped(schema.metadata()) && !schema.flattened_fields().iter().any(needs_repair) {
        return Ok(exported);
    }
    copy(&exported, Some(&DataType::Struct(schema.fields().clone())), unescape)
}

fn escape((key, value): Entry) -> Entry {
    if str::from_utf8(&key).is_ok() && str::from_utf8(&value).is_ok() {
        return (key, value);
    }
    let hex = |bytes: Vec<u8>| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    ((ESCAPE.to_owned() + &hex(key)).into(), hex(value).into())
}

fn unescape((key, value): Entry) -> Entry {
    let bytes = |hex: &[u8]| -> Option<Vec<u8>> {
        hex.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
    };
    key.strip_prefix(ESCAPE.as_bytes()).and_then(|key| bytes(key).zip(bytes(&value))).unwrap_or((key, value))
}

fn child_type(data_type: &DataType, index: usize) -> Option<&DataType> {
    let child = match data_type {
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _) => child,
        DataType::RunEndEncoded(ends, values) => [ends, values].get(index)?,
        DataType::Struct(children) => children.get(index)?,
        DataType::Union(children, _) => children.iter().nth(index)?.1,
        _ => return None,
    };
    Some(child.data_type())
}

/// `schema` with each entry of its metadata converted, and its maps sorted where `data_type` says so.
fn copy(schema: &FFI_ArrowSchema, data_type: Option<&DataType>, convert: fn(Entry) -> Entry) -> Converted {
    let children = schema.children().enumerate();
    let children =
        children.map(|(index, child)| copy(child, data_type.and_then(|it| child_type(it, index)), convert));
    let values = if let Some(DataType::Dictionary(_, values)) = data_type { Some(&**values) } else { None };
    let dictionary = schema.dictionary().map(|dictionary| copy(dictionary, values, convert)).transpose()?;
    let mut flags = Flags::from_bits_truncate(schema.flags);
    if let Some(DataType::Map(_, true)) = data_type {
        flags |= Flags::MAP_KEYS_SORTED;
    }
    let entries = Vec::from_iter(metadata(schema).into_iter().map(convert));
    // SAFETY: `with_metadata` only copies the bytes of these, and no string outlives it.
    let entries = entries
        .iter()
        .map(|(key, value)| unsafe { (str::from_utf8_unchecked(key), str::from_utf8_unchecked(value)) });
    FFI_ArrowSchema::try_new(schema.format(), children.collect::<Converted<_>>()?, dictionary)?
        .with_name(schema.name().unwrap_or(""))?
        .with_flags(flags)?
        .with_metadata(entries)
}

/// The metadata is null, or a count and then each key and value after its length. The numbers are `i32`.
fn metadata(schema: &FFI_ArrowSchema) -> Vec<Entry> {
    fn take(at: &mut *const u8, len: usize) -> Vec<u8> {
        // SAFETY: the exporter vouches for the layout, which the caller follows.
        unsafe { std::slice::from_raw_parts(std::mem::replace(at, at.add(len)), len) }.to_vec()
    }
    fn number(at: &mut *const u8) -> usize {
        i32::from_ne_bytes(take(at, 4).try_into().expect("they are four")).try_into().unwrap_or(0)
    }
    fn text(at: &mut *const u8) -> Vec<u8> {
        let len = number(at);
        take(at, len)
    }
    let at = &mut schema.metadata.cast();
    let count = if schema.metadata.is_null() { 0 } else { number(at) };
    (0..count).map(|_| (text(at), text(at))).collect()
}
