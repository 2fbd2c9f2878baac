//! Prometheus text. The names and meanings come from the library, through a recorder.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use tidegate::NodeMetrics;

#[derive(Default)]
struct Family {
    help: String,
    is_counter: bool,
    /// Labels as they are printed, and the value. A gauge's is the bits of an `f64`.
    series: Vec<(String, Arc<AtomicU64>)>,
}

#[derive(Default)]
struct Families(RefCell<BTreeMap<String, Family>>);

impl Families {
    fn describe(&self, name: &KeyName, help: &str, is_counter: bool) {
        let mut families = self.0.borrow_mut();
        let family = families.entry(name.as_str().into()).or_default();
        (family.help, family.is_counter) = (help.into(), is_counter);
    }

    fn register(&self, key: &Key) -> Arc<AtomicU64> {
        let labels = match key.labels().map(label).collect::<Vec<_>>().join(",") {
            none if none.is_empty() => none,
            labels => format!("{{{labels}}}"),
        };
        let value = Arc::<AtomicU64>::default();
        let mut families = self.0.borrow_mut();
        let family = families.entry(key.name().into()).or_default();
        family.series.push((labels, value.clone()));
        value
    }
}

/// The format has these three escapes and no others.
fn label(label: &Label) -> String {
    let value = label.value().replace('\\', r"\\");
    let value = value.replace('"', "\\\"").replace('\n', r"\n");
    format!("{}=\"{value}\"", label.key())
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

pub fn render(snapshot: &NodeMetrics) -> String {
    let families = Families::default();
    metrics::with_local_recorder(&families, || snapshot.publish());
    let mut text = String::new();
    for (name, family) in families.0.into_inner() {
        let kind = if family.is_counter { "counter" } else { "gauge" };
        if !family.series.is_empty() {
            text += &format!("# HELP {name} {}\n# TYPE {name} {kind}\n", family.help);
        }
        for (labels, value) in family.series {
            text += &match value.load(Relaxed) {
                count if family.is_counter => format!("{name}{labels} {count}\n"),
                bits => format!("{name}{labels} {}\n", f64::from_bits(bits)),
            };
        }
    }
    text
}
