//! `ptvmm doctor`.

use std::io::{self, Write};

use serde_json::json;

use crate::error::Error;
use crate::host;
use crate::stats::TRACE_SOURCE;

pub fn run(as_json: bool) -> Result<(), Error> {
    let lack = host::open_kvm().err();
    let report = match &lack {
        _ if as_json => {
            let lacks =
                lack.iter().map(|it| json!({"what": "kvm", "reason": it.reason, "cure": it.cure}));
            let accel = if lack.is_none() { "kvm" } else { "soft" };
            json!({"accel": accel, "trace_source": TRACE_SOURCE, "lacks": Vec::from_iter(lacks)})
                .to_string()
        }
        None => format!(
            "accelerator   kvm\ntrace source  {TRACE_SOURCE}: the guest moves to the software CPU while it is traced"
        ),
        Some(host::Lack { reason, cure }) => format!(
            "accelerator   soft\n  no KVM      {reason}\n  cure        {cure}\ntrace source  {TRACE_SOURCE}"
        ),
    };
    writeln!(io::stdout(), "{report}").map_err(Error::host("write the report"))
}
