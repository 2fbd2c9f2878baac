//! Quantities as people type and read them.

use std::time::Duration;

use bytesize::ByteSize;

/// Longer than any real wait, and short enough to add to any instant.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// The library's limit for one partition.
pub const MAX_SUBPARTITIONS: u64 = 10_000;

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = text.parse::<ByteSize>().ok();
    size.and_then(|size| size.as_u64().try_into().ok()).ok_or("expected a size such as 512, 64KiB or 1GiB")
}

/// A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or("expected a duration such as 250ms, 1.5 (seconds) or 2m, of at most a year")
}

pub fn parse_positive_duration(text: &str) -> Result<Duration, &'static str> {
    match parse_duration(text)? {
        Duration::ZERO => Err("it must be more than zero"),
        duration => Ok(duration),
    }
}

/// A number, with `k`, `M` or `G` for thousands, millions or billions.
pub fn parse_number(text: &str) -> Option<f64> {
    let scaled = |(suffixes, factor): ([char; 2], f64)| Some((text.strip_suffix(suffixes)?, factor));
    let units = [(['k', 'K'], 1e3), (['m', 'M'], 1e6), (['g', 'G'], 1e9)];
    let (digits, factor) = units.into_iter().find_map(scaled).unwrap_or((text, 1.0));
    digits.parse::<f64>().ok().map(|number| number * factor).filter(|number| number.is_finite())
}

pub fn parse_count(text: &str) -> Result<u64, &'static str> {
    let is_whole = |number: &f64| (0.0..1e15).contains(number) && (number - number.round()).abs() < 1e-3;
    let scaled = || parse_number(text).filter(is_whole).map(|number| number.round() as u64);
    text.parse().ok().or_else(scaled).ok_or("expected a whole number such as 500 or 10k")
}

/// One character, or an escape for one that is hard to type.
pub fn parse_character(text: &str) -> Result<char, &'static str> {
    match text {
        r"\t" | "tab" => Ok('\t'),
        r"\0" => Ok('\0'),
        r"\\" => Ok('\\'),
        _ => match text.strip_prefix(r"\x") {
            Some(hex) => u8::from_str_radix(hex, 16).ok().filter(u8::is_ascii).map(char::from),
            None => text.parse().ok(),
        }
        .ok_or(r"expected one character, \t, \0 or \xNN"),
    }
}

/// Parses a count from 1 to `max`.
pub fn count_up_to(max: u64) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=max).into()
}

pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Three significant digits, in the first of `units` that leaves fewer than four.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        _ if unit == 0 || value.fract() == 0.0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", " k", " M", " G", " T"])
}

pub fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

pub fn byte_rate(value: f64) -> String {
    scaled(value, 1000.0, &[" B/s", " kB/s", " MB/s", " GB/s"])
}

pub fn nanoseconds(value: f64) -> String {
    scaled(value, 1000.0, &[" ns", " µs", " ms", " s"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_sizes_and_durations() {
        assert_eq!(parse_size("64KiB"), Ok(65536));
        assert_eq!(parse_size("8"), Ok(8));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_duration("0.5"), Ok(Duration::from_millis(500)));
        for bad in ["", "-1", "NaN", "inf", "soon", "1e18"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn parses_counts_and_characters() {
        assert_eq!(["0", "100k", "1.1M", "1e3"].map(parse_count), [0, 100_000, 1_100_000, 1000].map(Ok));
        assert!(["", "k", "-1", "1.5", "inf", "1x"].iter().all(|bad| parse_count(bad).is_err()));
        assert_eq!(
            [r"\t", "\t", r"\x1f", r"\", "§"].map(parse_character),
            ['\t', '\t', '\x1f', '\\', '§'].map(Ok)
        );
        assert!(["", "ab", r"\xff"].iter().all(|bad| parse_character(bad).is_err()));
    }

    #[test]
    fn rounds_into_the_next_unit() {
        assert_eq!(count(999.4), "999");
        assert_eq!(count(999_600.0), "1.00 M");
        assert_eq!(bytes(32768.0), "32 KiB");
        assert_eq!(nanoseconds(12_340.0), "12.3 µs");
    }
}
