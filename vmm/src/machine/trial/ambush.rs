//! NMIs at exact instructions.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cpu::Cpu;
use intel_pt::{Schedule, ScheduleState};
use parking_lot::Mutex;
use recording::guest::Symbols;
use x86::{Gpr, VcpuState};

use crate::error::Error;

/// A sweep covers no more of a function than this.
const MAX_SWEEP: u64 = 16 << 10;

#[derive(Clone, Debug)]
pub struct Ambush {
    pub spot: Spot,
    /// The NMI comes as the trace unit's PMI, so that the driver's handler runs.
    pub is_pmi: bool,
    pub schedule: Schedule,
}

#[derive(Clone, Debug)]
pub enum Spot {
    /// Before the instruction at this offset from a function, or from address 0.
    At(Option<String>, u64),
    /// Before each instruction of a function in turn, one for each call.
    Sweep(String),
    /// After a write to this MSR whose bits under the mask have the value.
    AfterWrite { index: u32, mask: u64, value: u64 },
}

struct Laid {
    ambush: Ambush,
    schedule_state: ScheduleState,
    /// Empty until the function has been looked up.
    addresses: Range<u64>,
    /// Those that a sweep has dealt with, and whether it has yet to strike in this call.
    swept: BTreeSet<u64>,
    is_armed: bool,
    strikes: u64,
    last_strike: u64,
}

/// Those of a machine.
pub struct Ambushes {
    laid: Mutex<Vec<Laid>>,
    symbols: Arc<Mutex<Symbols>>,
    has_addresses: AtomicBool,
}

impl Ambushes {
    pub fn new(ambushes: Vec<Ambush>, seed: u64, symbols: Arc<Mutex<Symbols>>) -> Option<Self> {
        let lay = |(index, ambush): (u64, Ambush)| Laid {
            schedule_state: ScheduleState::new(ambush.schedule, seed.wrapping_add(index)),
            addresses: match ambush.spot {
                Spot::At(None, address) => address..address.saturating_add(1),
                _ => 0..0,
            },
            ambush,
            swept: BTreeSet::new(),
            is_armed: false,
            strikes: 0,
            last_strike: 0,
        };
        let laid: Vec<_> = (0..).zip(ambushes).map(lay).collect();
        (!laid.is_empty()).then(|| Self { laid: laid.into(), symbols, has_addresses: false.into() })
    }

    fn look_up(&self, state: &VcpuState) -> Result<(), Error> {
        let find = |name: &String| self.symbols.lock().function(name, state);
        for laid in self.laid.lock().iter_mut() {
            laid.addresses = match &laid.ambush.spot {
                Spot::At(Some(name), offset) => {
                    let address = find(name)?.start.saturating_add(*offset);
                    address..address.saturating_add(1)
                }
                Spot::Sweep(name) => {
                    find(name).map(|it| it.start..it.end.min(it.start.saturating_add(MAX_SWEEP)))?
                }
                _ => continue,
            };
        }
        self.has_addresses.store(true, SeqCst);
        Ok(())
    }

    /// A line for each sweep, and for each ambush that never struck.
    pub fn summary(&self) -> Vec<String> {
        let line = |laid: &Laid| match (&laid.ambush.spot, laid.strikes) {
            (Spot::Sweep(name), strikes @ 1..) => Some(format!(
                "injected an NMI at {strikes} of the instructions of {name}, last at {name}+{:#x}",
                laid.last_strike - laid.addresses.start
            )),
            (_, 1..) => None,
            (Spot::Sweep(name), _) => Some(format!("no NMI was injected in {name}")),
            (Spot::At(Some(name), offset), _) => {
                Some(format!("no NMI was injected at {name}+{offset:#x}"))
            }
            (Spot::At(None, address), _) => Some(format!("no NMI was injected at {address:#x}")),
            (Spot::AfterWrite { index, .. }, _) => {
                Some(format!("no NMI was injected after MSR {index:#x}"))
            }
        };
        self.laid.lock().iter().filter_map(line).collect()
    }

    /// The kind of NMI of the first ambush for which this is an occasion, and which takes it.
    fn strike(&self, ip: u64, mut is_occasion: impl FnMut(&mut Laid) -> bool) -> Option<bool> {
        self.laid.lock().iter_mut().find_map(|laid| {
            (is_occasion(laid) && laid.schedule_state.take()).then(|| {
                (laid.strikes, laid.last_strike, laid.is_armed) = (laid.strikes + 1, ip, false);
                laid.ambush.is_pmi
            })
        })
    }
}

/// One vCPU's view of them. Its answers say whether the NMI, if there is one, is a PMI.
pub struct Lookout {
    ambushes: Arc<Ambushes>,
    /// What the vCPU's probes are based on: nothing, bare addresses, or functions too.
    knows_addresses: Option<bool>,
    /// The instruction and the stack to which the last NMI will return.
    resumes_at: Option<(u64, u64)>,
}

impl Lookout {
    pub fn new(ambushes: Arc<Ambushes>) -> Self {
        Self { ambushes, knows_addresses: None, resumes_at: None }
    }

    /// Looks the functions up, once. A kernel that has come to its PMU has its last page tables.
    pub fn kernel_is_ready(&self, state: &VcpuState) -> Result<(), Error> {
        if self.ambushes.has_addresses.load(SeqCst) { Ok(()) } else { self.ambushes.look_up(state) }
    }

    /// Whether the vCPU is to stop, and to [set its probes](Self::set_probes).
    pub fn has_news(&self) -> bool {
        self.knows_addresses != Some(self.ambushes.has_addresses.load(SeqCst))
    }

    /// Probes inside an instruction never fire, so a sweep has one at every byte.
    pub fn set_probes(&mut self, cpu: &mut Cpu, others: &[u64]) {
        self.knows_addresses = Some(self.ambushes.has_addresses.load(SeqCst));
        let laid = self.ambushes.laid.lock();
        cpu.set_probes(
            laid.iter().flat_map(|it| it.addresses.clone()).chain(others.iter().copied()).collect(),
        );
    }

    pub fn at_probe(&mut self, state: &VcpuState) -> Option<bool> {
        let (ip, here) = (state.rip, (state.rip, state[Gpr::Rsp]));
        if self.resumes_at.take_if(|it| *it == here).is_some() {
            return None;
        }
        let is_occasion = |laid: &mut Laid| match laid.ambush.spot {
            _ if !laid.addresses.contains(&ip) => false,
            Spot::Sweep(_) => {
                laid.is_armed |= ip == laid.addresses.start;
                laid.is_armed && laid.swept.insert(ip)
            }
            _ => true,
        };
        self.ambushes.strike(ip, is_occasion).inspect(|_| self.resumes_at = Some(here))
    }

    pub fn after_write(&self, msr: u32, written: u64) -> Option<bool> {
        self.ambushes.strike(0, |laid| {
            matches!(laid.ambush.spot, Spot::AfterWrite { index, mask, value } if index == msr && written & mask == value)
        })
    }
}
