//! `tidegate recv`: records to standard output, or to a folder.

mod args;
mod lookout;
mod printer;
mod recorder;
mod senders;

use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tidegate::{Event, Gate, GateBuilder, Item};

use crate::failure::Exit;
use crate::format::{Format, Framing};
use crate::node;
use crate::progress::Progress;
pub use args::RecvArgs;
use lookout::Lookout;
use printer::Printer;
use senders::Senders;

/// After the last record of `--count`, how long an end that follows is awaited, so that its sender succeeds.
const END_GRACE: Duration = Duration::from_millis(200);

fn print(mut gate: Gate, senders: &mut Senders<'_>, mut printer: Printer) -> Result<()> {
    let progress = Progress::start("received", printer.is_terminal(), None);
    while senders.wanted > 0 {
        let polled = match printer.flush_if_due()? {
            Some(timeout) => gate.next_timeout(timeout),
            None => Poll::Ready(gate.next()),
        };
        match polled {
            Poll::Ready(Ok(Some(Item::Records(records)))) => {
                let format = senders.framing(records.channel())?.format;
                let (wanted, mut rest) = (senders.select(&records)?, records.iter());
                rest.by_ref().take(wanted.start).for_each(drop);
                let size_bytes = printer.print(format, rest.take(wanted.len()))?;
                progress.add(if format == Format::Raw { 0 } else { wanted.len() as u64 }, size_bytes);
                if wanted.end < records.len() {
                    // The rest counts as unread, so the sender does not take the stream for delivered.
                    records.put_back();
                }
            }
            Poll::Ready(Ok(Some(Item::Event { event: Event::End, .. }))) => {
                printer.flush()?;
                gate.acknowledge()?;
            }
            Poll::Ready(Ok(Some(Item::Event { channel, event: Event::Gap(records) }))) => {
                printer.flush()?;
                senders.on_gap(channel, records);
            }
            Poll::Ready(Ok(Some(Item::Event { channel, event }))) => {
                Framing::of(&event).map_or(Ok(()), |framing| senders.on_framing(channel, framing))?;
            }
            Poll::Ready(Ok(None)) => break,
            Poll::Ready(Err(error)) => printer.flush().and_then(|()| senders.on_error(error))?,
            Poll::Ready(Ok(Some(other))) => senders.on_connection(&other),
            Poll::Pending => {}
        }
    }
    printer.flush()?;
    await_end(&mut gate);
    Ok(gate.acknowledge()?)
}

/// Reads on while only events come, and leaves any records unread.
fn await_end(gate: &mut Gate) {
    let deadline = Instant::now() + END_GRACE;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match gate.next_timeout(left) {
            Poll::Ready(Ok(Some(Item::Records(records)))) => return records.put_back(),
            Poll::Ready(Ok(Some(_))) => {}
            _ => return,
        }
    }
}

pub fn run(args: &RecvArgs, settings: &node::Settings) -> Result<()> {
    let mut builder = settings.builder()?;
    if let Some(bytes) = args.pool {
        builder = builder.max_window_bytes(bytes);
    }
    let (node, printer) = (builder.start()?, Printer::new(args.format)?);
    // A folder that cannot be written must not cost a sender its channel, so this comes before the gate.
    let recording = args.storing.store().map(|store| node.partition(&args.partition).store(store).open());
    let recording = recording.transpose()?;
    let lookout = Lookout::new(args.addresses.len());
    let mut gate = node.gate().name("recv").request_timeout(args.timeout()).producer_state(lookout.verdict());
    for address in &args.addresses {
        gate = gate.channel(address, &args.partition, args.subpartition);
        gate = args.start().into_iter().fold(gate, GateBuilder::starting_at);
    }
    // A sender succeeds only once its records are printed or on the disk.
    let gate =
        gate.reconnect(args.reconnect).when_behind(args.when_behind).defer_acknowledgements(true).open()?;
    let _looking = lookout.start(node.clone(), gate.handle(), args.addresses.clone())?;

    let mut senders = Senders::new(args, &node, gate.handle(), lookout);
    let outcome = match recording {
        Some(partition) => {
            let stored = node.stored(&args.partition).context("the recording has stopped")?;
            recorder::record(gate, &mut senders, partition, &stored)
        }
        None => print(gate, &mut senders, printer),
    };
    // The lookout may still hold the node, so dropping it would not send the last acknowledgements.
    node.shutdown();
    outcome?;
    ensure!(senders.failure.is_none(), Exit::Reported);
    Ok(())
}
