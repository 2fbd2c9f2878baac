//! A real writer that follows a random script, and its flush timer.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use tidegate_shm::{EventRoom, FlushMode, PoolConfig, RawEvent, Stall, Target, Writer};
use tidegate_testkit::Flag;
use tidegate_transport::proto::Announcement;
use tidegate_transport::record::tag;
use tidegate_transport::{PublishedPartition, limits};

use crate::parts::{event, framed};
use crate::seeds::{one_in, size};

/// Fewer than a receiver queues, so that none is moot.
const MOST_BARRIERS: usize = 12;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 4 << 20];
    Rng::with_seed(0).fill(&mut bytes);
    // Half of it shrinks when it is compressed.
    bytes.chunks_mut(512).take(4096).for_each(|part| part[32..].fill(7));
    bytes
});

fn noise(rng: &mut Rng, len: usize) -> &'static [u8] {
    &NOISE[rng.usize(..NOISE.len() - len)..][..len]
}

#[derive(Clone)]
pub enum Item {
    Record(Rc<[u8]>),
    Event(RawEvent<'static>),
}

/// What was written to a subpartition, and its consumer has yet to see.
#[derive(Default)]
pub struct Owed {
    pub items: VecDeque<Item>,
    pub announcements: VecDeque<Announcement>,
    position: u64,
}

struct Call {
    target: Target,
    item: Item,
    /// The bytes of a spanning record that are out.
    written: usize,
}

pub struct Producer {
    pub writer: Writer,
    pub config: PoolConfig,
    pub node: usize,
    /// `None` until it is published.
    pub partition: Option<Arc<PublishedPartition>>,
    pub owed: Vec<Owed>,
    /// Whether records arrive without a call to flush.
    pub flushes_itself: bool,
    /// The subpartitions that got the ending, once it is written.
    pub ended: Option<Vec<usize>>,
    /// Every consumer has read the ending or left.
    pub done: bool,
    /// It falls idle when it has written all that it may, and does not end.
    pub awaits_demand: bool,
    call: Option<Call>,
    calls_left: usize,
    bytes_left: usize,
    record_bits: u32,
    barriers: usize,
    asleep: bool,
    doorbell: Arc<Flag>,
    timer: Arc<Flag>,
}

impl Producer {
    pub fn new(node: usize, rng: &mut Rng) -> Self {
        Self::with_subpartitions(node, rng.usize(1..=3), rng)
    }

    /// It has one subpartition, and writes only what [`Producer::allow`] allows.
    pub fn on_demand(node: usize, rng: &mut Rng) -> Self {
        let random = Self::with_subpartitions(node, 1, rng);
        Self { awaits_demand: true, calls_left: usize::MAX, bytes_left: 0, record_bits: 16, ..random }
    }

    pub fn allow(&mut self, bytes: usize) {
        self.bytes_left += bytes;
    }

    fn with_subpartitions(node: usize, subpartitions: usize, rng: &mut Rng) -> Self {
        let huge = one_in(rng, 200);
        let slots = 8 << rng.u32(..5);
        let config = PoolConfig {
            subpartitions,
            subscribers: 0,
            is_shared: false,
            slots,
            reserved_slots: rng.usize(4..=slots / 2),
            buffer_bytes: if huge { 128 << 10 } else { 64 * (1 + size(rng, 9)) },
            buffers: if huge { 20 } else { size(rng, 4) },
            max_claim_bytes: 64 + size(rng, 15),
            backlog_bytes: 1 + size(rng, 10) * size(rng, 12),
            overdraft_bytes: if one_in(rng, 4) { size(rng, 14) } else { 0 },
            alignment: 4 << rng.u32(..5),
            huge_pages: false,
        };
        let timer = Arc::<Flag>::default();
        let mode = match rng.u8(..4) {
            0 => FlushMode::Manual,
            1 => FlushMode::EveryCommit,
            _ => FlushMode::Timer(timer.clone().into()),
        };
        Self {
            flushes_itself: !matches!(mode, FlushMode::Manual),
            writer: Writer::create(config, mode).unwrap(),
            config,
            node,
            partition: None,
            owed: (0..config.subpartitions).map(|_| Owed::default()).collect(),
            ended: None,
            done: false,
            awaits_demand: false,
            call: None,
            calls_left: rng.usize(..200),
            bytes_left: if huge { 4 << 20 } else { 256 << 10 },
            record_bits: if huge { 21 } else { rng.u32(6..=17) },
            barriers: 0,
            asleep: false,
            doorbell: Arc::default(),
            timer,
        }
    }

    /// One pass of the timer, unless it is parked.
    pub fn run_timer(&mut self) -> bool {
        let (source, awake) = (self.writer.shared(), self.timer.take());
        if awake {
            source.flush_armed();
            source.is_scheduled().then(|| self.timer.raise());
        }
        awake
    }

    /// One call, unless the writer sleeps and its doorbell has not rung.
    pub fn run(&mut self, rng: &mut Rng) -> bool {
        let is_idle = self.awaits_demand && self.bytes_left == 0 && self.call.is_none();
        if self.done || is_idle || (self.asleep && !self.take_ring()) {
            return false;
        }
        if self.call.is_none() && self.ended.is_none() {
            self.call = Some(self.choose(rng));
        }
        self.asleep = !self.attempt(rng) && {
            self.take_ring();
            self.writer.shared().doorbell().prepare(Some(&self.doorbell.clone().into()));
            !self.attempt(rng)
        };
        if !self.asleep {
            self.writer.shared().doorbell().cancel();
        }
        true
    }

    /// Whether the doorbell has rung. A ring from another process comes through its eventfd.
    fn take_ring(&self) -> bool {
        nix::unistd::read(self.writer.shared().doorbell().fd(), &mut [0; 8]).is_ok() | self.doorbell.take()
    }

    /// The call that waits times out.
    pub fn give_up(&mut self) {
        let Some(call) = self.call.take() else { return };
        self.asleep = false;
        if call.written > 0 {
            let outcome = self.send_event(call.target, event(tag::ABANDON, &[], EventRoom::AfterData));
            assert!(!matches!(outcome, Err(Stall::Full(_))), "an abandoned record found no slot");
        }
    }

    /// Interrupts the script with a barrier for all subpartitions.
    pub fn checkpoint(&mut self, rng: &mut Rng) {
        if self.ended.is_none() && self.barriers < MOST_BARRIERS {
            self.give_up();
            let outcome =
                self.send_event(Target::All, event(tag::BARRIER, noise(rng, 24), EventRoom::Reserved));
            assert!(self.barriers > 0 || !matches!(outcome, Err(Stall::Full(_))), "data held up a barrier");
        }
    }

    fn choose(&mut self, rng: &mut Rng) -> Call {
        let subpartition = rng.usize(..self.config.subpartitions);
        let mut target = if one_in(rng, 6) { Target::All } else { Target::Subpartition(subpartition) };
        let body_bytes = if one_in(rng, 16) { limits::EVENT_BODY_BYTES } else { size(rng, 14) };
        self.calls_left = self.calls_left.saturating_sub(1);
        let item = match rng.u8(..24) {
            _ if self.calls_left == 0 || self.bytes_left == 0 => {
                target = Target::All;
                let (tag, len) =
                    if one_in(rng, 4) { (tag::FAIL, limits::REASON_BYTES) } else { (tag::END, 0) };
                Item::Event(event(tag, noise(rng, len), EventRoom::Last))
            }
            0 if self.barriers < MOST_BARRIERS => {
                Item::Event(event(tag::BARRIER, noise(rng, body_bytes.max(16)), EventRoom::Reserved))
            }
            1 => Item::Event(event(tag::USER, noise(rng, body_bytes), EventRoom::Ordinary)),
            2 => Item::Event(RawEvent {
                value: rng.u64(..),
                ..event(tag::WATERMARK, &[], EventRoom::Ordinary)
            }),
            choice => {
                match choice {
                    3 | 4 => self.writer.flush(),
                    5 => _ = self.writer.room(subpartition),
                    6 => drop(self.writer.claim(target, self.config.alignment << rng.u32(..10))),
                    _ => {}
                }
                let len = size(rng, self.record_bits);
                self.bytes_left = self.bytes_left.saturating_sub(len);
                let timestamp = one_in(rng, 4).then(|| rng.i64(..));
                Item::Record(framed(noise(rng, len), timestamp, self.config.alignment).into())
            }
        };
        Call { target, item, written: 0 }
    }

    /// False if the writer must wait.
    fn attempt(&mut self, rng: &mut Rng) -> bool {
        if let Some(subpartitions) = &self.ended {
            let over = |&subpartition: &usize| {
                self.writer.has_reader(subpartition) != Ok(true) || self.writer.is_all_released(subpartition)
            };
            self.done = subpartitions.iter().all(over);
            return self.done;
        }
        let mut call = self.call.take().expect("a call was chosen");
        let outcome = match call.item.clone() {
            Item::Event(event) => self.send_event(call.target, event),
            Item::Record(bytes) => self.send_record(&mut call, &bytes, one_in(rng, 32)),
        };
        let full = matches!(outcome, Err(Stall::Full(_) | Stall::Crowded(_)));
        if let Item::Event(RawEvent { room: EventRoom::Last, .. }) = call.item {
            assert!(!full, "the ending found no room");
            self.ended = Some(outcome.map_or(Vec::new(), |()| self.writer.recipients().to_vec()));
            self.writer.seal_all();
        }
        self.call = full.then_some(call);
        !full
    }

    fn send_record(&mut self, call: &mut Call, bytes: &[u8], in_parts: bool) -> Result<(), Stall> {
        let target = call.target;
        if call.written == 0 && !in_parts {
            match self.writer.claim(target, bytes.len()) {
                Ok(mut claim) => {
                    claim.bytes().copy_from_slice(bytes);
                    claim.commit();
                    call.written = bytes.len();
                    self.subpartitions(target).for_each(|owed| owed.position += bytes.len() as u64);
                }
                Err(Stall::NoRun) => assert!(bytes.len() > self.config.max_claim_bytes),
                Err(stall) => return Err(stall),
            }
        }
        while call.written < bytes.len() {
            let mut claim = self.writer.claim_part(target, bytes.len() - call.written)?;
            let len = claim.as_slice().len();
            claim.bytes().copy_from_slice(&bytes[call.written..][..len]);
            call.written += len;
            claim.commit_part((bytes.len() - call.written) as u32);
            self.subpartitions(target).for_each(|owed| owed.position += len as u64);
        }
        self.subpartitions(target).for_each(|owed| owed.items.push_back(call.item.clone()));
        Ok(())
    }

    fn send_event(&mut self, target: Target, event: RawEvent<'static>) -> Result<(), Stall> {
        self.writer.write_event(target, event)?;
        self.barriers += usize::from(event.tag == tag::BARRIER);
        for owed in self.subpartitions(target) {
            owed.items.push_back(Item::Event(event));
            if event.tag == tag::BARRIER {
                owed.announcements.push_back(Announcement {
                    body: event.body.to_vec(),
                    position: owed.position,
                    flags: 0,
                });
            }
        }
        Ok(())
    }

    fn subpartitions(&mut self, target: Target) -> impl Iterator<Item = &mut Owed> {
        match target {
            Target::Subpartition(subpartition) => self.owed[subpartition..=subpartition].iter_mut(),
            Target::All => self.owed.iter_mut(),
        }
    }
}
