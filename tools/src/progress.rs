//! Messages and the progress line, both on standard error.

use std::fmt::Arguments;
use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::unistd::{getpgrp, tcgetpgrp};

use crate::stdio::Blocking;
use crate::units;

const REDRAW: Duration = Duration::from_millis(250);
const ERASE_LINE: &str = "\r\x1b[K";

/// Whether a progress line is on the screen. Only touched with standard error locked.
static DRAWN: AtomicBool = AtomicBool::new(false);

fn replace_line(text: Arguments<'_>, transient: bool) {
    let err = io::stderr().lock();
    let erase = if DRAWN.swap(transient, Relaxed) || transient { ERASE_LINE } else { "" };
    // If standard error is closed there is nobody to tell.
    let _ = Blocking(err).write_all(format!("{erase}{text}").as_bytes());
}

/// Prints a permanent line, in place of the progress line if there is one.
pub fn message(text: Arguments<'_>) {
    replace_line(format_args!("{text}\n"), false);
}

/// Prints a failure as a permanent line.
pub fn complain(error: &anyhow::Error) {
    message(format_args!("tidegate: {}", crate::failure::describe(error)));
}

/// Draws a line that the next one replaces. It is for terminals, and must fit in 80 columns.
/// A background job draws nothing, or it would paint over what the user is typing.
pub fn draw(text: Arguments<'_>) {
    if tcgetpgrp(io::stderr()).is_ok_and(|foreground| foreground != getpgrp()) {
        DRAWN.store(false, Relaxed);
    } else {
        replace_line(text, true);
    }
}

pub fn erase() {
    replace_line(format_args!(""), false);
}

pub fn on_terminal() -> bool {
    io::stderr().is_terminal()
}

/// Statistics that order no other memory, so every access is relaxed.
#[derive(Default)]
struct Totals {
    records: AtomicU64,
    bytes: AtomicU64,
}

/// Shows how far a transfer has come, until dropped.
pub struct Progress {
    totals: Arc<Totals>,
    painter: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// Shows nothing where the data is on a terminal too, because the two would mix.
    pub fn start(verb: &'static str, data_is_terminal: bool, total_bytes: Option<u64>) -> Self {
        let totals = Arc::new(Totals::default());
        let painter = (on_terminal() && !data_is_terminal).then(|| {
            let (stop, stopped) = mpsc::channel();
            let totals = totals.clone();
            let thread = thread::spawn(move || paint(verb, &totals, total_bytes, &stopped));
            (stop, thread)
        });
        Self { totals, painter }
    }

    pub fn add(&self, records: u64, bytes: usize) {
        self.totals.records.fetch_add(records, Relaxed);
        self.totals.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

fn paint(verb: &str, totals: &Totals, total_bytes: Option<u64>, stopped: &mpsc::Receiver<()>) {
    let amount = |bytes: u64| {
        let bytes = units::bytes(bytes as f64);
        match totals.records.load(Relaxed) {
            0 => format!("{verb} {bytes}"),
            records => format!("{verb} {} records, {bytes}", units::count(records as f64)),
        }
    };
    let mut before = (Instant::now(), 0);
    while stopped.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
        let bytes = totals.bytes.load(Relaxed);
        let share = match total_bytes {
            Some(total @ 1..) => format!(" ({}%)", (bytes * 100 / total).min(100)),
            _ => String::new(),
        };
        let pace = match bytes - before.1 {
            0 => "waiting".into(),
            new => units::byte_rate(new as f64 / before.0.elapsed().as_secs_f64()),
        };
        draw(format_args!("{}{share}, {pace}", amount(bytes)));
        before = (Instant::now(), bytes);
    }
    message(format_args!("{}", amount(totals.bytes.load(Relaxed))));
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.painter.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
