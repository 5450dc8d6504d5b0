//! Recognises, in flow from the host's PT, that the guest's kernel crashes or patches its code.
//!
//! Such flow shows no direct call, but it shows every return. So a function is seen to run as soon as
//! the first one that it calls returns, and nothing has to be set in the guest or in its processor.

use std::ops::Range;

use flow::{Branch, Kind};

use crate::flight::CRASH_FUNCTIONS;
use crate::guest::Linux;

/// Linux patches in steps: it puts INT3 on every site, calls this on each processor, and then writes the new
/// instructions. An INT3 decodes over any bytes, so from this call on the new ones are right.
const SYNCHRONISE: &str = "do_sync_core";

/// Writes one site. A patch that goes on past a stop of the vCPU is looked at again when it gets here.
const POKE: &str = "__text_poke";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landmark {
    Crash,
    Patch,
}

#[derive(Default)]
pub struct Landmarks {
    always: Vec<(Range<u64>, Landmark)>,
    poke: Option<Range<u64>>,
    /// Those that are still looked for. While the vCPU waits, a second visit would find nothing new.
    awaited: Vec<(Range<u64>, Landmark)>,
    has_seen_patch: bool,
}

impl Landmarks {
    pub fn of(linux: &Linux) -> Self {
        let crashes = CRASH_FUNCTIONS.map(|name| (name, Landmark::Crash));
        let named = crashes.into_iter().chain([(SYNCHRONISE, Landmark::Patch)]);
        let always = named.filter_map(|(name, it)| Some((linux.function(name)?, it))).collect();
        let mut landmarks = Self { always, poke: linux.function(POKE), ..Self::default() };
        landmarks.await_all();
        landmarks
    }

    /// The vCPU is about to run again.
    pub fn await_all(&mut self) {
        let poke = self.poke.clone().filter(|_| std::mem::take(&mut self.has_seen_patch));
        self.awaited.clone_from(&self.always);
        self.awaited.extend(poke.map(|poke| (poke, Landmark::Patch)));
    }

    /// The first that `branches` reach, and the index of the jump there.
    pub fn first_in(&mut self, branches: &[Branch]) -> Option<(usize, Landmark)> {
        let mut jumps = branches.iter().enumerate().filter(|it| it.1.kind() == Kind::Jump);
        let (index, landmark) = jumps.find_map(|(index, jump)| {
            Some((index, self.awaited.iter().find(|it| it.0.contains(&jump.address()))?.1))
        })?;
        self.awaited.retain(|it| it.1 != landmark);
        self.has_seen_patch |= landmark == Landmark::Patch;
        Some((index, landmark))
    }
}
