//! Captures what the library logs, in a process that runs one test.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::explode;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
static FUSE: Mutex<Option<&str>> = Mutex::new(None);
static IS_BROKEN: AtomicBool = AtomicBool::new(false);

/// The library catches a subscriber's panic. One with this payload starts again when it is caught.
struct SecondPanic;

impl Drop for SecondPanic {
    fn drop(&mut self) {
        explode();
    }
}

pub struct Log;

impl Log {
    pub fn capture() -> Self {
        tracing::subscriber::set_global_default(Self).unwrap();
        Self
    }

    /// Makes the library panic where it next logs a line with `words`, as a bug of its own would.
    pub fn panic_at(&self, words: &'static str) {
        *FUSE.lock().unwrap() = Some(words);
    }

    /// Acts like a subscriber that cannot write, and panics for that.
    pub fn panic_at_every_line(&self) {
        IS_BROKEN.store(true, Ordering::SeqCst);
    }

    pub fn lines_with(&self, words: &str) -> Vec<String> {
        LINES.lock().unwrap().iter().filter(|line| line.contains(words)).cloned().collect()
    }
}

impl Subscriber for Log {
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            let line = format!("{value:?}");
            if FUSE.lock().unwrap().take_if(|words| line.contains(*words)).is_some() {
                std::panic::resume_unwind(Box::new(SecondPanic));
            }
            LINES.lock().unwrap().push(line);
            if IS_BROKEN.load(Ordering::SeqCst) {
                explode();
            }
        });
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
