//! `--hdr`: HdrHistogram's interval log.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::ValueEnum;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::args::Case;
use super::measure::Interval;

/// What the lines of one log have in common.
pub struct Log {
    start: SystemTime,
    /// Whether each line names its case. HdrHistogram's tools read untagged lines by default.
    tagged: bool,
}

impl Log {
    pub fn begin(out: &mut impl Write, tagged: bool) -> Result<Self> {
        let start = SystemTime::now();
        IntervalLogWriterBuilder::new()
            .add_comment("[Histogram log format version 1.3]")
            .add_comment("Round trips in nanoseconds. Interval_Max is in milliseconds.")
            .with_start_time(start)
            .with_base_time(start)
            .begin_log_with(out, &mut V2DeflateSerializer::new())?;
        Ok(Self { start, tagged })
    }

    pub fn append(&self, out: &mut impl Write, case: &Case, interval: &Interval) -> Result<()> {
        let transport = case.transport.and_then(|named| named.to_possible_value());
        let transport = transport.as_ref().map_or("remote", |value| value.get_name());
        let tag = format!("{transport}-{}B-{}ch", case.size_bytes, case.channels);
        IntervalLogWriterBuilder::new()
            .with_max_value_divisor(1e6)
            .begin_log_with(out, &mut V2DeflateSerializer::new())?
            .write_histogram(
                &interval.round_trips,
                interval.began.duration_since(self.start).unwrap_or_default(),
                Duration::from_secs_f64(interval.seconds),
                Tag::new(&tag).filter(|_| self.tagged),
            )?;
        Ok(())
    }
}
