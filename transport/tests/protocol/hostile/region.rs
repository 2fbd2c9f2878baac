//! Attaching a peer's regions, and using a ring while the peer writes to any word of it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tidegate_shm::{
    Chunk, DATA, EventRoom, FORMAT_VERSION, FlushMode, JoinTerms, Lender, Memory, PoolConfig, Reader,
    ReadySet, Signal, Target, Writer,
};
use tidegate_transport::proto::{Connection, Outbound};
use tidegate_transport::record::tag;

use super::Choices;
use crate::parts::{SMALL, doorbell, event, framed, ready_set, sealed_region, signal, transmit};

/// Word numbers in the control region, and in a ring.
const RINGS: usize = 32;
const SLOTS: usize = 32;
const READER_WORDS: [usize; 5] = [16, 17, 18, 19, 20];
/// The flushed and the wanted word of a ring, each with its padding.
const HEAD_WORDS: usize = 32;
const SUBSCRIBER_WORDS: usize = 32;

pub fn run(input: &[u8]) -> usize {
    let mut choices = Choices::new(input);
    match choices.below(8) {
        0 => forged_ready_set(&mut choices),
        1..=4 => forged_partition(&mut choices),
        5 => vandalised_shared_writer(&mut choices),
        _ => vandalised_writer(&mut choices),
    }
}

/// A region of about `words` words that starts with about `header`.
fn forged_region(choices: &mut Choices<'_>, magic: &[u8; 8], header: &[u64], words: usize) -> File {
    let header = [&[u64::from_le_bytes(*magic), FORMAT_VERSION], header].concat();
    let mut bytes: Vec<u8> = header.iter().flat_map(|&word| choices.nearly(word).to_le_bytes()).collect();
    bytes.resize(if choices.one_in(8) { choices.below(words * 8) } else { words * 8 }, 0);
    sealed_region(&bytes)
}

fn poke(region: &File, word: usize, value: u64) {
    region.write_all_at(&value.to_le_bytes(), word as u64 * 8).unwrap();
}

fn forged_ready_set(choices: &mut Choices<'_>) -> usize {
    let region = forged_region(choices, b"TGREADY\0", &[], 48 + ReadySet::ENTRIES / 64);
    let Ok(set) = ReadySet::attach([region.into(), doorbell()]).map(Arc::new) else { return 0 };
    Signal::new(&set, choices.number(17) as usize).inspect(Signal::raise);

    let own = ready_set(1);
    let region = File::from(own.descriptors().unwrap()[0].try_clone_to_owned().unwrap());
    let words = region.metadata().unwrap().len() as usize / 8;
    while choices.are_left() {
        poke(&region, choices.below(words), choices.number(64));
        own.collect(|entry| assert!(entry < ReadySet::ENTRIES));
    }
    1
}

/// A faulty producer.
fn forged_partition(choices: &mut Choices<'_>) -> usize {
    let (slots, alignment) = (1 << choices.below(5), choices.alignment() as u64);
    let header = [1, slots, 1 + choices.number(12), choices.number(8), alignment];
    let subscriber = choices.one_in(3).then(|| choices.nearly(0) as u32);
    let words = RINGS + HEAD_WORDS + SLOTS + 2 * slots as usize + subscriber.map_or(0, |_| SUBSCRIBER_WORDS);
    let control = forged_region(choices, b"TGRINGS\0", &header, words);
    let poke_subscriber = |choices: &mut Choices<'_>| {
        while subscriber.is_some() && choices.one_in(4) {
            poke(&control, words - SUBSCRIBER_WORDS + choices.below(17), choices.number(64));
        }
    };
    poke_subscriber(choices);
    let payload = sealed_region(&vec![0; 8192 - choices.number(13) as usize]);
    let regions = [control.try_clone().unwrap(), payload].map(OwnedFd::from);
    let [control_fd, payload_fd] = regions;
    let Ok(memory) = Memory::attach([control_fd, payload_fd, doorbell()]) else { return 0 };
    let id = tidegate_shm::ReaderId { subpartition: choices.nearly(0) as u32, subscriber };
    let Ok(mut reader) = Reader::attach(Arc::new(memory), id, ()) else { return 0 };
    let (mut slot, mut pins, mut accepted) = (0, Vec::new(), 0);
    while choices.are_left() {
        poke_subscriber(choices);
        let [offset, len] = [(); 2].map(|()| choices.number(6) * alignment);
        match choices.below(8) {
            0..=2 => {
                let at = RINGS + HEAD_WORDS + SLOTS + 2 * (slot % slots) as usize;
                let tag = if choices.one_in(4) { choices.below(16) as u64 } else { 0 };
                poke(&control, at, choices.nearly(offset));
                poke(&control, at + 1, choices.nearly(1 << 56 | tag << 52 | 1 << 32 | (len + alignment)));
                let sealed = !choices.one_in(3);
                slot += u64::from(sealed);
                poke(&control, RINGS, choices.nearly(slot << 44 | if sealed { 0 } else { 1 << 26 | len }));
            }
            3 => pins.extend(reader.pin()),
            4 if !pins.is_empty() => _ = touch(pins.swap_remove(choices.below(pins.len())).as_ref()),
            _ => match read(&mut reader, choices) {
                Ok(chunk) => accepted += usize::from(chunk.is_some()),
                Err(_) => break,
            },
        }
    }
    drop(reader);
    pins.iter().for_each(|pin| _ = touch(pin.as_ref()));
    accepted
}

fn touch(bytes: &[u8]) -> [Option<u8>; 2] {
    std::hint::black_box([bytes.first().copied(), bytes.last().copied()])
}

/// One turn of a gate.
fn read(reader: &mut Reader, choices: &mut Choices<'_>) -> Result<Option<Chunk>, tidegate_shm::Corrupt> {
    while choices.one_in(4)
        && let Some((_, event)) = reader.scan_event()?
    {
        touch(reader.bytes_at(&event));
    }
    std::hint::black_box((reader.unread_bytes(), reader.has_news(), reader.gauge().queued_bytes()));
    reader.warm(1024);
    // The bytes are read after an error too, as no safe call may rely on the caller to stop.
    let chunk = if choices.one_in(4) { reader.advance_holding() } else { reader.advance() };
    let bytes = reader.bytes();
    touch(bytes);
    let Some(chunk) = chunk? else {
        reader.want_signal();
        return Ok(None);
    };
    assert_eq!(chunk.len, bytes.len());
    assert!(chunk.tag != DATA || (bytes.as_ptr().addr() | bytes.len()).is_multiple_of(reader.alignment()));
    Ok(Some(chunk))
}

/// A faulty consumer on subpartition 0, which can also reach subpartition 1. A connection serves that one.
fn vandalised_writer(choices: &mut Choices<'_>) -> usize {
    let mut writer = Writer::create(SMALL, FlushMode::Timer(Waker::noop().clone())).unwrap();
    let source = writer.shared().clone();
    let control = File::from(source.descriptors()[0].try_clone_to_owned().unwrap());
    let (ready, timeout) = (ready_set(2), Duration::from_secs(10));
    let lease = source.lend(0, signal(&ready, 0));
    let mut connection = Some(Connection::new("peer".into(), timeout, timeout));
    let reader = source.lend(1, signal(&ready, 1)).unwrap().read(());
    connection.as_mut().unwrap().add_outbound(1, Outbound::new(reader, Arc::default()));
    let mut accepted = 0;
    while choices.are_left() {
        let subpartition = choices.below(2);
        let target = if choices.one_in(4) { Target::All } else { Target::Subpartition(subpartition) };
        let record = framed(&vec![1; choices.number(14) as usize], None, SMALL.alignment);
        match choices.below(10) {
            0..=2 => accepted += usize::from(write(&mut writer, target, &record)),
            3 => _ = writer.write_event(target, event(tag::BARRIER, &record, EventRoom::Reserved)),
            4 => source.flush_armed(),
            5 => {
                _ = (writer.room(subpartition), writer.has_reader(subpartition), source.totals(subpartition))
            }
            6 | 7 => {
                let Some(open) = &mut connection else { continue };
                open.on_flushed(1);
                let room_bytes = choices.number(14) as usize;
                if transmit(open, room_bytes).is_err() {
                    connection = None;
                }
            }
            _ => {
                let (first_ring, ring_words) = (RINGS + 2 * HEAD_WORDS, SLOTS + 2 * SMALL.slots);
                let word = match choices.below(5) {
                    0 => choices.below(first_ring + 2 * ring_words),
                    2 => RINGS + HEAD_WORDS,
                    1 => first_ring + subpartition * ring_words + SLOTS + choices.below(2 * SMALL.slots),
                    _ => first_ring + READER_WORDS[choices.below(READER_WORDS.len())],
                };
                let bits = if choices.one_in(2) { 64 } else { 4 };
                poke(&control, word, choices.number(bits));
            }
        }
    }
    drop((lease, connection));
    writer.seal_all();
    (0..2).for_each(|subpartition| _ = writer.has_reader(subpartition));
    assert_eq!(source.used_bytes(), 0, "a buffer outlived every lease");
    accepted
}

/// Faulty subscribers of a shared partition, which come and go.
fn vandalised_shared_writer(choices: &mut Choices<'_>) -> usize {
    const PLACES: usize = 2;
    let config = PoolConfig { subscribers: PLACES, is_shared: true, ..SMALL };
    let mut writer = Writer::create(config, FlushMode::EveryCommit).unwrap();
    let (source, ready, lender) = (writer.shared().clone(), ready_set(1), Lender::new(1 << 20));
    let control = File::from(source.descriptors()[0].try_clone_to_owned().unwrap());
    let places_at = RINGS + 2 * HEAD_WORDS + 2 * (SLOTS + 2 * SMALL.slots);
    let (mut leases, mut accepted) = (Vec::new(), 0);
    while choices.are_left() {
        let (subpartition, len) = (choices.below(2), choices.number(12) as usize);
        let (target, record) =
            (Target::Subpartition(subpartition), framed(&vec![1; len], None, SMALL.alignment));
        match choices.below(10) {
            0..=3 => accepted += usize::from(write(&mut writer, target, &record)),
            4 => _ = writer.write_event(target, event(tag::BARRIER, &record, EventRoom::Reserved)),
            5 => {
                let terms =
                    JoinTerms { signal: signal(&ready, 0), yields: choices.one_in(2), charge: lender.loan() };
                leases.extend(source.subscribe(subpartition, terms, |_| Ok::<_, ()>(())).ok());
            }
            6 if !leases.is_empty() => _ = leases.swap_remove(choices.below(leases.len())),
            _ => {
                let word = places_at + choices.below(PLACES) * SUBSCRIBER_WORDS + choices.below(17);
                let bits = if choices.one_in(2) { 64 } else { 4 };
                poke(&control, word, choices.number(bits));
            }
        }
    }
    drop((leases, writer, source));
    assert_eq!(lender.used_bytes(), 0, "a subscriber's charge outlived it");
    accepted
}

/// False if there is no room.
fn write(writer: &mut Writer, target: Target, record: &[u8]) -> bool {
    let Ok(mut claim) = writer.claim(target, record.len()) else { return false };
    claim.bytes().copy_from_slice(record);
    claim.commit();
    true
}
