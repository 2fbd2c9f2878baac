//! The reader of stored partitions, on forged files whose checksums it takes for right.

use std::sync::LazyLock;

use tidegate_shm::PoolConfig;
use tidegate_transport::record::tag;
use tidegate_transport::store::{BATCH_TIME, DiskLimits, LogHeader};
use tidegate_transport::{Compression, ErrorKind, Position};

use super::Choices;
use crate::parts::SMALL;
use crate::stored::disk::{MemoryFiles, Segments};
use crate::stored::rig::{NAME, Rig};
use crate::stored::script::Script;

const BUDGET_BYTES: usize = 64 << 20;

/// A small log with several segments, and with chunks of every kind.
static LOG: LazyLock<Segments> = LazyLock::new(|| {
    let PoolConfig { subpartitions, alignment, .. } = SMALL;
    let (compression, files) = (Compression::Lz4, MemoryFiles::default());
    let header =
        LogHeader { id: 1, name: NAME.into(), subpartitions, alignment, compression, checks_sums: true };
    let limits = DiskLimits { segment_bytes: Some(0), ..DiskLimits::default() };
    let (mut rig, mut writer, _) =
        Rig::writing(BUDGET_BYTES, header, PoolConfig { max_claim_bytes: 16 << 10, ..SMALL }, &files, limits);
    let mut script = Script::new(&mut fastrand::Rng::with_seed(3), subpartitions, alignment, 60, 13);
    while !script.is_written() {
        (0..3).for_each(|_| _ = script.step(&mut writer, alignment));
        rig.settle();
        rig.pass(BATCH_TIME);
    }
    rig.settle();
    files.0.lock().unwrap().segments.clone()
});

pub fn run(input: &[u8]) -> usize {
    let (mut choices, mut segments) = (Choices::new(input), LOG.clone());
    let starts = [(); 4].map(|()| match choices.below(4) {
        0 => Position::START,
        1 => Position::OLDEST,
        2 => Position::after_records(choices.number(6)),
        _ => Position::after_barrier(choices.number(3)),
    });
    while choices.are_left() && !choices.one_in(12) {
        let number = choices.below(LOG.len()) as u64;
        let Some(bytes) = segments.get_mut(&number).filter(|bytes| bytes.len() > 8) else { continue };
        // Every field of a header lies at an even offset.
        let (at, width) = (choices.below(bytes.len() - 8) & !1, 1 << choices.below(4));
        match choices.below(32) {
            30 => bytes.truncate(at),
            31 if segments.len() > 1 => _ = segments.remove(&number),
            _ => segments.get_mut(&number).unwrap()[at..at + width]
                .copy_from_slice(&choices.number(8 * width).to_le_bytes()[..width]),
        }
    }
    let mut rig = match Rig::serving(BUDGET_BYTES, segments, false) {
        Ok(rig) => rig,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidState);
            return 0;
        }
    };
    let mut chunks = 0;
    for (index, start) in starts.into_iter().enumerate() {
        let mut reader = rig.open(index % 2, start);
        loop {
            reader.apply_update();
            match reader.advance() {
                Ok(Some(chunk)) if tag::is_last(chunk.tag) => break,
                Ok(Some(_)) => chunks += 1,
                Ok(None) => assert!(rig.settle(), "the channel neither ends nor goes on"),
                Err(error) => break assert_ne!(error.kind(), ErrorKind::Protocol, "{error}"),
            }
        }
    }
    chunks
}
