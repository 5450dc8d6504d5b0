//! The flight recorder: a ring for each vCPU, which any thread can write out.

use std::path::PathBuf;
use std::sync::Mutex;

use pt::encoder::Config;

use crate::catalogue::Catalogue;
use crate::output::{Item, Sink, make_directory};
use crate::perf_data::{Description, PerfDirectory};
use crate::plan::FlightPlan;
use crate::ring::Ring;
use crate::{Error, lock};

/// The functions with which Linux begins to die, before it prints anything.
pub const CRASH_FUNCTIONS: [&str; 3] = ["panic", "oops_begin", "oops_enter"];

pub struct Flight {
    pub plan: FlightPlan,
    pub config: Config,
    pub rings: Vec<Mutex<Option<Ring>>>,
    description: Description,
    state: Mutex<State>,
}

struct State {
    /// A directory that is ready, and as yet empty.
    unused: Option<PathBuf>,
    /// The vCPU whose crash the recording shows. Nothing replaces that one.
    crashed: Option<u8>,
}

impl Flight {
    pub fn new(plan: FlightPlan, config: Config, description: Description) -> Result<Self, Error> {
        let state = State { unused: Some(make_directory(&plan.path)?), crashed: None }.into();
        let rings = (0..description.cpus).map(|_| Mutex::default()).collect();
        Ok(Self { plan, config, rings, description, state })
    }

    pub fn crashed(&self) -> Option<u8> {
        lock(&self.state).crashed
    }

    /// Writes the rings out, because of a crash on some vCPU or not.
    pub fn dump(&self, catalogue: &Mutex<Catalogue>, crashed: Option<u8>) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if state.crashed.is_some() {
            return Ok(());
        }
        state.crashed = crashed;
        let take = |(cpu, ring): (u8, &Mutex<Option<Ring>>)| {
            let ring = &mut *lock(ring);
            let ring = ring.as_mut()?;
            Some(Item::Trace {
                cpu,
                tsc: ring.tsc,
                bytes: ring.newest(self.plan.size, ring.tsc),
                account: None,
            })
        };
        let traces: Vec<_> = (0..).zip(&self.rings).filter_map(take).collect();
        let notes = lock(catalogue).notes();
        let path = state.unused.take().map_or_else(|| make_directory(&self.plan.path), Ok)?;
        let write = || {
            let mut sink = PerfDirectory::create(&path, self.description.clone())?;
            notes
                .into_iter()
                .map(Item::Note)
                .chain(traces)
                .try_for_each(|item| sink.write(&item))?;
            sink.finish()
        };
        write().map_err(Error::file("write the flight recording", &path))
    }
}
