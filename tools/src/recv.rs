//! `tidegate recv`: records to lines.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use tidegate::{Address, Item};

use crate::progress::Progress;
use crate::table::WRITE_FAILED;
use crate::{Exit, node, residency, units};

const BUFFER_BYTES: usize = 256 * 1024;

/// A line after a pause is printed at once. Lines that follow within this time share a write.
const WRITE_GAP: Duration = Duration::from_millis(1);

#[derive(clap::Args)]
pub struct RecvArgs {
    /// Where the senders listen
    #[arg(required = true, value_name = "ADDRESS")]
    addresses: Vec<Address>,
    /// The partition to read
    #[arg(long, value_name = "NAME", default_value = crate::send::DEFAULT_PARTITION, value_parser = NonEmptyStringValueParser::new())]
    partition: String,
    /// The subpartition to read, counted from 0
    #[arg(long, value_name = "I", default_value_t = 0, value_parser = RangedU64ValueParser::<usize>::new().range(0..units::MAX_SUBPARTITIONS))]
    subpartition: usize,
    /// How long to wait for a sender to appear
    #[arg(long, value_name = "DURATION", value_parser = units::parse_positive_duration, default_value = "60s")]
    timeout: Duration,
}

#[inline]
fn print_line(out: &mut impl Write, record: &[u8]) -> io::Result<()> {
    if record.len() <= residency::STEP_BYTES {
        out.write_all(record)?;
    } else {
        for part in record.chunks(residency::STEP_BYTES) {
            out.write_all(part)?;
            residency::evict(part);
        }
    }
    out.write_all(b"\n")
}

pub fn run(args: &RecvArgs, settings: &node::Settings) -> Result<()> {
    let node = settings.builder()?.start()?;
    let mut gate = node.gate().name("recv").request_timeout(args.timeout);
    for address in &args.addresses {
        gate = gate.channel(address, &args.partition, args.subpartition);
    }
    let mut gate = gate.open()?;

    // `Stdout` would search every buffer for its last newline and split the write there.
    let stdout = io::stdout().as_fd().try_clone_to_owned();
    let stdout = File::from(stdout.context(WRITE_FAILED)?);
    let mut progress = Progress::start("received", &stdout, None);
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, stdout);
    let mut write_at = Instant::now();
    let mut outcome = Ok(());
    loop {
        let now = Instant::now();
        if now >= write_at && !out.buffer().is_empty() {
            out.flush().context(WRITE_FAILED)?;
            write_at = Instant::now() + WRITE_GAP;
        }
        let polled = if out.buffer().is_empty() {
            Poll::Ready(gate.next())
        } else {
            gate.next_timeout(write_at - now)
        };
        match polled {
            Poll::Ready(Ok(Some(Item::Records(records)))) => {
                for record in &records {
                    print_line(&mut out, record).context(WRITE_FAILED)?;
                    progress.count(record);
                }
            }
            Poll::Ready(Ok(None)) => return out.flush().context(WRITE_FAILED).and(outcome),
            Poll::Ready(Err(error)) => {
                out.flush().context(WRITE_FAILED)?;
                let Some(channel) = error.channel() else {
                    return Err(error.into());
                };
                let error = anyhow::Error::new(error);
                crate::complain(&match &args.addresses[..] {
                    [_] => error,
                    several => error.context(format!("reading {}", several[channel])),
                });
                outcome = Err(Exit::Reported.into());
            }
            Poll::Ready(Ok(Some(_))) | Poll::Pending => {}
        }
    }
}
