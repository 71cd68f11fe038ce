//! A page of metrics, filled one family at a time.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::{counter::Counter, family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;

use model::report::text::plain;

const LONGEST_LABEL: usize = 64;

pub type Labels = Vec<(&'static str, String)>;

/// Text from outside as a label's value: plain and short.
pub fn label_value(text: &str) -> String {
    plain(text).chars().take(LONGEST_LABEL).collect()
}

/// `labels` and one more.
pub fn with(labels: &[(&'static str, String)], name: &'static str, value: impl ToString) -> Labels {
    [labels, &[(name, label_value(&value.to_string()))]].concat()
}

pub struct Page(Registry);

impl Page {
    pub fn new() -> Self {
        Self(Registry::with_prefix("qpwatch"))
    }

    /// A gauge without labels.
    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    pub fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    /// The name gains `_total`.
    pub fn counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    /// In the classic text format, the only one that node_exporter reads.
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).expect("a String takes any text");
        text
    }
}
