//! Injects NMIs at exact instructions.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use intel_pt::{Schedule, ScheduleState};
use introspect::Symbolizer;
use parking_lot::Mutex;
use x86::{Gpr, VcpuState};

use crate::error::Error;

/// A sweep covers no more of a function than this.
const MAX_SWEEP: u64 = 16 << 10;

/// One `--inject nmi`.
#[derive(Clone, Debug)]
pub struct NmiInjection {
    pub location: NmiLocation,
    pub kind: NmiKind,
    pub schedule: Schedule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NmiKind {
    /// No handler claims it.
    Unknown,
    /// It is the trace unit's PMI, so the driver's handler runs.
    Pmi,
}

#[derive(Clone, Debug)]
pub enum NmiLocation {
    /// Before the instruction at this offset from a function, or from address 0.
    At(Option<String>, u64),
    /// Before each instruction of a function in turn, one for each call.
    Sweep(String),
    /// After a write to this MSR whose bits under the mask have the value, and, if a function is
    /// named, only while that is on the call stack.
    AfterWrite { index: u32, mask: u64, value: u64, within: Option<String> },
}

struct InjectionState {
    injection: NmiInjection,
    schedule: ScheduleState,
    /// The addresses of its instruction or function. Empty until the symbol is resolved.
    addresses: Range<u64>,
    /// The instructions that a sweep has dealt with, and whether this call has yet to get its NMI.
    swept: BTreeSet<u64>,
    is_armed: bool,
    count: u64,
    last_address: u64,
}

/// The NMI injections of a VM.
pub struct NmiInjector {
    states: Mutex<Vec<InjectionState>>,
    symbols: Arc<Mutex<Symbolizer>>,
    is_resolved: AtomicBool,
}

impl NmiInjector {
    pub fn new(
        nmis: Vec<NmiInjection>,
        seed: u64,
        symbols: Arc<Mutex<Symbolizer>>,
    ) -> Option<Self> {
        let state = |(index, injection): (u64, NmiInjection)| InjectionState {
            schedule: ScheduleState::new(injection.schedule, seed.wrapping_add(index)),
            addresses: match injection.location {
                NmiLocation::At(None, address) => address..address.saturating_add(1),
                _ => 0..0,
            },
            injection,
            swept: BTreeSet::new(),
            is_armed: false,
            count: 0,
            last_address: 0,
        };
        let states: Vec<_> = (0..).zip(nmis).map(state).collect();
        (!states.is_empty()).then(|| Self {
            states: states.into(),
            symbols,
            is_resolved: false.into(),
        })
    }

    fn resolve(&self, vcpu: &VcpuState) -> Result<(), Error> {
        let find = |name: &String| self.symbols.lock().function(name, vcpu);
        for state in self.states.lock().iter_mut() {
            state.addresses = match &state.injection.location {
                NmiLocation::At(Some(name), offset) => {
                    let address = find(name)?.start.saturating_add(*offset);
                    address..address.saturating_add(1)
                }
                NmiLocation::Sweep(name) => {
                    find(name).map(|it| it.start..it.end.min(it.start.saturating_add(MAX_SWEEP)))?
                }
                NmiLocation::AfterWrite { within: Some(name), .. } => find(name)?,
                _ => continue,
            };
        }
        self.is_resolved.store(true, SeqCst);
        Ok(())
    }

    /// A line for each sweep, and for each NMI that was never injected.
    pub fn summary(&self) -> Vec<String> {
        use NmiLocation::{AfterWrite, At, Sweep};
        let line = |state: &InjectionState| match (&state.injection.location, state.count) {
            (Sweep(name), count @ 1..) => Some(format!(
                "injected an NMI at {count} of the instructions of {name}, last at {name}+{:#x}",
                state.last_address - state.addresses.start
            )),
            (_, 1..) => None,
            (Sweep(name), _) => Some(format!("no NMI was injected in {name}")),
            (At(Some(name), offset), _) => {
                Some(format!("no NMI was injected at {name}+{offset:#x}"))
            }
            (At(None, address), _) => Some(format!("no NMI was injected at {address:#x}")),
            (AfterWrite { index, .. }, _) => {
                Some(format!("no NMI was injected after MSR {index:#x}"))
            }
        };
        self.states.lock().iter().filter_map(line).collect()
    }

    /// The NMI of the first injection that `matches`, and whose schedule takes this occasion.
    fn fire(
        &self,
        ip: u64,
        mut matches: impl FnMut(&mut InjectionState) -> bool,
    ) -> Option<NmiKind> {
        self.states.lock().iter_mut().find_map(|state| {
            (matches(state) && state.schedule.take()).then(|| {
                (state.count, state.last_address, state.is_armed) = (state.count + 1, ip, false);
                state.injection.kind
            })
        })
    }
}

/// Tells one vCPU when an NMI is due.
pub struct NmiTrigger {
    injector: Arc<NmiInjector>,
    /// Whether the functions had been looked up when the vCPU last set its probes, if it has.
    probes_are_resolved: Option<bool>,
    /// The instruction and the stack to which the last NMI will return.
    resumes_at: Option<(u64, u64)>,
    /// The MSR and the value of the WRMSR that is retiring.
    write: Option<(u32, u64)>,
}

impl NmiTrigger {
    pub fn new(injector: Arc<NmiInjector>) -> Self {
        Self { injector, probes_are_resolved: None, resumes_at: None, write: None }
    }

    /// Resolves the symbols, once. Call it at the first PMU access, when the kernel has its final
    /// page tables.
    pub fn resolve(&self, vcpu: &VcpuState) -> Result<(), Error> {
        if self.injector.is_resolved.load(SeqCst) { Ok(()) } else { self.injector.resolve(vcpu) }
    }

    /// Whether the vCPU is to leave the guest, and to set its [probes](Self::take_probes) again.
    pub fn has_new_probes(&self) -> bool {
        self.probes_are_resolved != Some(self.injector.is_resolved.load(SeqCst))
    }

    /// Probes inside an instruction never fire, so a sweep has one at every byte.
    pub fn take_probes(&mut self) -> Vec<u64> {
        self.probes_are_resolved = Some(self.injector.is_resolved.load(SeqCst));
        let states = self.injector.states.lock();
        let has_probes =
            |it: &&InjectionState| !matches!(it.injection.location, NmiLocation::AfterWrite { .. });
        states.iter().filter(has_probes).flat_map(|it| it.addresses.clone()).collect()
    }

    pub fn at_probe(&mut self, vcpu: &VcpuState) -> Option<NmiKind> {
        let (ip, here) = (vcpu.rip, (vcpu.rip, vcpu[Gpr::Rsp]));
        if self.resumes_at.take_if(|it| *it == here).is_some() {
            return None;
        }
        let matches = |state: &mut InjectionState| match state.injection.location {
            _ if !state.addresses.contains(&ip) => false,
            NmiLocation::Sweep(_) => {
                state.is_armed |= ip == state.addresses.start;
                state.is_armed && state.swept.insert(ip)
            }
            NmiLocation::At(..) => true,
            NmiLocation::AfterWrite { .. } => false,
        };
        self.injector.fire(ip, matches).inspect(|_| self.resumes_at = Some(here))
    }

    /// Notes a WRMSR that has succeeded, for [`after_msr`](Self::after_msr).
    pub fn note_write(&mut self, index: u32, value: u64) {
        self.write = Some((index, value));
    }

    pub fn after_msr(&mut self, vcpu: &VcpuState) -> Option<NmiKind> {
        let (msr, written) = self.write.take()?;
        self.injector.fire(vcpu.rip, |state| {
            let NmiLocation::AfterWrite { index, mask, value, ref within } =
                state.injection.location
            else {
                return false;
            };
            let is_on_stack = || {
                let chain = self.injector.symbols.lock().call_chain(vcpu);
                chain.iter().any(|ip| state.addresses.contains(ip))
            };
            index == msr && written & mask == value && (within.is_none() || is_on_stack())
        })
    }
}
