//! Detects kernel crashes and code patching in flow from the host's PT.
//!
//! That flow shows no direct calls, but it shows every return. So a function is detected when its
//! first callee returns to it, and no breakpoint has to be set in the guest.

use std::ops::Range;

use flow::{Branch, Kind};
use introspect::Linux;

use crate::consumers::flight_recorder::CRASH_FUNCTIONS;

/// Linux patches in steps: it puts INT3 on every site, calls this on each processor, and then writes the new
/// instructions. An INT3 decodes over any bytes, so from this call on the new ones are right.
const SYNC_CORE: &str = "do_sync_core";

/// Patches one site. It is probed after a patch was seen, in case patching continues past the
/// vCPU's stop.
const TEXT_POKE: &str = "__text_poke";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnProbe {
    Crash,
    Patch,
}

#[derive(Default)]
pub struct ReturnProbes {
    always: Vec<(Range<u64>, ReturnProbe)>,
    poke: Option<Range<u64>>,
    /// The probes that have not fired yet. Memory does not change while the vCPU is stopped, so one
    /// hit is enough.
    armed: Vec<(Range<u64>, ReturnProbe)>,
    has_seen_patch: bool,
}

impl ReturnProbes {
    pub fn of(linux: &Linux) -> Self {
        let crashes = CRASH_FUNCTIONS.map(|(name, _)| (name, ReturnProbe::Crash));
        let named = crashes.into_iter().chain([(SYNC_CORE, ReturnProbe::Patch)]);
        let always = named.filter_map(|(name, it)| Some((linux.function(name)?, it))).collect();
        let mut return_probes = Self { always, poke: linux.function(TEXT_POKE), ..Self::default() };
        return_probes.rearm();
        return_probes
    }

    /// Arms all probes, before the vCPU runs again.
    pub fn rearm(&mut self) {
        let poke = self.poke.clone().filter(|_| std::mem::take(&mut self.has_seen_patch));
        self.armed.clone_from(&self.always);
        self.armed.extend(poke.map(|poke| (poke, ReturnProbe::Patch)));
    }

    /// Returns the first probe that `branches` hit, with the branch's index, and disarms it.
    pub fn first_hit(&mut self, branches: &[Branch]) -> Option<(usize, ReturnProbe)> {
        let mut jumps = branches.iter().enumerate().filter(|it| it.1.kind() == Kind::Jump);
        let (index, probe) = jumps.find_map(|(index, jump)| {
            Some((index, self.armed.iter().find(|it| it.0.contains(&jump.address()))?.1))
        })?;
        self.armed.retain(|it| it.1 != probe);
        self.has_seen_patch |= probe == ReturnProbe::Patch;
        Some((index, probe))
    }
}
