//! Prometheus's text format, version 0.0.4, which every scraper and `promtool` read.

use std::fmt::{Display, Write};
use std::time::Duration;

use crate::pool::metering::histogram::Histogram;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// In microseconds. Each is also a bound of `Histogram`, so the counts are exact.
const BUCKETS: [u64; 15] = [
    250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    10_000_000, 60_000_000,
];

/// Label pairs, already escaped and joined.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Labels(String);

impl Labels {
    pub(super) fn of(name: &str, value: &str) -> Self {
        Self::default().and(name, value)
    }

    pub(super) fn and(&self, name: &str, value: &str) -> Self {
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let comma = if self.0.is_empty() { "" } else { "," };
        Self(format!("{}{comma}{name}=\"{value}\"", self.0))
    }
}

/// A page of metrics. Every name gets the prefix `landlord_`.
#[derive(Default)]
pub(super) struct Page(pub(super) String);

impl Page {
    pub(super) fn single(&mut self, name: &str, help: &str, value: f64) {
        self.gauge(name, help, [(&Labels::default(), value)]);
    }

    pub(super) fn gauge<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (&'a Labels, f64)>,
    ) {
        self.heading(name, "gauge", help);
        series.into_iter().for_each(|(labels, value)| self.line(name, labels, value));
    }

    pub(super) fn counter<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (&'a Labels, f64)>,
    ) {
        self.heading(name, "counter", help);
        series.for_each(|(labels, value)| self.line(name, labels, value));
    }

    pub(super) fn histogram<'a>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = (&'a Labels, &'a Histogram)>,
    ) {
        self.heading(name, "histogram", help);
        let [bucket, sum, count] = ["bucket", "sum", "count"].map(|part| format!("{name}_{part}"));
        for (labels, histogram) in series {
            for micros in BUCKETS {
                let bound = labels.and("le", &(micros as f64 / 1e6).to_string());
                self.line(&bucket, &bound, histogram.count_up_to(Duration::from_micros(micros)));
            }
            self.line(&bucket, &labels.and("le", "+Inf"), histogram.count());
            self.line(&sum, labels, histogram.sum().as_secs_f64());
            self.line(&count, labels, histogram.count());
        }
    }

    fn heading(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP landlord_{name} {help}\n# TYPE landlord_{name} {kind}");
    }

    fn line(&mut self, name: &str, labels: &Labels, value: impl Display) {
        let _ = match labels.0.as_str() {
            "" => writeln!(self.0, "landlord_{name} {value}"),
            labels => writeln!(self.0, "landlord_{name}{{{labels}}} {value}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_value_cannot_end_its_quotes() {
        assert_eq!(Labels::of("database", "a\"\\\nb").and("x", "y").0, r#"database="a\"\\\nb",x="y""#);
    }
}
