//! The flight recorder: a ring for each vCPU, which any thread can write out.

use std::sync::Arc;

use parking_lot::Mutex;
use pt::encoder::Config;
use pt::packet::{PSB, Packet, Reader, find_psb};

use crate::Error;
use crate::destination::{Destination, Directory, Ending};
use crate::history::History;
use crate::options::FlightRecorderOptions;
use crate::output::{self, Item, Sink};
use crate::perf_data::{Description, PerfDirectory};
use crate::ring::Ring;
use crate::sideband::Sideband;

/// The functions with which Linux begins to die, before it prints anything.
pub const CRASH_FUNCTIONS: [&str; 4] = ["panic", "vpanic", "oops_begin", "oops_enter"];

/// The notes may weigh so many times as much as the rings, and at least so much.
const HISTORY_FACTOR: usize = 3;
const MIN_HISTORY: usize = 2 << 20;

type Contents = Box<dyn Iterator<Item = Item> + Send>;

pub struct FlightRecorder {
    pub options: FlightRecorderOptions,
    pub config: Config,
    pub rings: Vec<Mutex<Option<Ring>>>,
    destination: Arc<dyn Destination>,
    description: Description,
    state: Mutex<State>,
    writing: Mutex<()>,
}

struct State {
    /// An empty recording, which keeps others from the path until the first is written.
    unused: Option<Directory>,
    /// The vCPU whose crash the recording shows. Nothing replaces that one.
    crashed: Option<u8>,
    /// What led up to that crash, until it has been written.
    frozen: Option<Contents>,
}

impl FlightRecorder {
    pub fn new(
        options: FlightRecorderOptions,
        config: Config,
        destination: Arc<dyn Destination>,
        description: Description,
    ) -> Result<Self, Error> {
        let unused = Some(Directory::begin(destination.clone())?);
        let state = State { unused, crashed: None, frozen: None }.into();
        let rings = (0..description.cpus).map(|_| Mutex::default()).collect();
        Ok(Self {
            options,
            config,
            rings,
            destination,
            description,
            state,
            writing: Mutex::default(),
        })
    }

    /// An empty one, of the size that suits the rings.
    pub fn history(&self) -> History {
        History::new((HISTORY_FACTOR * self.options.size * self.rings.len()).max(MIN_HISTORY))
    }

    pub fn crashed(&self) -> Option<u8> {
        self.state.lock().crashed
    }

    /// Keeps what led up to a vCPU's crash. It touches no file, since that vCPU's thread may not.
    pub fn freeze(&self, sideband: &Mutex<Sideband>, cpu: u8) {
        let mut state = self.state.lock();
        if state.crashed.is_none() {
            (state.crashed, state.frozen) = (Some(cpu), Some(self.contents(sideband)));
        }
    }

    pub fn is_due(&self) -> bool {
        self.state.lock().frozen.is_some()
    }

    /// The rings hold only as much as the notes that are left can explain.
    fn contents(&self, sideband: &Mutex<Sideband>) -> Contents {
        let take = |(cpu, ring): (u8, &Mutex<Option<Ring>>)| {
            let ring = &mut *ring.lock();
            let ring = ring.as_mut()?;
            Some((cpu, ring.tsc, ring.newest(self.options.size, ring.tsc)))
        };
        let rings: Vec<_> = (0..).zip(&self.rings).filter_map(take).collect();
        let Some((lasting, history)) = sideband.lock().history() else {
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
        let notes = lasting.into_iter().chain(history.into_notes(since));
        Box::new(notes.map(Item::Note).chain(traces))
    }

    /// Writes out what led up to a crash, or else what the rings hold now.
    pub fn dump(&self, sideband: &Mutex<Sideband>, ending: Ending) -> Result<(), Error> {
        let _alone = self.writing.lock();
        let mut state = self.state.lock();
        let (mut items, ending) = match (state.frozen.take(), state.crashed) {
            (Some(items), _) => (items, Ending::Complete),
            (None, Some(_)) => return Ok(()),
            (None, None) => (self.contents(sideband), ending),
        };
        // That directory may have been deleted since.
        let unused = state.unused.take();
        drop((state, unused));
        let directory = Directory::begin(self.destination.clone())?;
        let path = directory.path.clone();
        let mut sink = PerfDirectory::create(directory, self.description.clone())
            .map_err(Error::file("write the recording", &path))?;
        let written = items.try_for_each(|item| sink.write(&item)).and_then(|()| sink.finish());
        output::close(&mut sink, &path, written, ending)
    }
}

/// The offset and the time of the first PSB that is no older than `tsc`.
fn first_psb_from(bytes: &[u8], tsc: u64) -> Option<(usize, u64)> {
    /// A packet has the low bits of the time.
    const MASK: u64 = (1 << 56) - 1;
    let mut start = 0;
    loop {
        start += find_psb(&bytes[start..])?;
        let mut status = Reader::new(&bytes[start..]).take_while(|&it| it != Packet::PsbEnd);
        let time = status.find_map(|it| if let Packet::Tsc(time) = it { Some(time) } else { None });
        match time.map(|time| tsc & !MASK | time) {
            Some(time) if time >= tsc => return Some((start, time)),
            _ => start += PSB.len(),
        }
    }
}
