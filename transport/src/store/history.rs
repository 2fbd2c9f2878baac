//! The writers that a log has had, and what each took back of those before it.
//!
//! A writer that appends changes no file. It begins a new segment, whose marks say where each subpartition
//! goes on. Whatever earlier segments hold beyond those marks is *cut*: cursors step over it.

use super::format::{Generation, Location};
use super::log::Log;
use super::mark::Mark;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct History {
    /// Oldest first, and without the first writer, who cut nothing.
    generations: Vec<Generation>,
    /// It is not known what was cut of the segments before this one.
    known_from: u64,
}

/// Where a subpartition leaves one writer's segments, and the segment in which it goes on.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub(super) mark: Mark,
    pub(super) next_segment: u64,
}

impl History {
    /// Follows the prefaces back from the segment at `index`, with one read for each writer.
    pub(super) fn read(log: &mut Log, index: usize) -> Result<Self> {
        let (mut history, mut unread) = (Self::default(), index + 1);
        while unread > 0 {
            unread -= 1;
            let Some(preface) = unless_damaged(log.preface(log.segments.list()[unread].number))? else {
                continue;
            };
            let generation = preface.map(|preface| preface.generation).unwrap_or_default();
            match history.generations.last() {
                Some(later) if later.number - 1 != generation.number => {
                    history.known_from = later.first_segment;
                    break;
                }
                _ if generation.number == 0 => break,
                _ => history.generations.push(generation),
            }
            unread = log.segments.list().partition_point(|segment| segment.number < generation.first_segment);
        }
        history.generations.reverse();
        Ok(history)
    }

    /// For a log whose last writer's preface is damaged. Its first segment is `number`.
    pub(super) fn unknown_before(number: u64) -> Self {
        Self { generations: Vec::new(), known_from: number }
    }

    /// The last writer's.
    pub(super) fn current(&self) -> Generation {
        self.generations.last().copied().unwrap_or_default()
    }

    pub(super) fn push(&mut self, generation: Generation) {
        self.generations.push(generation);
    }

    /// The first segment of the earliest writer that went on after barrier `id` or a later one, from segment `oldest`
    /// on. Writers before one that went back further do not count, as that one has taken their barriers back.
    ///
    /// Where its mark is before barrier `id`, it has reopened a subpartition whose end stood for that barrier.
    pub(super) fn restart_past(&self, id: u64, oldest: u64) -> Option<u64> {
        let kept = self.generations.iter().rev().take_while(|generation| generation.first_segment >= oldest);
        let restarts =
            kept.filter_map(|generation| Some((generation.after_barrier?, generation.first_segment)));
        restarts.take_while(|&(barrier, _)| barrier >= id).last().map(|(_, first_segment)| first_segment)
    }

    /// The first segment of the writer with this number, if that is known.
    pub(super) fn first_segment(&self, number: u32) -> Option<u64> {
        let index = number.checked_sub(self.generations.first()?.number)?;
        Some(self.generations.get(index as usize)?.first_segment)
    }
}

/// The earliest cut of `subpartition` that may lie in segment `number` or before it.
pub(super) fn cut(log: &mut Log, number: u64, subpartition: usize) -> Result<Option<Cut>> {
    if number < log.history.known_from {
        return Err(unknown(log, number));
    }
    let mut earliest = None::<Cut>;
    for index in 0..log.history.generations.len() {
        let Generation { first_segment, cuts_from, .. } = log.history.generations[index];
        if (cuts_from..first_segment).contains(&number) {
            let mark = log.segment_mark(first_segment, subpartition)?;
            if earliest.is_none_or(|cut| mark.offset <= cut.mark.offset) {
                earliest = Some(Cut { mark, next_segment: first_segment });
            }
        }
    }
    Ok(earliest)
}

/// Fails if it is not known who the last writer was, and so what it has taken back.
pub(super) fn check_last_writer(log: &Log) -> Result<()> {
    let History { ref generations, known_from } = log.history;
    if generations.is_empty() && known_from > 0 { Err(unknown(log, known_from)) } else { Ok(()) }
}

fn unknown(log: &Log, segment: u64) -> Error {
    log.damaged(
        Location { segment, offset: 0 },
        "the files that say how much of it counts are missing or damaged",
    )
}

/// `None` if the files are damaged. Other errors, such as a failed read, say nothing of what the files hold.
pub(super) fn unless_damaged<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::InvalidState => Ok(None),
        outcome => outcome.map(Some),
    }
}
