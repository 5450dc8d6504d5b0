//! Picks what runs the guest, and where its traces come from.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use memory::Ram;
use util::error::with_causes;
use util::text;

use super::kvm::{self, KvmVm, probe_host_pt, probe_kvm};
use crate::config::{AccelConfig, CpuModel, TraceSource};
use crate::error::Error;
use crate::host::{self, HostPt};

/// What a VM has besides the software CPU.
#[derive(Default)]
pub struct Accelerators {
    /// It runs the guest whenever nothing needs the software CPU.
    pub kvm: Option<Arc<KvmVm>>,
    /// The source of traces while KVM runs the guest.
    pub host_pt: Option<HostPt>,
    /// Recordings use the host's PT too, although it gives neither task switches nor code exactly.
    pub records_with_host_pt: bool,
}

impl Accelerators {
    /// Also limits the `model` to what they can run.
    pub fn open(
        config: AccelConfig,
        ram: &Ram,
        model: &mut CpuModel,
        verbose: bool,
    ) -> Result<Self, Error> {
        let AccelConfig::Kvm { is_required, trace_source } = config else {
            return Ok(Self::default());
        };
        let kvm = match open_kvm(ram, model) {
            Err(error) if !is_required => {
                // A redirected stderr must carry only the command's output.
                if verbose || io::stderr().is_terminal() {
                    text::report(&format!("using the software CPU: {}", with_causes(&error)));
                }
                return Ok(Self::default());
            }
            result => Some(result?),
        };
        let report = |error: &Error| {
            if verbose {
                let cause = with_causes(&error);
                text::report(&format!("traces will come from the software CPU: {cause}"));
            }
        };
        let host_pt = match trace_source {
            TraceSource::Emulated => None,
            TraceSource::Host => Some(open_host_pt(model)?),
            TraceSource::Auto => open_host_pt(model).inspect_err(report).ok(),
        };
        Ok(Self { kvm, host_pt, records_with_host_pt: trace_source == TraceSource::Host })
    }
}

fn open_kvm(ram: &Ram, model: &mut CpuModel) -> Result<Arc<KvmVm>, Error> {
    let kvm = host::open_kvm()?;
    probe_kvm(&kvm)?;
    let (features, speculation) = kvm::supported(&kvm)?;
    let vm = KvmVm::new(&kvm, ram)?;
    *model = model.on_kvm();
    (model.features, model.speculation) = (features, speculation);
    Ok(vm.into())
}

fn open_host_pt(model: &mut CpuModel) -> Result<HostPt, Error> {
    let host = probe_host_pt(&host::open_kvm()?).map_err(Error::NoHostPt)?;
    model.pt = model.pt.map(|pt| pt.with_linear_addresses(host.format.linear_addresses));
    Ok(host)
}
