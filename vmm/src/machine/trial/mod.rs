//! Puts a guest's driver on trial: `--inject`, `--strict` and `--log rtit`.

mod ambush;
mod audit;

use std::path::Path;
use std::sync::Arc;

use flow::TraceContext;
use intel_pt::{Fault, IntelPt, Schedule};
use memory::GuestRam;
use parking_lot::Mutex;
use recording::guest::Symbols;

pub use self::ambush::{Ambush, Ambushes, Lookout, Spot};
pub use self::audit::{Audit, Clerk};
use crate::layout;
use crate::switch::Switch;

/// One `--inject`.
#[derive(Clone, Debug)]
pub enum Injection {
    InUnit(Fault, Schedule),
    EnabledAtBoot,
    Nmi(Ambush),
}

/// What the user asks for.
#[derive(Clone, Debug, Default)]
pub struct TrialPlan {
    pub injections: Vec<Injection>,
    pub seed: u64,
    /// Report what a driver must not do.
    pub strict: bool,
    /// Such a report ends the run.
    pub fails_on_report: bool,
    pub log: bool,
}

/// What all the vCPUs of a machine share of it.
pub struct Trial {
    plan: TrialPlan,
    pub ambushes: Option<Arc<Ambushes>>,
    pub audit: Option<Arc<Audit>>,
}

impl Trial {
    /// `kernel` is the file that was booted.
    pub fn new(plan: TrialPlan, ram: &GuestRam, kernel: &Path, switch: &Switch) -> Self {
        let symbols = Arc::new(Mutex::new(Symbols::new(Arc::new(ram.clone()), kernel)));
        let nmis = plan.injections.iter().filter_map(|injection| match injection {
            Injection::Nmi(ambush) => Some(ambush.clone()),
            _ => None,
        });
        let ambushes = Ambushes::new(nmis.collect(), plan.seed, symbols.clone()).map(Arc::new);
        let audit =
            (plan.strict || plan.log).then(|| Arc::new(Audit::new(&plan, symbols, switch.clone())));
        Self { plan, ambushes, audit }
    }

    /// KVM shows us neither single instructions nor halts.
    pub fn needs_software_cpu(&self) -> bool {
        let needs =
            |it: &_| matches!(it, Injection::Nmi(_) | Injection::InUnit(Fault::MsrReset, _));
        self.plan.injections.iter().any(needs)
    }

    pub fn injects(&self) -> bool {
        !self.plan.injections.is_empty()
    }

    pub fn equip(&self, unit: &mut IntelPt<GuestRam>, vcpu: u8) {
        let faults = self.plan.injections.iter().filter_map(|injection| match *injection {
            Injection::InUnit(fault, schedule) => Some((fault, schedule)),
            _ => None,
        });
        unit.inject(&faults.collect::<Vec<_>>(), self.plan.seed ^ u64::from(vcpu) << 56);
        if self.audit.is_some() {
            unit.watch();
        }
    }

    /// Does to a unit what firmware would, before the first instruction at `place`.
    pub fn boot(&self, unit: &mut IntelPt<GuestRam>, place: TraceContext) {
        if self.plan.injections.iter().any(|it| matches!(it, Injection::EnabledAtBoot)) {
            unit.enable_for_firmware(layout::FIRMWARE_TRACE, place)
                .expect("every profile has ToPA");
        }
    }
}
