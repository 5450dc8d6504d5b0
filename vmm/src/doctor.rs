//! `ptvmm doctor`.

use std::io::{self, Write};

use serde_json::json;

use crate::error::Error;
use crate::host::{self, Lack};
use crate::stats::TRACE_SOURCE;

pub fn run(as_json: bool) -> Result<(), Error> {
    let kvm = Vec::from_iter(host::open_kvm().err());
    let pt = host::hardware_trace_lacks();
    let accel = if kvm.is_empty() { "kvm" } else { "soft" };
    let report = if as_json {
        let named = |what| move |lack: &Lack| json!({"what": what, "reason": lack.reason, "cure": lack.cure});
        let lacks: Vec<_> =
            kvm.iter().map(named("kvm")).chain(pt.iter().map(named("host_pt"))).collect();
        format!("{}\n", json!({"accel": accel, "trace_source": TRACE_SOURCE, "lacks": lacks}))
    } else {
        let explained = |label: &str, lacks: &[Lack]| -> String {
            lacks
                .iter()
                .map(|Lack { reason, cure }| {
                    format!("  {label:12}{reason}\n    cure      {cure}\n")
                })
                .collect()
        };
        let (kvm, pt) = (explained("no KVM", &kvm), explained("no host PT", &pt));
        format!(
            "accelerator   {accel}\n{kvm}trace source  {TRACE_SOURCE}, the only one that ptvmm has\n{pt}"
        )
    };
    io::stdout().write_all(report.as_bytes()).map_err(Error::host("write the report"))
}
