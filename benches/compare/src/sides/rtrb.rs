//! rtrb between two threads: records of a fixed size, written and read in place.

use anyhow::Result;
use rtrb::{Consumer, Producer, RingBuffer};
use serde_json::Value;

use crate::Options;
use crate::measure::{self, Endpoint, Idle};
use crate::work::{Checker, Record, Writer};

struct Rtrb<R> {
    producer: Producer<R>,
    consumer: Consumer<R>,
    batch_records: usize,
    idle: Idle,
}

impl<R: Record> Endpoint for Rtrb<R> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        for _ in 0..count {
            let mut chunk = loop {
                match self.producer.write_chunk_uninit(1) {
                    Ok(chunk) => break chunk,
                    Err(_) => self.idle.once(),
                }
            };
            // SAFETY: `ring` has written every slot once, and records are `Copy`, so popping left
            // them as they were.
            unsafe {
                writer.fill(chunk.as_mut_slices().0[0].assume_init_mut().words_mut());
                chunk.commit_all();
            }
        }
        Ok(())
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        while self.consumer.is_empty() {
            self.idle.once();
        }
        let count = self.consumer.cached_slots().min(self.batch_records);
        let chunk = self.consumer.read_chunk(count)?;
        let (first, second) = chunk.as_slices();
        checker.check_all(first);
        checker.check_all(second);
        chunk.commit_all();
        Ok(())
    }
}

/// An empty ring whose slots have all been written.
fn ring<R: Record>(records: usize) -> (Producer<R>, Consumer<R>) {
    let (mut producer, mut consumer) = RingBuffer::new(records);
    while producer.push(R::zeroed()).is_ok() {}
    while consumer.pop().is_ok() {}
    (producer, consumer)
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    let (near_producer, far_consumer) = ring::<R>(options.buffer_records());
    let (far_producer, near_consumer) = ring::<R>(options.buffer_records());
    let end = |producer, consumer| Rtrb {
        producer,
        consumer,
        batch_records: options.batch_records(),
        idle: options.idle,
    };
    let (far_options, far_end) = (options.clone(), end(far_producer, far_consumer));
    std::thread::spawn(move || {
        if let Err(error) = measure::far(&far_options, far_end) {
            eprintln!("the far end failed: {error:#}");
            std::process::exit(1);
        }
    });
    measure::near(options, &mut end(near_producer, near_consumer))
}
