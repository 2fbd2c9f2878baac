//! What a record is, and how a sender tells its receivers.

use clap::ValueEnum;
use tidegate::Event;

const PREFIX: &str = "tidegate format ";
const KEYED: &str = "keyed=";

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Format {
    /// Ended by a newline
    #[default]
    Lines,
    /// Ended by a NUL byte, as from `find -print0`
    Nul,
    /// A CSV row, with quotes and any line ending
    Csv,
    /// A line that holds one JSON value
    Json,
    /// Any bytes, copied as they are
    Raw,
}

impl Format {
    /// What is between fields, unless the user says otherwise.
    pub fn delimiter(self) -> char {
        if self == Self::Csv { ',' } else { '\t' }
    }

    /// What messages call one record.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Lines | Self::Json => "line",
            Self::Nul | Self::Csv | Self::Raw => "record",
        }
    }
}

/// The shape of a sender's stream. Unless it is the default, it is each channel's first event.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Framing {
    pub format: Format,
    /// The channel's first record names the fields.
    pub has_header: bool,
    /// The number of subpartitions over which the sender spreads its keys, if it sends by key.
    pub keyed_subpartitions: Option<usize>,
}

impl Framing {
    /// What comes before a writer's records. One that `appends` writes no second header, and names even the
    /// default format, as the earlier writer may have had another.
    pub fn event(self, appends: bool) -> Option<Event> {
        let format = self.format.to_possible_value().expect("no format is hidden");
        let header = if self.has_header && !appends { " header" } else { "" };
        let keyed = self.keyed_subpartitions.map(|count| format!(" {KEYED}{count}")).unwrap_or_default();
        let text = format!("{PREFIX}{}{header}{keyed}", format.get_name());
        (appends || self != Self::default()).then(|| Event::User(text.into()))
    }

    /// `None` for any other event.
    pub fn of(event: &Event) -> Option<Self> {
        let Event::User(payload) = event else { return None };
        let mut words = str::from_utf8(payload).ok()?.strip_prefix(PREFIX)?.split(' ');
        let format = Format::from_str(words.next()?, false).ok()?;
        let keyed_subpartitions = words.clone().find_map(|word| word.strip_prefix(KEYED)?.parse().ok());
        Some(Self { format, has_header: words.any(|word| word == "header"), keyed_subpartitions })
    }
}

/// The partition in which a shared sender keeps its [`Framing`] event, which `partition` itself soon overwrites.
pub fn framing_partition(partition: &str) -> String {
    format!("{partition}.format")
}

/// A record without its `\n`, `\r\n` or `\r`.
pub fn without_line_ending(record: &[u8]) -> &[u8] {
    let record = record.strip_suffix(b"\n").unwrap_or(record);
    record.strip_suffix(b"\r").unwrap_or(record)
}

/// A header as it is compared with another.
pub fn bare_header(record: &[u8]) -> &[u8] {
    crate::units::without_bom(without_line_ending(record))
}
