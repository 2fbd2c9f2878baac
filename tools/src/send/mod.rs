//! `tidegate send`: files to records.

mod csv;
mod json;
mod key;
mod misread;
mod output;
mod records;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::NonEmptyStringValueParser;
use tidegate::{Address, KeyGroups, Node, NodeBuilder, Partition, PartitionBuilder};

use crate::failure::{self, Exit, usage};
use crate::format::{Format, Framing, framing_partition};
use crate::progress::{self, Progress};
use crate::stdio::{self, Blocking};
use crate::store::{self, StoreArgs};
use crate::{node, units};
use csv::CsvSplitter;
use json::JsonKey;
use key::{FieldChoice, Key, KeyField};
use output::{Output, Route};
use records::{ReadBuffer, RecordReader, Splitter, Terminator};

pub const DEFAULT_PARTITION: &str = "lines";
/// The most that one record of `--format raw` holds.
const RAW_RECORD_BYTES: usize = 64 << 10;
const FRAMING_POOL_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    RoundRobin,
    Broadcast,
    Key,
}

#[derive(clap::Args)]
pub struct SendArgs {
    /// Where receivers find this sender
    #[arg(long, value_name = "ADDRESS", required_unless_present = "store")]
    listen: Option<Address>,
    #[command(flatten)]
    storing: StoreArgs,
    /// Let any number of receivers come and go. With none, the input runs on
    #[arg(long, conflicts_with = "store")]
    shared: bool,
    /// What a record is
    #[arg(long, default_value = "lines")]
    format: Format,
    /// The first record names the fields, and goes to every receiver
    #[arg(long)]
    header: bool,
    /// The partition's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PARTITION, value_parser = NonEmptyStringValueParser::new())]
    partition: String,
    /// How many receivers share the records
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = units::count_up_to(units::MAX_SUBPARTITIONS))]
    subpartitions: usize,
    /// Which receiver gets a record
    #[arg(long, default_value = "round-robin")]
    by: By,
    /// The key's field: its number from 1, or its name, which implies --header. For json, a member's name
    /// or a JSON pointer [default: the whole record]
    #[arg(long, value_name = "K", value_parser = NonEmptyStringValueParser::new())]
    key_field: Option<String>,
    /// The character between fields [default: a tab, or for csv a comma]
    #[arg(long, value_name = "C", value_parser = units::parse_character)]
    delimiter: Option<char>,
    /// Compress on TCP and on disk, where it pays
    #[arg(long, value_name = "METHOD", default_value = "none")]
    compress: node::CompressionChoice,
    /// The memory for records that wait for their receivers [default: 4MiB, or more for many]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pool: Option<usize>,
    /// The inputs, one after another [default: standard input, as does -]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl SendArgs {
    fn framing(&self) -> Framing {
        let has_header = self.header || matches!(self.field(), Some(FieldChoice::Name(_)));
        let keyed_subpartitions = (self.by == By::Key).then_some(self.subpartitions);
        // To a receiver, JSON lines are lines like any others.
        let format = if self.format == Format::Json { Format::Lines } else { self.format };
        Framing { format, has_header, keyed_subpartitions }
    }

    /// The key's field in a record that is split at a delimiter.
    fn field(&self) -> Option<FieldChoice> {
        self.key_field.as_deref().filter(|_| self.format != Format::Json).map(FieldChoice::from)
    }

    fn delimiter(&self) -> char {
        self.delimiter.unwrap_or(self.format.delimiter())
    }

    fn route(&self) -> Result<Route> {
        let delimiter = self.delimiter();
        ensure!(self.key_field.is_none() || self.by == By::Key, usage("--key-field needs --by key"));
        ensure!(!matches!(self.field(), Some(FieldChoice::Number(0))), usage("fields are counted from 1"));
        match self.format {
            Format::Json => ensure!(
                !self.header && self.delimiter.is_none(),
                usage("--format json has neither --header nor --delimiter")
            ),
            Format::Csv => ensure!(
                delimiter.is_ascii() && !"\"\r\n".contains(delimiter),
                usage("with --format csv, --delimiter must be ASCII, and neither a quote nor a line ending")
            ),
            _ if self.delimiter.is_some() && self.key_field.is_none() => {
                bail!(usage("--delimiter needs --key-field or --format csv"))
            }
            Format::Raw => ensure!(
                !self.header
                    && (self.by == By::Broadcast || (self.by, self.subpartitions) == (By::RoundRobin, 1)),
                usage(
                    "--format raw has no header or keys, and reaches several receivers only with --by broadcast"
                )
            ),
            Format::Lines | Format::Nul => {}
        }
        Ok(match self.by {
            By::Key => {
                let key = match self.format {
                    Format::Json => Key::Json(JsonKey::new(self.key_field.clone())),
                    _ => Key::Field(KeyField::new(self.field(), self.format, self.delimiter)),
                };
                Route::Key(key, KeyGroups::new(self.subpartitions)?)
            }
            By::RoundRobin => Route::RoundRobin { next: 0 },
            By::Broadcast => Route::Broadcast,
        })
    }

    /// Lets receivers that join late learn the format, for as long as the result is kept.
    fn publish_framing(&self, node: &Node) -> Result<Option<Partition>> {
        let Some(event) = self.framing().event(false).filter(|_| self.shared) else { return Ok(None) };
        let builder = node.partition(framing_partition(&self.partition));
        let mut partition = builder.shared(true).pool_bytes(FRAMING_POOL_BYTES).open()?;
        partition.emit(&event)?;
        partition.flush();
        Ok(Some(partition))
    }

    fn open_partition(&self, node: &Node) -> Result<Partition> {
        let mut builder =
            node.partition(&self.partition).subpartitions(self.subpartitions).shared(self.shared);
        if let Some(bytes) = self.pool {
            builder = builder.pool_bytes(bytes);
        }
        builder = self.storing.store().into_iter().fold(builder, PartitionBuilder::store);
        let mut partition = builder.compression(self.compress.into()).open()?;
        store::announce_append(&partition);
        self.framing()
            .event(store::earlier_records(&partition) > 0)
            .map_or(Ok(()), |event| partition.emit(&event))?;
        Ok(partition)
    }
}

fn is_standard_input(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn open_input(path: &Path) -> Result<Blocking<File>> {
    if is_standard_input(path) {
        return stdio::input();
    }
    Ok(Blocking(File::open(path).with_context(|| format!("cannot open {path:?}"))?))
}

/// Checks an input before anything is sent, and returns its size if it has one.
fn input_bytes(path: &Path) -> Result<Option<u64>> {
    // Opening a named pipe would wait for its writer, and closing it would break that.
    let metadata = match is_standard_input(path) || path.is_file() {
        true => open_input(path)?.0.metadata(),
        false => path.metadata(),
    };
    let metadata = metadata.with_context(|| format!("cannot open {path:?}"))?;
    ensure!(!metadata.is_dir(), "{path:?} is a directory");
    Ok(metadata.is_file().then_some(metadata.len()))
}

/// One run of the command.
struct Transfer<'a> {
    args: &'a SendArgs,
    max_record_bytes: usize,
    output: Output,
    progress: Progress,
}

impl Transfer<'_> {
    fn send_file(&mut self, path: &Path) -> Result<()> {
        let input = open_input(path)?;
        match self.args.format {
            Format::Lines | Format::Json => self.send_records(input, Terminator(b'\n')),
            Format::Nul => self.send_records(input, Terminator(0)),
            Format::Csv => self.send_records(input, CsvSplitter::new(self.args.delimiter() as u8)),
            Format::Raw => self.send_bytes(input),
        }
    }

    fn send_records(&mut self, input: Blocking<File>, splitter: impl Splitter) -> Result<()> {
        let mut reader = RecordReader::new(input, splitter, self.max_record_bytes);
        let (Framing { format, has_header, .. }, output) = (self.args.framing(), &mut self.output);
        loop {
            let before = reader.count;
            let mut is_first = before == 0;
            let outcome = match is_first {
                true => reader.read(|record| match std::mem::take(&mut is_first) {
                    true => output.send_first(record, has_header),
                    false => output.send(record),
                }),
                false => reader.read(|record| output.send(record)),
            };
            let outcome = match outcome {
                Ok(0) if is_first => reader
                    .finish(|input| {
                        output.check_whole_input(input)?;
                        output.send_first(input, has_header)
                    })
                    .map(|()| 0),
                Ok(0) => reader.finish(|record| output.send(record)).map(|()| 0),
                other => other,
            };
            let len = outcome.with_context(|| format!("{} {}", format.noun(), reader.count + 1))?;
            self.progress.add(reader.count - before, len);
            // Flush now, as the next read of the input may block for a long time.
            output.partition.flush();
            if len == 0 {
                return Ok(());
            }
        }
    }

    fn send_bytes(&mut self, mut input: Blocking<File>) -> Result<()> {
        let buffer = &mut ReadBuffer::new().0[..self.max_record_bytes.clamp(1, RAW_RECORD_BYTES)];
        while let len @ 1.. = self.output.send_read(&mut input, buffer)? {
            self.progress.add(0, len);
            self.output.partition.flush();
        }
        Ok(())
    }
}

pub fn run(args: &SendArgs, settings: &node::Settings) -> Result<()> {
    let (route, standard_input) = (args.route()?, [PathBuf::from("-")]);
    let files = if args.files.is_empty() { &standard_input } else { &args.files[..] };
    let sizes = files.iter().map(|path| input_bytes(path)).collect::<Result<Vec<_>>>()?;
    let node = args.listen.iter().fold(settings.builder()?, NodeBuilder::listen).start()?;
    let output = Output::new(args.open_partition(&node)?, route);
    let _framing = args.publish_framing(&node)?;
    args.listen.iter().for_each(|listen| node::announce_if_needed(&node, listen));

    let is_typed = files.iter().any(|path| is_standard_input(path)) && io::stdin().is_terminal();
    let progress = Progress::start("sent", is_typed, sizes.into_iter().sum());
    let mut transfer = Transfer { args, max_record_bytes: settings.max_record_bytes, output, progress };
    for path in files {
        if let Err(error) = transfer.send_file(path) {
            let error = if files.len() > 1 { error.context(format!("{path:?}")) } else { error };
            if !error.is::<Exit>() {
                progress::complain(&error);
            }
            transfer.output.fail(failure::describe(&error));
            bail!(Exit::Reported);
        }
    }
    transfer.output.finish()?;
    drop(transfer.progress);
    let goes_on = args.storing.store.is_some() && args.listen.is_some();
    if goes_on { store::serve_until_signal(&node) } else { Ok(()) }
}
