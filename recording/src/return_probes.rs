//! Recognises, in flow from the host's PT, that the guest's kernel crashes or patches its code.
//!
//! Such flow shows no direct call, but it shows every return. So a function is seen to run as soon as
//! the first one that it calls returns, and nothing has to be set in the guest or in its processor.

use std::ops::Range;

use flow::{Branch, Kind};
use introspect::Linux;

use crate::flight_recorder::CRASH_FUNCTIONS;

/// Linux patches in steps: it puts INT3 on every site, calls this on each processor, and then writes the new
/// instructions. An INT3 decodes over any bytes, so from this call on the new ones are right.
const SYNCHRONISE: &str = "do_sync_core";

/// Writes one site. A patch that goes on past a stop of the vCPU is looked at again when it gets here.
const POKE: &str = "__text_poke";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReturnProbe {
    Crash,
    Patch,
}

#[derive(Default)]
pub struct ReturnProbes {
    always: Vec<(Range<u64>, ReturnProbe)>,
    poke: Option<Range<u64>>,
    /// Those that are still looked for. While the vCPU waits, a second visit would find nothing new.
    awaited: Vec<(Range<u64>, ReturnProbe)>,
    has_seen_patch: bool,
}

impl ReturnProbes {
    pub fn of(linux: &Linux) -> Self {
        let crashes = CRASH_FUNCTIONS.map(|name| (name, ReturnProbe::Crash));
        let named = crashes.into_iter().chain([(SYNCHRONISE, ReturnProbe::Patch)]);
        let always = named.filter_map(|(name, it)| Some((linux.function(name)?, it))).collect();
        let mut return_probes = Self { always, poke: linux.function(POKE), ..Self::default() };
        return_probes.await_all();
        return_probes
    }

    /// The vCPU is about to run again.
    pub fn await_all(&mut self) {
        let poke = self.poke.clone().filter(|_| std::mem::take(&mut self.has_seen_patch));
        self.awaited.clone_from(&self.always);
        self.awaited.extend(poke.map(|poke| (poke, ReturnProbe::Patch)));
    }

    /// The first that `branches` reach, and the index of the jump there.
    pub fn first_in(&mut self, branches: &[Branch]) -> Option<(usize, ReturnProbe)> {
        let mut jumps = branches.iter().enumerate().filter(|it| it.1.kind() == Kind::Jump);
        let (index, probe) = jumps.find_map(|(index, jump)| {
            Some((index, self.awaited.iter().find(|it| it.0.contains(&jump.address()))?.1))
        })?;
        self.awaited.retain(|it| it.1 != probe);
        self.has_seen_patch |= probe == ReturnProbe::Patch;
        Some((index, probe))
    }
}
