//! Tidegate's sides: two nodes with default settings.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures_executor::block_on;
use futures_util::StreamExt;
use nix::time::{ClockId, clock_gettime};
use tidegate::{Address, Gate, Item, Message, Node, Partition, Record};

use crate::work::{self, KEYED_CHANNELS, Sink, Source};
use crate::{Options, Side};

/// The producer's node, the consumer's and the way between them. Each one's threads share its CPU.
fn nodes(options: &Options) -> Result<(Node, Node, Address)> {
    work::pin(0)?;
    let producer = Node::builder().listen("127.0.0.1:0").start()?;
    work::pin(1)?;
    let address = producer.addresses()[0].clone();
    Ok((producer, Node::builder().start()?, if options.shm { address } else { address.tcp_only() }))
}

fn write(mut partition: Partition, source: &mut Source<'_>, options: &Options) -> Result<()> {
    match (options.side, options.keyed) {
        (Side::Blocking, false) => {
            while let Some((_, record)) = source.next() {
                partition.write(0, record)?;
            }
        }
        (Side::Blocking, true) => {
            while let Some((number, record)) = source.next() {
                partition.write_keyed(number, Record::new(record).with_timestamp(number))?;
            }
        }
        (Side::Reserve, _) => {
            let size_bytes = options.size_bytes;
            while let Some(number) = source.next_number() {
                let mut claim = partition.reserve(0, size_bytes)?;
                work::fill(&mut claim, number);
                claim.commit();
            }
        }
        _ => block_on(async {
            while let Some((_, record)) = source.next() {
                partition.write_async(0, record).await?;
            }
            anyhow::Ok(())
        })?,
    }
    Ok(partition.finish().wait()?)
}

fn check(item: Item<'_>, sink: &mut Sink<'_>) -> Result<()> {
    if let Item::Records(records) = item {
        let channel = records.channel();
        for record in records {
            sink.check(channel, record)?;
        }
    }
    Ok(())
}

fn read(mut gate: Gate, sink: &mut Sink<'_>, side: Side) -> Result<()> {
    match side {
        Side::Async => block_on(async {
            while let Some(item) = gate.next_async().await? {
                check(item, sink)?;
            }
            Ok(())
        }),
        Side::Stream => block_on(async {
            let mut messages = gate.into_stream();
            while let Some(message) = messages.next().await {
                if let Message::Record { channel, bytes, .. } = message? {
                    sink.check(channel, &bytes)?;
                }
            }
            Ok(())
        }),
        _ => {
            while let Some(item) = gate.next()? {
                check(item, sink)?;
            }
            Ok(())
        }
    }
}

pub fn measure(options: &Options) -> Result<(u64, f64)> {
    let (producer, consumer, address) = nodes(options)?;
    let channels = if options.keyed { KEYED_CHANNELS } else { 1 };
    let gate =
        (0..channels).fold(consumer.gate(), |gate, index| gate.channel(&address, "p", index)).open()?;
    work::run(
        options,
        |source| write(producer.partition("p").subpartitions(channels).open()?, source, options),
        |sink| read(gate, sink, options.side),
    )
}

/// Returns the rounds, and the seconds of CPU time that all threads of both nodes spent on them.
pub fn lifecycle(options: &Options) -> Result<(u64, f64)> {
    let (producer, consumer, address) = nodes(options)?;
    let (record, mut names) = (vec![1; options.size_bytes], (0u64..).map(|round| round.to_string()));
    let mut run_for = |length| {
        let (start, cpu_start) = (Instant::now(), clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)?);
        let mut rounds = 0;
        for name in names.by_ref().take_while(|_| start.elapsed() < length) {
            let mut partition = producer.partition(&name).open()?;
            let mut gate = consumer.gate().channel(&address, &name, 0).open()?;
            partition.write(0, &record)?;
            let (finish, mut count) = (partition.finish(), 0);
            while let Some(item) = gate.next()? {
                count += if let Item::Records(records) = item {
                    records.filter(|got| *got == record).count()
                } else {
                    0
                };
            }
            ensure!(count == 1, "{count} records arrived");
            finish.wait()?;
            rounds += 1;
        }
        let cpu = std::time::Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)? - cpu_start);
        Ok((rounds, cpu.as_secs_f64()))
    };
    run_for(options.warmup)?;
    run_for(options.length)
}
