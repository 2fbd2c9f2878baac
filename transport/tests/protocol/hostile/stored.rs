//! Reading stored partitions and appending to them, on forged files whose checksums are taken for right.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use tidegate_shm::PoolConfig;
use tidegate_transport::record::tag;
use tidegate_transport::store::{BATCH_TIME, DiskLimits, Log, LogHeader, append_to_log};
use tidegate_transport::{Compression, ErrorKind, Position, Result};

use super::Choices;
use crate::parts::SMALL;
use crate::stored::disk::{Disk, MemoryFiles, Segments};
use crate::stored::rig::{NAME, Rig};
use crate::stored::script::Script;

const BUDGET_BYTES: usize = 64 << 20;

const POOL: PoolConfig = PoolConfig { max_claim_bytes: 16 << 10, ..SMALL };

/// Opens `segments` for another writer, who goes on after `barrier` or at their end.
fn append(segments: Segments, barrier: Option<u64>) -> (MemoryFiles, Result<Log>) {
    let PoolConfig { subpartitions, alignment, .. } = SMALL;
    let compression = Compression::Lz4;
    // Without checksums, forged bytes pass for right.
    let header =
        LogHeader { id: 1, name: NAME.into(), subpartitions, alignment, compression, checks_sums: false };
    let limits = DiskLimits { segment_bytes: Some(0), ..DiskLimits::default() };
    let disk = Disk::holding(segments);
    let (list, files) = (disk.list(), MemoryFiles(Arc::new(disk.into())));
    (files.clone(), append_to_log(header, Box::new(files), list, limits, barrier))
}

/// A small log with several segments and chunks of every kind. A second writer has taken back a part of the first's.
static LOG: LazyLock<Segments> = LazyLock::new(|| {
    let (mut segments, mut rng) = (Segments::new(), fastrand::Rng::with_seed(3));
    for barrier in [None, Some(1)] {
        let (files, log) = append(segments, barrier);
        let (mut rig, mut writer, _) = Rig::writing_to(BUDGET_BYTES, log.unwrap(), POOL, &files);
        let earlier = vec![Vec::new(); POOL.subpartitions];
        let mut script = Script::after(&mut rng, earlier, barrier.unwrap_or(0), POOL.alignment, 40, 13);
        while !script.is_written() {
            (0..3).for_each(|_| _ = script.step(&mut writer, POOL.alignment));
            rig.settle();
            rig.pass(BATCH_TIME);
        }
        rig.settle();
        segments = files.0.lock().unwrap().segments.clone();
    }
    segments
});

pub fn run(input: &[u8]) -> usize {
    let (mut choices, mut segments) = (Choices::new(input), LOG.clone());
    let starts = [(); 4].map(|()| match choices.below(7) {
        0 => Position::START,
        1 => Position::OLDEST,
        2 => Position::LATEST,
        3 => Position::after_records(choices.number(6)),
        4 => Position::at_time(SystemTime::UNIX_EPOCH + Duration::from_millis(choices.number(14))),
        5 => {
            // The log's id, plus the subpartition and 1, and above those the writer.
            let log = 2 + choices.number(1) + (choices.number(1) << 32);
            format!("{}+{}@{log:016x}", choices.number(6), choices.number(4)).parse().unwrap()
        }
        _ => Position::after_barrier(choices.number(3)),
    });
    let appends = choices.one_in(4).then(|| choices.one_in(2).then(|| choices.number(3)));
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
    if let Some(barrier) = appends {
        let (files, outcome) = append(segments, barrier);
        outcome.inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Protocol, "{error}")).ok();
        segments = files.0.lock().unwrap().segments.clone();
    }
    if segments.is_empty() {
        return 0;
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
