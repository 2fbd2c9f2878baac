//! Deals records out to the subpartitions, and goes on without the receivers that leave.

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tidegate::{ErrorKind, KeyGroups, Partition, SubpartitionMetrics};

use super::key::Key;
use crate::failure::Exit;
use crate::format::bare_header;
use crate::progress::complain;

/// How long a sender that fails waits for receivers that have not connected.
const GRACE: Duration = Duration::from_secs(1);
const UTF_16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

pub enum Route {
    RoundRobin { next: usize },
    Broadcast,
    Key(Key, KeyGroups),
}

pub struct Output {
    pub partition: Partition,
    route: Route,
    /// For each subpartition, whether its receiver has left.
    left: Vec<bool>,
    /// The first input's, once it has been sent.
    header: Option<Vec<u8>>,
}

impl Output {
    pub fn new(partition: Partition, route: Route) -> Self {
        Self { left: vec![false; partition.subpartitions()], partition, route, header: None }
    }

    #[inline(always)]
    pub fn send(&mut self, record: &[u8]) -> Result<()> {
        let subpartition = match &mut self.route {
            Route::RoundRobin { next } => {
                let current = *next;
                *next = if current + 1 == self.left.len() { 0 } else { current + 1 };
                current
            }
            Route::Key(key, groups) => groups.subpartition(&*key.of(record)?),
            Route::Broadcast => return self.broadcast(record),
        };
        if self.left[subpartition] {
            return Ok(());
        }
        let written = self.partition.write(subpartition, record);
        written.or_else(|error| self.go_on_without(error))
    }

    /// It skips the receivers that have left, and fails once all have.
    fn broadcast(&mut self, record: &[u8]) -> Result<()> {
        self.partition.broadcast(record).map_err(in_plain_words)
    }

    /// Sends an input's first record. A header goes to every receiver, and only once.
    #[cold]
    pub fn send_first(&mut self, record: &[u8], is_header: bool) -> Result<()> {
        ensure!(
            !matches!(self.route, Route::Key(..))
                || !UTF_16_MARKS.iter().any(|mark| record.starts_with(mark)),
            "the input starts with a UTF-16 byte-order mark, and keys are read as UTF-8; \
             convert it with `iconv -f UTF-16 -t UTF-8`"
        );
        if let Route::Key(Key::Field(field), _) = &mut self.route {
            field.check.restart();
            if is_header {
                field.read_header(record)?;
            }
        }
        match &self.header {
            _ if !is_header => return self.send(record),
            Some(header) => {
                ensure!(header == bare_header(record), "the header differs from the first input's")
            }
            None if crate::store::earlier_records(&self.partition) > 0 => {}
            None => self.broadcast(record)?,
        }
        self.header = Some(bare_header(record).into());
        Ok(())
    }

    /// Checks an input that is one record without a terminator.
    pub fn check_whole_input(&self, input: &[u8]) -> Result<()> {
        if let Route::Key(Key::Field(field), _) = &self.route {
            field.check.check_whole_input(input)
        } else {
            Ok(())
        }
    }

    /// Sends what one read of `input` gives as a record, and returns its size. A single receiver's
    /// is read straight into the pool, and `buffer` only sets the size.
    pub fn send_read(&mut self, input: &mut impl Read, buffer: &mut [u8]) -> Result<usize> {
        let mut read = |buffer: &mut [u8]| input.read(buffer).context("cannot read the input");
        if self.left.len() > 1 {
            let len = read(buffer)?;
            return if len == 0 { Ok(0) } else { self.broadcast(&buffer[..len]).map(|()| len) };
        }
        let mut claim = self.partition.reserve(0, buffer.len()).map_err(in_plain_words)?;
        let len = read(&mut claim)?;
        if len > 0 {
            claim.truncate(len);
            claim.commit();
        }
        Ok(len)
    }

    /// Ends the channels, and waits until they have been read or stored.
    pub fn finish(self) -> Result<()> {
        let finished = self.partition.finish().wait();
        ensure!(!self.left.contains(&true), Exit::Reported);
        finished.map_err(in_plain_words)
    }

    /// Fails the channels with `reason`, after the records so far. Errors from the receivers are ignored.
    pub fn fail(self, reason: String) {
        // A receiver that started first may be between two attempts to connect.
        let start = Instant::now();
        let is_absent = |it: &SubpartitionMetrics| it.peer.is_none() && it.subscribers.is_empty();
        while self.partition.metrics().subpartitions.iter().any(is_absent) && start.elapsed() < GRACE {
            std::thread::sleep(GRACE / 100);
        }
        let _ = self.partition.fail(reason).wait();
    }

    /// A receiver that leaves is reported at once, and the others still get their records.
    #[cold]
    fn go_on_without(&mut self, error: tidegate::Error) -> Result<()> {
        let gone = matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::PeerLost);
        let Some(subpartition) = error.channel().filter(|_| gone) else {
            return Err(error.into());
        };
        if !std::mem::replace(&mut self.left[subpartition], true) {
            complain(&in_plain_words(error));
            ensure!(self.left.contains(&false), Exit::Reported);
        }
        Ok(())
    }
}

fn in_plain_words(error: tidegate::Error) -> anyhow::Error {
    match (error.kind(), error.channel()) {
        (ErrorKind::Cancelled, Some(index)) => {
            anyhow!("the receiver of subpartition {index} stopped before the end")
        }
        _ => error.into(),
    }
}
