//! `ptvmm doctor`.

use std::io::{self, Write};

use serde_json::json;

use crate::error::Error;
use crate::host::{self, HostPt, Lack};
use crate::machine::probe_host_pt;
use crate::stats;

pub fn run(as_json: bool) -> Result<(), Error> {
    let kvm = host::open_kvm();
    let pt = kvm.as_ref().map_or_else(|_| HostPt::find(), probe_host_pt);
    let accel = if kvm.is_ok() { "kvm" } else { "soft" };
    let source = stats::trace_source(kvm.is_ok() && pt.is_ok());
    let (kvm, pt) = (kvm.err(), pt.err());
    let soft = cpu::check_host().err().map(|it| Lack {
        reason: it.to_string(),
        cure: "use a newer host, or have its hypervisor pass the CPU's features on",
    });
    let report = if as_json {
        let named =
            |what, lack: Lack| json!({"what": what, "reason": lack.reason, "cure": lack.cure});
        let lacks = [("kvm", kvm), ("host_pt", pt), ("soft", soft)];
        let lacks: Vec<_> =
            lacks.into_iter().filter_map(|(what, lack)| Some(named(what, lack?))).collect();
        format!("{}\n", json!({"accel": accel, "trace_source": source, "lacks": lacks}))
    } else {
        let explained = |label: &str, lack: Option<Lack>| {
            lack.map(|Lack { reason, cure }| {
                format!("  {label:12}{reason}\n    cure      {cure}\n")
            })
            .unwrap_or_default()
        };
        let (kvm, pt) = (explained("no KVM", kvm), explained("no host PT", pt));
        let soft = explained("no soft CPU", soft);
        format!("accelerator   {accel}\n{kvm}{soft}trace source  {source}\n{pt}")
    };
    io::stdout().write_all(report.as_bytes()).map_err(Error::host("write the report"))
}
