//! What a recorder of the `metrics` crate sees while gates and partitions come and go.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use tidegate::{Address, Gate, Node, NodeMetrics, Partition};
use tidegate_testkit::deadline;

/// Keeps every series for good, as an exporter does. A series goes by its name and its labels' values.
#[derive(Default)]
struct Exporter(RefCell<HashMap<String, Arc<AtomicU64>>>);

impl Exporter {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let words = [key.name()].into_iter().chain(key.labels().map(|label| label.value()));
        self.0.borrow_mut().entry(Vec::from_iter(words).join(" ")).or_default().clone()
    }

    fn publish(&self, snapshot: &NodeMetrics) {
        metrics::with_local_recorder(self, || snapshot.publish());
    }

    fn counter(&self, series: &str) -> u64 {
        self.0.borrow()[&format!("tidegate_{series}")].load(Relaxed)
    }

    fn gauge(&self, series: &str) -> f64 {
        f64::from_bits(self.counter(series))
    }
}

impl Recorder for Exporter {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

/// The partition `name` and a gate `g`, between which `count` records of 8 framed bytes have passed.
fn exchange(node: &Node, name: &str, count: usize) -> (Partition, Gate) {
    let mut partition = node.partition(name).open().unwrap();
    let mut gate = node.gate().name("g").channel(Address::this_node(), name, 0).open().unwrap();
    (0..count).for_each(|_| partition.write(0, "tide").unwrap());
    partition.flush();
    (0..count).for_each(|_| drop(gate.next_message().unwrap()));
    (partition, gate)
}

#[test]
fn a_gate_keeps_its_series_when_another_of_its_name_closes() {
    let (node, exporter, _deadline) = (Node::builder().start().unwrap(), Exporter::default(), deadline());
    let (first, _second) = (exchange(&node, "a", 1), exchange(&node, "b", 10));
    exporter.publish(&node.metrics());
    drop(first);
    exporter.publish(&node.metrics());
    assert_eq!([0, 1].map(|index| exporter.counter(&format!("gate_local_bytes_total g {index}"))), [8, 80]);
}

#[test]
fn the_counters_of_a_name_that_is_opened_again_go_on() {
    let (node, exporter, _deadline) = (Node::builder().start().unwrap(), Exporter::default(), deadline());
    let (mut total, mut snapshots) = (0, Vec::new());
    for (count, is_seen_closed) in [(5, false), (2, true), (1, false), (9, false)] {
        let ends = exchange(&node, "p", count);
        total += count as u64;
        snapshots.push(node.metrics());
        // Neither an older snapshot nor the same one again counts twice.
        snapshots.iter().chain(snapshots.last()).for_each(|snapshot| exporter.publish(snapshot));
        assert_eq!(exporter.counter("subpartition_records_total p 0"), total);
        assert_eq!(exporter.counter("channel_records_total g 0 0 p 0"), total);

        let late = Exporter::default();
        late.publish(&node.metrics());
        assert_eq!(late.counter("subpartition_records_total p 0"), count as u64);
        drop(ends);
        if is_seen_closed {
            exporter.publish(&node.metrics());
        }
    }
}

#[test]
fn what_has_closed_holds_nothing() {
    let (node, exporter, _deadline) = (Node::builder().start().unwrap(), Exporter::default(), deadline());
    let (partition, gate) = exchange(&node, "p", 1);
    exporter.publish(&node.metrics());
    assert!(exporter.gauge("partition_charged_bytes p") > 0.0);
    drop((gate, partition));
    exporter.publish(&node.metrics());
    assert_eq!(exporter.gauge("partition_charged_bytes p"), 0.0);
    assert_eq!(exporter.gauge("channel_ended g 0 0 p 0"), 1.0);
}
