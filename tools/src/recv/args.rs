//! The options of `recv`.

use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser};
use tidegate::{Address, Position, WhenBehind};

use crate::format::Format;
use crate::store::StoreArgs;
use crate::units;

#[derive(clap::Args)]
pub struct RecvArgs {
    /// Where the senders listen
    #[arg(required = true, value_name = "ADDRESS")]
    pub addresses: Vec<Address>,
    /// How to print a record [default: as its sender read it]
    #[arg(long)]
    pub format: Option<Format>,
    /// Stop after this many records
    #[arg(long, value_name = "N", value_parser = units::parse_count)]
    pub count: Option<u64>,
    /// Start after this many records of a stored or shared channel
    #[arg(long, value_name = "N", value_parser = units::parse_count)]
    skip: Option<u64>,
    /// Start a stored or shared channel at `oldest` or `latest`, after `barrier:ID`, or a stored one at `time:2026-12-31T09:00:00Z`
    #[arg(long, value_name = "POSITION", conflicts_with = "skip")]
    from: Option<Position>,
    /// Go on with a stored or shared channel after a lost connection
    #[arg(long)]
    pub reconnect: bool,
    /// When too far behind a shared sender: `wait` holds it back, `fail` gives up, `skip` goes to its latest record
    #[arg(long, value_name = "WHAT", default_value = "wait")]
    pub when_behind: WhenBehind,
    #[command(flatten)]
    pub storing: StoreArgs,
    /// The partition to read
    #[arg(long, value_name = "NAME", default_value = crate::send::DEFAULT_PARTITION, value_parser = NonEmptyStringValueParser::new())]
    pub partition: String,
    /// The subpartition to read, counted from 0
    #[arg(long, value_name = "I", default_value_t = 0, value_parser = RangedU64ValueParser::<usize>::new().range(0..units::MAX_SUBPARTITIONS))]
    pub subpartition: usize,
    /// How long to wait for a sender to appear, or 0 for no limit
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration, default_value = "60s")]
    timeout: Duration,
    /// The most that may be on its way from one sender over TCP [default: what the link needs]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub pool: Option<usize>,
}

impl RecvArgs {
    pub fn start(&self) -> Option<Position> {
        let skipped = |count| if count > 0 { Position::after_records(count) } else { Position::START };
        self.from.or(self.skip.map(skipped))
    }

    pub fn timeout(&self) -> Duration {
        if self.timeout.is_zero() { Duration::MAX } else { self.timeout }
    }
}
