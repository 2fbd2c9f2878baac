//! Checkpoint states, and the keys by which they are dealt out.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use tidegate::{InFlightRecord, Key};
use tidegate_binding::state;

use crate::borrowed::{Bytes, Record, Text, slice};
use crate::code::{Code, Outcome, channel_number, give, guard, invalid, required};
use crate::reader::Kept;
use crate::text::give_text;
use crate::write::TIDEGATE_ALL;

/// Where a record in flight waits: on `channel` of the input, to be read. If that is TIDEGATE_NO_CHANNEL, it
/// waits in `output` of the stage, to be written to `subpartition`, which may be TIDEGATE_ALL.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Place {
    channel: i64,
    output: usize,
    subpartition: i64,
}

/// A record in flight, or a user event.
#[repr(C)]
pub struct InFlight {
    record: Record,
    /// The index of the state that holds it.
    state: usize,
    place: Place,
    is_user_event: bool,
}

/// A new consumer of a record in flight, and where the record waits there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Owner {
    consumer: usize,
    place: Place,
}

/// Names the new consumers of `record` in `owners`, and returns how many it has named. That is usually one.
/// `owners` has an entry for each consumer, and each starts with the record's old place.
pub type Route = Option<extern "C" fn(context: *mut c_void, record: &InFlight, owners: *mut Owner) -> usize>;

impl Place {
    fn of(place: tidegate::Place) -> Self {
        match place {
            tidegate::Place::Channel(channel) => Self { channel: channel as i64, output: 0, subpartition: 0 },
            tidegate::Place::Output { output, subpartition } => Self {
                channel: channel_number(None),
                output,
                subpartition: subpartition.map_or(TIDEGATE_ALL, |it| it as i64),
            },
        }
    }

    fn get(self) -> tidegate::Place {
        let output =
            tidegate::Place::Output { output: self.output, subpartition: self.subpartition.try_into().ok() };
        self.channel.try_into().map_or(output, tidegate::Place::Channel)
    }
}

/// Gives `deal` the `count` states at `states`, and puts its result at `new_states`.
///
/// # Safety
/// `states` must be as [`slice`] asks, and `new_states` null or writable for `consumers` handles.
unsafe fn deal_out(
    (states, count): (*const Bytes, usize),
    (new_states, consumers): (*mut Option<Box<Kept>>, usize),
    deal: impl FnOnce(&[&[u8]]) -> Outcome<Vec<Vec<u8>>>,
) -> Code {
    guard(|| {
        let new_states = required(std::ptr::NonNull::new(new_states), "new_states")?;
        // SAFETY: the caller vouches for that many places, whose old values are not read.
        let put = |index, state| unsafe { new_states.add(index).write(state) };
        (0..consumers).for_each(|index| put(index, None));
        // SAFETY: the caller vouches for them.
        let states =
            unsafe { slice(states, count, "states") }?.iter().map(Bytes::get).collect::<Outcome<Vec<_>>>()?;
        (0..consumers)
            .zip(deal(&states)?)
            .for_each(|(index, state)| put(index, Some(Box::new(Kept(state.into())))));
        Ok(())
    })
}

/// Deals the `count` states of one checkpoint out to so many `consumers`, by subpartition, so that stored
/// producers can run on. `new_states` gets one for each, to free with tidegate_kept_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_rescale(
    states: *const Bytes,
    count: usize,
    consumers: usize,
    new_states: *mut Option<Box<Kept>>,
) -> Code {
    // SAFETY: the header asks for the same.
    unsafe {
        deal_out((states, count), (new_states, consumers), |states| Ok(state::rescale(states, consumers)?))
    }
}

/// As tidegate_rescale, but by record, for producers that restart with other subpartitions. `route` is called
/// with `context` for each record in flight. `key_groups` is the job's fixed number of them, or 0 if the states
/// know it or it is the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_redistribute(
    states: *const Bytes,
    count: usize,
    consumers: usize,
    key_groups: usize,
    route: Route,
    context: *mut c_void,
    new_states: *mut Option<Box<Kept>>,
) -> Code {
    let deal = |states: &[&[u8]]| {
        let (route, mut most_named) = (required(route, "route")?, 0);
        let dealt = state::redistribute(
            states,
            consumers,
            (key_groups > 0).then_some(key_groups),
            |it: &InFlightRecord<'_>| {
                let (record, place) = (Record::lend(it.timestamp, it.bytes), Place::of(it.place));
                let mut owners = vec![Owner { consumer: 0, place }; consumers];
                let record = InFlight { record, state: it.state, place, is_user_event: it.is_user_event };
                let named = route(context, &record, owners.as_mut_ptr());
                most_named = most_named.max(named);
                owners.iter().take(named).map(|owner| (owner.consumer, owner.place.get())).collect()
            },
        )?;
        if most_named > consumers {
            return Err(invalid(format_args!(
                "route named {most_named} owners, and there are {consumers} consumers"
            )));
        }
        Ok(dealt)
    };
    // SAFETY: the header asks for the same.
    unsafe { deal_out((states, count), (new_states, consumers), deal) }
}

/// What `state` knows of its checkpoint and its channels, as JSON.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_describe_state(state: Bytes, json: Option<&mut MaybeUninit<*mut c_char>>) -> Code {
    give_text(json, || Ok(state::describe(state.get()?)?))
}

/// The hash code of a key, as for an i64 in Rust and an int in Python. That of a null key is 0. For a key of
/// several fields, start with 0, and for each field multiply by 31 and add its code.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_hash_int(key: i64) -> u32 {
    key.hash_code().cast_unsigned()
}

/// As tidegate_hash_int, for bytes.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_hash_bytes(key: Bytes, hash: Option<&mut MaybeUninit<u32>>) -> Code {
    give(hash, 0, || Ok(key.get()?.hash_code().cast_unsigned()))
}

/// As tidegate_hash_int, for UTF-8 text.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_hash_text(key: Text, hash: Option<&mut MaybeUninit<u32>>) -> Code {
    give(hash, 0, || Ok(key.get("key")?.hash_code().cast_unsigned()))
}

/// The key group of a key with this `hash`, and which of so many `consumers` owns it. `key_groups` is their
/// number, or 0 for the default.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_owner_of_hash(
    hash: u32,
    consumers: usize,
    key_groups: usize,
    group: Option<&mut MaybeUninit<usize>>,
    owner: Option<&mut MaybeUninit<usize>>,
) -> Code {
    give(owner, 0, || {
        let group = required(group, "group")?.write(0);
        let groups = tidegate_binding::key_groups(consumers, (key_groups > 0).then_some(key_groups))?;
        *group = groups.group(hash.cast_signed());
        Ok(groups.subpartition(hash.cast_signed()))
    })
}
