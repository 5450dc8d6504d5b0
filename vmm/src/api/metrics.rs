//! A run's metrics, in Prometheus's text format. No label comes from the guest or the user.

use std::fmt::Write;

use super::ApiState;
use crate::stats::loss::{Loss, Sink};
use crate::trace::TraceKind;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Page(String);

impl Page {
    /// Each value comes with its labels. A name that ends in `_total` is a counter's.
    fn family(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP ptvmm_{name} {help}\n# TYPE ptvmm_{name} {kind}");
        for (labels, value) in values {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            _ = writeln!(self.0, "ptvmm_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help, [(String::new(), value)]);
    }
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

pub fn render(state: &ApiState) -> String {
    let (vm, mut page) = (&state.vm, Page(String::new()));
    let (stats, running) = (vm.stats(), vm.traces().active());
    let label = |key: &str, value: &str| format!("{key}=\"{value}\"");
    let by_accel = |kvm, soft| [(label("accel", "kvm"), kvm), (label("accel", "soft"), soft)];
    let by_cause = |figure: fn(&Loss) -> f64| {
        stats.losses.loss.iter().map(move |(cause, it)| (label("cause", cause), figure(it)))
    };
    let by_sink = |figure: fn(&Sink) -> f64| {
        stats
            .losses
            .sinks
            .iter()
            .map(move |it| (format!("vcpu=\"{}\",sink=\"{}\"", it.vcpu, it.sink), figure(it)))
    };
    let (on_kvm, [samples, lost_samples]) =
        (f64::from(vm.accel_switch().on_kvm()), vm.traces().samples());
    let count = |kind: TraceKind| {
        (label("kind", kind.name()), running.iter().filter(|it| it.kind == kind).count() as f64)
    };

    page.single("paused", "Whether the guest is paused.", vm.is_paused().into());
    page.family("accel", "What runs the guest now.", by_accel(on_kvm, 1.0 - on_kvm));
    page.family(
        "accel_seconds_total",
        "Time on each accelerator.",
        by_accel(seconds(stats.time_on_kvm_ns), seconds(stats.time_on_soft_ns)),
    );
    page.single("handovers_total", "Moves between the accelerators.", stats.handovers as f64);
    page.single(
        "handover_seconds_total",
        "Time that the guest stood still for them.",
        seconds(stats.handover_ns),
    );
    page.single("kvm_exits_total", "Exits from KVM to ptvmm.", stats.kvm_exits as f64);
    page.family("tracing", "What the host traces now.", TraceKind::ALL.map(count));
    page.family("trace_bytes_total", "Trace produced.", by_sink(|it| it.produced_bytes as f64));
    page.family(
        "trace_delivered_bytes_total",
        "Trace written out.",
        by_sink(|it| it.delivered_bytes as f64),
    );
    page.family("trace_buffered_bytes", "Trace in memory.", by_sink(|it| it.buffered_bytes as f64));
    page.family(
        "trace_stall_seconds_total",
        "Time that a vCPU waited for a sink.",
        by_sink(|it| seconds(it.stalled_ns)),
    );
    page.family("loss_gaps_total", "Gaps in traces.", by_cause(|it| it.gaps as f64));
    page.family(
        "loss_seconds_total",
        "Length of the gaps that have ended.",
        by_cause(|it| seconds(it.duration_ns)),
    );
    page.family(
        "loss_bytes_total",
        "Size of the gaps whose size is known.",
        by_cause(|it| it.bytes.unwrap_or(0) as f64),
    );
    page.single("samples_total", "Samples taken.", samples as f64);
    page.single("samples_lost_total", "Samples that were due besides.", lost_samples as f64);
    page.0
}
