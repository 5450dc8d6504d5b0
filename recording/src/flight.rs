//! The flight recorder: a ring for each vCPU, which any thread can write out.

use std::sync::Mutex;

use pt::encoder::Config;
use sync::lock;

use crate::Error;
use crate::catalogue::Catalogue;
use crate::output::{Directory, Item, Sink};
use crate::perf_data::{Description, PerfDirectory};
use crate::plan::FlightPlan;
use crate::ring::Ring;

/// The functions with which Linux begins to die, before it prints anything.
pub const CRASH_FUNCTIONS: [&str; 4] = ["panic", "vpanic", "oops_begin", "oops_enter"];

pub struct Flight {
    pub plan: FlightPlan,
    pub config: Config,
    pub rings: Vec<Mutex<Option<Ring>>>,
    description: Description,
    state: Mutex<State>,
    writing: Mutex<()>,
}

struct State {
    /// A directory that is ready, and as yet empty.
    unused: Option<Directory>,
    /// The vCPU whose crash the recording shows. Nothing replaces that one.
    crashed: Option<u8>,
    /// What led up to that crash, until it has been written.
    frozen: Option<Vec<Item>>,
}

impl Flight {
    pub fn new(plan: FlightPlan, config: Config, description: Description) -> Result<Self, Error> {
        let unused = Some(Directory::make(&plan.path)?);
        let state = State { unused, crashed: None, frozen: None }.into();
        let rings = (0..description.cpus).map(|_| Mutex::default()).collect();
        Ok(Self { plan, config, rings, description, state, writing: Mutex::default() })
    }

    pub fn crashed(&self) -> Option<u8> {
        lock(&self.state).crashed
    }

    /// Keeps what led up to a vCPU's crash. It touches no file, since that vCPU's thread may not.
    pub fn freeze(&self, catalogue: &Mutex<Catalogue>, cpu: u8) {
        let mut state = lock(&self.state);
        if state.crashed.is_none() {
            (state.crashed, state.frozen) = (Some(cpu), Some(self.contents(catalogue)));
        }
    }

    pub fn is_due(&self) -> bool {
        lock(&self.state).frozen.is_some()
    }

    fn contents(&self, catalogue: &Mutex<Catalogue>) -> Vec<Item> {
        let take = |(cpu, ring): (u8, &Mutex<Option<Ring>>)| {
            let ring = &mut *lock(ring);
            let ring = ring.as_mut()?;
            let bytes = ring.newest(self.plan.size, ring.tsc);
            Some(Item::Trace { cpu, tsc: ring.tsc, bytes, account: None })
        };
        let traces: Vec<_> = (0..).zip(&self.rings).filter_map(take).collect();
        lock(catalogue).notes().into_iter().map(Item::Note).chain(traces).collect()
    }

    /// Writes out what led up to a crash, or else what the rings hold now.
    pub fn dump(&self, catalogue: &Mutex<Catalogue>) -> Result<(), Error> {
        let _alone = lock(&self.writing);
        let mut state = lock(&self.state);
        let items = match (state.frozen.take(), state.crashed) {
            (Some(items), _) => items,
            (None, Some(_)) => return Ok(()),
            (None, None) => self.contents(catalogue),
        };
        let unused = state.unused.take();
        drop(state);
        let directory = unused.map_or_else(|| Directory::make(&self.plan.path), Ok)?;
        let path = directory.path.clone();
        let write = || {
            let mut sink = PerfDirectory::create(directory, self.description.clone())?;
            items.iter().try_for_each(|item| sink.write(item))?;
            sink.finish()
        };
        write().map_err(Error::file("write the flight recording", &path))
    }
}
