//! iceoryx2 between two processes: publish and subscribe on loaned samples, with nothing dropped.

use std::marker::PhantomData;

use anyhow::Result;
use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use serde_json::Value;

use crate::Options;
use crate::far_end::Child;
use crate::measure::{self, Endpoint, Idle};
use crate::work::{Checker, Record, Writer};

/// A service, and how many use it.
#[derive(Clone, Copy)]
struct Topic<'a> {
    name: &'a str,
    publishers: usize,
    subscribers: usize,
}

struct Iceoryx2<R> {
    publisher: Publisher<ipc::Service, [u64], ()>,
    subscriber: Subscriber<ipc::Service, [u64], ()>,
    idle: Idle,
    record: PhantomData<R>,
    _node: Node<ipc::Service>,
}

impl<R: Record> Iceoryx2<R> {
    fn open(options: &Options, outgoing: Topic<'_>, incoming: Topic<'_>) -> Result<Self> {
        let mut config = Config::default();
        config.global.set_root_path(&Path::new(b"/dev/shm/iceoryx2")?);
        let node = NodeBuilder::new()
            .config(&config)
            .signal_handling_mode(SignalHandlingMode::Disabled)
            .create::<ipc::Service>()?;
        let service = |Topic { name, publishers, subscribers }| -> Result<_> {
            Ok(node
                .service_builder(&name.try_into()?)
                .publish_subscribe::<[u64]>()
                .payload_alignment(Alignment::new(align_of::<R>()).expect("a power of two"))
                .max_publishers(publishers)
                .max_subscribers(subscribers)
                .history_size(0)
                .enable_safe_overflow(false)
                .subscriber_max_buffer_size(options.buffer_records())
                .open_or_create()?)
        };
        let (senders, receivers) = (incoming.publishers, outgoing.subscribers);
        let (outgoing, incoming) = (service(outgoing)?, service(incoming)?);
        let publisher = outgoing
            .publisher_builder()
            .initial_max_slice_len(R::WORDS)
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?;
        // A subscriber attaches to its publisher when it is made or first polled. Until then a
        // full queue drops samples, so each end subscribes only once the other's publisher exists.
        while incoming.dynamic_config().number_of_publishers() < senders {
            std::thread::yield_now();
        }
        let subscriber = incoming.subscriber_builder().create()?;
        while outgoing.dynamic_config().number_of_subscribers() < receivers {
            std::thread::yield_now();
        }
        Ok(Self { publisher, subscriber, idle: options.idle, record: PhantomData, _node: node })
    }
}

impl<R: Record> Endpoint for Iceoryx2<R> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        for _ in 0..count {
            // SAFETY: a sample is mapped shared memory, whose bytes all have a value, and any value
            // is a valid integer.
            let mut sample = unsafe { self.publisher.loan_slice_uninit(R::WORDS)?.assume_init() };
            writer.fill(&mut sample.payload_mut()[..R::WORDS]);
            sample.send()?;
        }
        Ok(())
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        loop {
            if let Some(sample) = self.subscriber.receive()? {
                checker.check(&sample.payload()[..R::WORDS]);
                return Ok(());
            }
            self.idle.once();
        }
    }
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    set_log_level(LogLevel::Error);
    let [ping, pong] = ["ping", "pong"].map(|way| format!("compare/{}/{way}", std::process::id()));
    let ping = Topic { name: &ping, publishers: options.subscribers, subscribers: 1 };
    let pong = Topic { name: &pong, publishers: 1, subscribers: options.subscribers };
    let far = Child::fork(|| measure::far(options, Iceoryx2::<R>::open(options, pong, ping)?))?;
    let subscribe = || Iceoryx2::<R>::open(options, ping, pong);
    let others = measure::fork_subscribers(options, subscribe)?;
    let mut end = subscribe()?;
    let report = measure::near(options, &mut end);
    // First, because a node that closes removes the files of those that have died.
    drop((far, others));
    report
}
