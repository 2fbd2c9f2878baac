//! Captures what the library logs, in a process that runs one test.

use std::sync::Mutex;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use super::explode;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
static FUSE: Mutex<Option<&str>> = Mutex::new(None);

pub struct Log;

impl Log {
    pub fn capture() -> Self {
        tracing::subscriber::set_global_default(Self).unwrap();
        Self
    }

    /// Makes the next line with `words` panic, on the thread that logs it.
    pub fn panic_at(&self, words: &'static str) {
        *FUSE.lock().unwrap() = Some(words);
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
                explode();
            }
            LINES.lock().unwrap().push(line);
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
