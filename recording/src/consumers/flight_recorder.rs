//! The flight recorder: a ring of trace for each vCPU, which any thread can dump.

use std::sync::Arc;

use parking_lot::Mutex;
use pt::encoder::Config;
use pt::packet::{PSB, find_psb};

use super::ring::TraceRing;
use crate::Error;
use crate::destination::{Destination, OpenRecording, Outcome};
use crate::format::{CrashKind, psb_tsc};
use crate::options::FlightRecorderOptions;
use crate::output::perf_data::{HeaderInfo, PerfDirectory};
use crate::output::{self, Item, Sink};
use crate::sideband::Sideband;
use crate::sideband::history::History;

/// The functions with which Linux begins to die, before it prints anything.
pub const CRASH_FUNCTIONS: [(&str, CrashKind); 4] = [
    ("panic", CrashKind::Panic),
    ("vpanic", CrashKind::Panic),
    ("oops_begin", CrashKind::Oops),
    ("oops_enter", CrashKind::Oops),
];

/// The crash whose trace a flight recorder keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrozenAt {
    /// The kernel's. Its dump is never overwritten.
    Kernel {
        /// The vCPU that crashed.
        cpu: u8,
    },
    /// That of the process with this pid. It gives way to the kernel's, and to a dump on request.
    Process(u32),
}

/// The sideband history may take this multiple of the rings' memory, and at least the minimum.
const HISTORY_FACTOR: usize = 3;
const MIN_HISTORY: usize = 2 << 20;

type Items = Box<dyn Iterator<Item = Item> + Send>;

pub struct FlightRecorder {
    pub options: FlightRecorderOptions,
    pub config: Config,
    pub rings: Vec<Mutex<Option<TraceRing>>>,
    destination: Arc<dyn Destination>,
    header_info: HeaderInfo,
    state: Mutex<State>,
    writing: Mutex<()>,
}

struct State {
    /// An empty recording that reserves the path until the first dump.
    reservation: Option<OpenRecording>,
    crashed: Option<FrozenAt>,
    /// The trace up to that crash, until it is dumped.
    frozen: Option<Items>,
}

impl FlightRecorder {
    pub fn new(
        options: FlightRecorderOptions,
        config: Config,
        destination: Arc<dyn Destination>,
        header_info: HeaderInfo,
    ) -> Result<Self, Error> {
        let reservation = Some(OpenRecording::begin(destination.clone())?);
        let state = State { reservation, crashed: None, frozen: None }.into();
        let rings = (0..header_info.cpus).map(|_| Mutex::default()).collect();
        Ok(Self {
            options,
            config,
            rings,
            destination,
            header_info,
            state,
            writing: Mutex::default(),
        })
    }

    /// Creates a sideband history with a capacity to match the rings.
    pub fn history(&self) -> History {
        History::new((HISTORY_FACTOR * self.options.size * self.rings.len()).max(MIN_HISTORY))
    }

    pub fn crashed(&self) -> Option<FrozenAt> {
        self.state.lock().crashed
    }

    /// Snapshots the rings at a crash. It opens no file, because a vCPU's sandbox forbids that.
    pub fn freeze(&self, sideband: &Mutex<Sideband>, at: FrozenAt) {
        let mut state = self.state.lock();
        if let (None, _) | (Some(FrozenAt::Process(_)), FrozenAt::Kernel { .. }) =
            (state.crashed, at)
        {
            (state.crashed, state.frozen) = (Some(at), Some(self.contents(sideband)));
        }
    }

    /// Lets the next dump replace that of a process's crash, once that is written.
    pub fn release_process_crash(&self) {
        let state = &mut *self.state.lock();
        state.crashed.take_if(|it| matches!(it, FrozenAt::Process(_)) && state.frozen.is_none());
    }

    /// Whether a crash is waiting to be dumped.
    pub fn is_due(&self) -> bool {
        self.state.lock().frozen.is_some()
    }

    /// Snapshots the rings, less any trace that is older than the sideband history.
    fn contents(&self, sideband: &Mutex<Sideband>) -> Items {
        let snapshot_ring = |(cpu, ring): (u8, &Mutex<Option<TraceRing>>)| {
            let ring = &mut *ring.lock();
            let ring = ring.as_mut()?;
            Some((cpu, ring.tsc, ring.snapshot(self.options.size, ring.tsc)))
        };
        let rings: Vec<_> = (0..).zip(&self.rings).filter_map(snapshot_ring).collect();
        let Some((permanent, history)) = sideband.lock().history() else {
            return Box::new(std::iter::empty());
        };
        let (mut traces, mut since) = (Vec::new(), u64::MAX);
        for (cpu, tsc, mut bytes) in rings {
            if let Some((start, time)) = first_psb_from(&bytes, history.horizon) {
                bytes.drain(..start);
                since = since.min(time);
                traces.push(Item::Trace { cpu, tsc, bytes, account: None });
            }
        }
        let events = permanent.into_iter().chain(history.into_events(since));
        Box::new(events.map(Item::Sideband).chain(traces))
    }

    /// Writes the snapshot of a crash if there is one, and otherwise the rings' current contents.
    pub fn dump(&self, sideband: &Mutex<Sideband>, outcome: Outcome) -> Result<(), Error> {
        let _writing = self.writing.lock();
        let mut state = self.state.lock();
        let (mut items, outcome) = match (state.frozen.take(), state.crashed) {
            (Some(items), _) => (items, Outcome::Complete),
            (None, Some(_)) => return Ok(()),
            (None, None) => (self.contents(sideband), outcome),
        };
        // Release the reservation and begin again, since its directory may have been deleted.
        let reservation = state.reservation.take();
        drop((state, reservation));
        let directory = OpenRecording::begin(self.destination.clone())?;
        let path = directory.path.clone();
        let mut sink = PerfDirectory::create(directory, self.header_info.clone())
            .map_err(Error::file("write the recording", &path))?;
        let written = items.try_for_each(|item| sink.write(&item)).and_then(|()| sink.finish());
        output::close(&mut sink, &path, written, outcome)
    }
}

/// The offset and the time of the first PSB that is no older than `tsc`.
fn first_psb_from(bytes: &[u8], tsc: u64) -> Option<(usize, u64)> {
    let mut start = 0;
    loop {
        start += find_psb(&bytes[start..])?;
        match psb_tsc(&bytes[start..], tsc) {
            Some(time) if time >= tsc => return Some((start, time)),
            _ => start += PSB.len(),
        }
    }
}
