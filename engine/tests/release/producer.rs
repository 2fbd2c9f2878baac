//! The producer's half. Each step has its counterpart of the same name in `consumer.rs`.

use std::sync::mpsc;

use tidegate::{ErrorKind, Event, Node, Record};

use crate::stream::{self, ALIGNMENT, Element, FAILURE, OVERTAKEN_RECORDS, SUBPARTITIONS};

pub fn run(node: &Node, announce_address: impl FnOnce()) {
    let mut inspected = node.partition("inspected").open().unwrap();
    inspected.write(0, b"four").unwrap();
    announce_address();

    records_and_events(node);
    task_events(node);
    overtaking_barrier(node);
    failure(node);
    cancellation(node);
    inspected.finish().wait().unwrap();
}

fn records_and_events(node: &Node) {
    let builder = node.partition("stream").subpartitions(SUBPARTITIONS).alignment(ALIGNMENT);
    let mut partition = builder.open().unwrap();
    for (index, element) in stream::elements().iter().enumerate() {
        match element {
            Element::Event(event) => partition.emit(event).unwrap(),
            Element::Record { timestamp, bytes } => {
                let record = timestamp.iter().copied().fold(Record::new(bytes), Record::with_timestamp);
                if index % 7 == 0 {
                    partition.broadcast(record).unwrap();
                } else {
                    (0..SUBPARTITIONS).for_each(|to| partition.write(to, record).unwrap());
                }
            }
        }
    }
    partition.finish().wait().unwrap();
}

fn task_events(node: &Node) {
    let (heard, events) = mpsc::channel();
    let handler = move |subpartition, payload: &[u8]| heard.send((subpartition, payload.to_vec())).unwrap();
    let partition = node.partition("task events").on_task_event(handler).open().unwrap();
    for expected in stream::task_events() {
        assert_eq!(events.recv().unwrap(), (0, expected));
    }
    partition.finish().wait().unwrap();
}

fn overtaking_barrier(node: &Node) {
    let mut partition = node.partition("unaligned").open().unwrap();
    (0..OVERTAKEN_RECORDS).for_each(|seed| partition.write(0, &stream::pattern(seed as usize, 999)).unwrap());
    partition.emit(&Event::Barrier(stream::barrier())).unwrap();
    partition.finish().wait().unwrap();
}

fn failure(node: &Node) {
    let (heard, opened) = mpsc::channel();
    let handler = move |_, _: &[u8]| heard.send(()).unwrap();
    let mut partition = node.partition("failing").on_task_event(handler).open().unwrap();
    partition.write(0, b"last words").unwrap();
    opened.recv().unwrap();
    partition.fail(FAILURE).wait().unwrap();
}

fn cancellation(node: &Node) {
    let mut partition = node.partition("cancelled").open().unwrap();
    let error = std::iter::repeat_with(|| partition.write(0, &[0; 1_000])).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
}
