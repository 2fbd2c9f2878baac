//! Prometheus text. The names and meanings come from the library, through a recorder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::target::Seen;

#[derive(Default)]
struct Family {
    help: String,
    is_counter: bool,
    /// The labels, and the value. A gauge's is the bits of an `f64`.
    series: Vec<(Vec<Label>, Arc<AtomicU64>)>,
}

#[derive(Default)]
struct Families {
    by_name: RefCell<BTreeMap<String, Family>>,
    /// The labels of the node that is being recorded.
    node_labels: Vec<Label>,
}

impl Families {
    fn describe(&self, name: &KeyName, help: &str, is_counter: bool) {
        let mut families = self.by_name.borrow_mut();
        let family = families.entry(name.as_str().into()).or_default();
        (family.help, family.is_counter) = (help.into(), is_counter);
    }

    fn register(&self, key: &Key) -> Arc<AtomicU64> {
        let (labels, value) =
            (key.labels().chain(&self.node_labels).cloned().collect(), Arc::<AtomicU64>::default());
        self.by_name.borrow_mut().entry(key.name().into()).or_default().series.push((labels, value.clone()));
        value
    }
}

impl Recorder for Families {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.describe(&name, &help, true);
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.describe(&name, &help, false);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.register(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key))
    }

    // A snapshot has no histograms.
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

impl Family {
    fn add_to(&self, registry: &Registry, name: &str) -> Result<()> {
        let Some((first, _)) = self.series.first() else { return Ok(()) };
        let (options, keys) = (Opts::new(name, &self.help), Vec::from_iter(first.iter().map(Label::key)));
        let series = self.series.iter();
        let series = series
            .map(|(labels, value)| (Vec::from_iter(labels.iter().map(Label::value)), value.load(Relaxed)));
        if self.is_counter {
            let counters = CounterVec::new(options, &keys)?;
            series.for_each(|(labels, count)| counters.with_label_values(&labels).inc_by(count as f64));
            Ok(registry.register(Box::new(counters))?)
        } else {
            let gauges = GaugeVec::new(options, &keys)?;
            series.for_each(|(labels, bits)| gauges.with_label_values(&labels).set(f64::from_bits(bits)));
            Ok(registry.register(Box::new(gauges))?)
        }
    }
}

/// With `names_nodes`, each series says which node it is of.
pub fn render(nodes: &[Seen], names_nodes: bool) -> Result<String> {
    let (mut families, registry) = (Families::default(), Registry::new());
    for seen in nodes {
        if names_nodes {
            families.node_labels =
                vec![Label::new("node", seen.name()), Label::new("node_address", seen.address.clone())];
        }
        metrics::with_local_recorder(&families, || seen.metrics.publish());
    }
    families.by_name.into_inner().iter().try_for_each(|(name, family)| family.add_to(&registry, name))?;
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
