//! What `recv` knows of its senders, whether it prints or stores their records.

use std::ops::Range;
use std::task::Poll;

use anyhow::{Result, ensure};
use tidegate::{Address, GateHandle, Item, Node, Position, Records, WhenBehind};

use super::args::RecvArgs;
use super::lookout::Lookout;
use crate::failure::describe;
use crate::format::{Format, Framing, bare_header, framing_partition};
use crate::progress::{complain, message};

/// How many events may come before a stored channel's framing, as in a recording.
const MAX_EVENTS_BEFORE_FRAMING: usize = 1024;

#[derive(Clone, Default)]
struct Sender {
    /// `None` until its event or the first record has come.
    framing: Option<Framing>,
    has_sent_records: bool,
}

pub struct Senders<'a> {
    args: &'a RecvArgs,
    node: &'a Node,
    gate: GateHandle,
    lookout: Lookout,
    channels: Vec<Sender>,
    /// The first header that came.
    header: Option<Vec<u8>>,
    /// The records are appended to a stream that has its header already.
    pub skips_header: bool,
    /// The first channel whose sender goes by key, and that sender's number of subpartitions.
    first_keyed: Option<(usize, usize)>,
    /// What is left of `--count`.
    pub wanted: u64,
    /// The first sender's failure. It has been reported.
    pub failure: Option<String>,
}

impl<'a> Senders<'a> {
    pub fn new(args: &'a RecvArgs, node: &'a Node, gate: GateHandle, lookout: Lookout) -> Self {
        let (channels, wanted) =
            (vec![Sender::default(); args.addresses.len()], args.count.unwrap_or(u64::MAX));
        Self {
            args,
            node,
            gate,
            lookout,
            channels,
            header: None,
            skips_header: false,
            first_keyed: None,
            wanted,
            failure: None,
        }
    }

    pub fn on_framing(&mut self, channel: usize, mut framing: Framing) -> Result<()> {
        ensure!(
            framing.format != Format::Raw || self.channels.len() == 1,
            "{} sends raw bytes, which cannot be mixed with another sender's",
            self.args.addresses[channel]
        );
        // What this receiver stores is one subpartition, so its framing names no number of them.
        if let Some(count) = framing.keyed_subpartitions.take() {
            let (first, first_count) = *self.first_keyed.get_or_insert((channel, count));
            ensure!(
                count == first_count,
                "{} spreads its keys over {first_count} subpartitions and {} over {count}, so equal keys \
                 would reach different receivers; give all senders the same --subpartitions",
                self.args.addresses[first],
                self.args.addresses[channel]
            );
        }
        // A sender that has appended to a stored stream names no header, as the stream has had it.
        framing.has_header |= self.channels[channel].framing.is_some_and(|earlier| earlier.has_header);
        self.channels[channel].framing = Some(framing);
        Ok(())
    }

    /// The framing of a channel that has brought records.
    #[inline]
    pub fn framing(&mut self, channel: usize) -> Result<Framing> {
        if let Some(framing) = self.channels[channel].framing {
            return Ok(framing);
        }
        let may_be_late = self.args.start().is_some_and(|start| start != Position::START)
            || self.gate.metrics().channels[channel].shared;
        let first = if may_be_late { self.first_framing(channel)? } else { Framing::default() };
        self.on_framing(channel, Framing { has_header: false, ..first })?;
        self.framing(channel)
    }

    /// A channel that starts late has missed its framing, so this reads the channel's start too, or else the copy
    /// that a shared sender keeps. Without either, the records are taken to be in the format that the user asked for.
    #[cold]
    fn first_framing(&self, channel: usize) -> Result<Framing> {
        let (args, address) = (self.args, &self.args.addresses[channel]);
        let mut found = self.read_framing(address, &args.partition, args.subpartition)?;
        let copy = framing_partition(&args.partition);
        if found.is_none()
            && self.node.inspect(address).is_ok_and(|node| node.partitions.iter().any(|it| it.name == copy))
        {
            found = self.read_framing(address, &copy, 0)?;
        }
        Ok(found.unwrap_or(Framing { format: args.format.unwrap_or_default(), ..Framing::default() }))
    }

    /// `None` if the subpartition's start is gone.
    fn read_framing(
        &self,
        address: &Address,
        partition: &str,
        subpartition: usize,
    ) -> Result<Option<Framing>> {
        let gate = self.node.gate().channel(address, partition, subpartition);
        let mut gate = gate.starting_at(Position::START).when_behind(WhenBehind::Fail).open()?;
        for _ in 0..MAX_EVENTS_BEFORE_FRAMING {
            match gate.next_timeout(self.args.timeout()) {
                Poll::Ready(Ok(Some(Item::Event { event, .. }))) => match Framing::of(&event) {
                    None => continue,
                    found => return Ok(found),
                },
                Poll::Ready(Ok(_)) => return Ok(Some(Framing::default())),
                Poll::Ready(Err(_)) | Poll::Pending => break,
            }
        }
        Ok(None)
    }

    /// Which of `records` to pass on: not a header that another sender has brought, and none past `--count`.
    pub fn select(&mut self, records: &Records<'_>) -> Result<Range<usize>> {
        let (sender, mut start) = (&mut self.channels[records.channel()], 0);
        let is_first = !std::mem::replace(&mut sender.has_sent_records, true);
        if is_first && sender.framing.is_some_and(|framing| framing.has_header) {
            let header = bare_header(records.iter().next().unwrap_or_default());
            ensure!(self.header.as_ref().is_none_or(|first| first == header), "the senders' headers differ");
            start = usize::from(self.header.replace(header.into()).is_some() || self.skips_header);
        }
        let count = self.wanted.min(records.len().saturating_sub(start) as u64);
        self.wanted -= count;
        Ok(start..start + count as usize)
    }

    /// Says so if `item` tells of a lost connection, or of a new one.
    pub fn on_connection(&self, item: &Item<'_>) {
        let (channel, news) = match *item {
            Item::Reconnecting { channel } => (channel, "reconnecting"),
            Item::Reconnected { channel } => (channel, "reconnected"),
            _ => return,
        };
        message(format_args!("tidegate: {news} to {}", self.args.addresses[channel]));
    }

    pub fn on_gap(&self, channel: usize, records: u64) {
        match &self.args.addresses[..] {
            [_] => message(format_args!("skipped {records} records")),
            addresses => message(format_args!("skipped {records} records of {}", addresses[channel])),
        }
    }

    /// One sender's failure is reported at once, and the others are still read.
    pub fn on_error(&mut self, error: tidegate::Error) -> Result<()> {
        let Some(channel) = error.channel() else { return Err(error.into()) };
        let address = &self.args.addresses[channel];
        let error = self.lookout.explain(error, channel, address, &self.args.partition);
        let error = if self.channels.len() > 1 { error.context(format!("reading {address}")) } else { error };
        complain(&error);
        self.failure.get_or_insert_with(|| describe(&error));
        Ok(())
    }
}
