//! The way from the vCPUs to the disk: a bounded queue, and a thread that empties it into a sink.

mod streams;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flow::ledger::{Account, Cause};
use parking_lot::{Condvar, Mutex};

pub use self::streams::Streams;
use crate::destination::Ending;
use crate::note::Note;
use crate::{Error, Notify, OnFull, VmInfo};
use introspect::Task;

pub enum Item {
    /// Whole packets, of which the account has heard as buffered.
    Trace {
        cpu: u8,
        tsc: u64,
        bytes: Vec<u8>,
        account: Option<Account>,
    },
    /// Why the next trace of this vCPU holds an OVF.
    Gap {
        cpu: u8,
        tsc: u64,
        cause: Cause,
        bytes: u64,
    },
    Note(Note),
    Sample(Box<Sample>),
    LostSamples {
        sampler: usize,
        cpu: u8,
        tsc: u64,
        count: u64,
    },
}

pub struct Sample {
    pub sampler: usize,
    pub cpu: u8,
    pub tsc: u64,
    pub task: Task,
    pub ip: u64,
    pub cr3: u64,
    pub in_kernel: bool,
    pub call_chain: Vec<u64>,
    pub trace: Vec<u8>,
}

impl Item {
    /// About how much memory it holds.
    fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Trace { bytes, .. } => bytes.len(),
                Self::Sample(sample) => {
                    size_of::<Sample>() + sample.trace.len() + 8 * sample.call_chain.len()
                }
                Self::Note(note) => note.weight(),
                _ => 0,
            }
    }
}

/// Files that stay readable wherever writing them ends.
pub trait Sink: Send {
    fn write(&mut self, item: &Item) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;

    /// Puts the files in their place. Unlike the rest, this is not called on the confined writer.
    fn close(&mut self, _ending: Ending) -> Result<(), Error> {
        Ok(())
    }

    /// Present if nothing may wait for the sink: a way to make its writes fail, and soon.
    fn cut_off(&self) -> Option<CutOff> {
        None
    }
}

/// Ends a sink after so long.
pub type CutOff = Box<dyn Fn(Duration) + Send + Sync>;

/// How long such a sink may take over the end of a recording.
const LAST_CHANCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// That of the trace and the samples, and that of all else, including the item being written.
    weights: [usize; 2],
    /// The run is ending, so the rate no longer counts.
    hurries: bool,
    closed: bool,
    has_failed: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    capacity: usize,
    cut_off: Option<CutOff>,
    /// The vCPUs may be held up until all is written.
    is_prompt: bool,
    path: PathBuf,
    notify: Notify,
    writer: Mutex<Option<JoinHandle<Written>>>,
}

type Written = (Box<dyn Sink>, io::Result<()>);

/// How trace may pile up before a sink.
#[derive(Clone, Copy)]
pub struct Buffering {
    pub capacity: usize,
    /// The most bytes that are written in a second.
    pub rate: Option<u64>,
    pub on_full: OnFull,
}

/// Clones share it.
#[derive(Clone)]
pub struct Output(Arc<Shared>);

impl Output {
    /// Notes may weigh this much, however little trace is buffered.
    const NOTES_CAPACITY: usize = 64 << 20;

    pub fn start(
        mut sink: impl Sink + 'static,
        path: &Path,
        Buffering { capacity, rate, on_full }: Buffering,
        vm: &VmInfo,
    ) -> Result<Self, Error> {
        let (queue, changed, writer) = Default::default();
        let (cut_off, is_prompt) = (sink.cut_off(), on_full == OnFull::Stall && rate.is_none());
        let shared = Shared {
            queue,
            changed,
            capacity,
            cut_off,
            is_prompt,
            path: path.into(),
            notify: vm.notify.clone(),
            writer,
        };
        let output = Self(Arc::new(shared));
        let own = output.clone();
        let (confine, directory) =
            (vm.confine.clone(), sink.cut_off().is_none().then(|| path.to_owned()));
        let writer = thread::Builder::new().name("recording".into()).spawn(move || {
            let confined = confine(directory.as_deref());
            let written = own.serve(&mut sink, rate, confined);
            (Box::new(sink) as Box<dyn Sink>, written)
        });
        *output.0.writer.lock() = Some(writer.map_err(Error::file("start a thread for", path))?);
        Ok(output)
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    fn class(item: &Item) -> usize {
        usize::from(!matches!(item, Item::Trace { .. } | Item::Sample(_)))
    }

    fn has_room(&self, queue: &Queue, item: &Item) -> bool {
        let class = Self::class(item);
        let (held, capacity) =
            (queue.weights[class], [self.0.capacity, Self::NOTES_CAPACITY][class]);
        held == 0 || held + item.weight() <= capacity || queue.closed
    }

    /// Whether [`push`](Self::push) would not have to wait.
    pub fn takes(&self, item: &Item) -> bool {
        self.has_room(&self.0.queue.lock(), item)
    }

    pub fn may_be_waited_for(&self) -> bool {
        self.0.cut_off.is_none()
    }

    /// Whether the rest of the trace is lost.
    pub fn has_failed(&self) -> bool {
        self.0.queue.lock().has_failed
    }

    /// Waits for room, and returns how long that took. A sink that nothing may wait for is cut off instead.
    pub fn push(&self, item: Item) -> Duration {
        let (mut queue, mut waited) = (self.0.queue.lock(), Duration::ZERO);
        // Several vCPUs may each have seen room for their piece.
        let is_promised = !self.may_be_waited_for() && Self::class(&item) == 0;
        if !is_promised && !self.has_room(&queue, &item) {
            let began = Instant::now();
            self.0.cut_off.iter().for_each(|cut_off| cut_off(Duration::ZERO));
            self.0.changed.wait_while(&mut queue, |queue| !self.has_room(queue, &item));
            waited = began.elapsed();
        }
        if !queue.closed {
            queue.weights[Self::class(&item)] += item.weight();
            queue.items.push_back(item);
            self.0.changed.notify_all();
        }
        waited
    }

    /// Waits until the notes so far have been written, unless the guest is not to wait that long.
    pub fn await_written(&self) {
        let is_behind = |queue: &mut Queue| self.0.is_prompt && queue.weights[1] > 0;
        self.0.changed.wait_while(&mut self.0.queue.lock(), is_behind);
    }

    pub fn hurry(&self) {
        self.0.cut_off.iter().for_each(|cut_off| cut_off(LAST_CHANCE));
        self.0.queue.lock().hurries = true;
        self.0.changed.notify_all();
    }

    /// Writes what is left, and says whether all was written. If so, the recording ends with `ending`.
    pub fn close(&self, ending: Ending) -> Result<(), Error> {
        self.0.queue.lock().closed = true;
        self.hurry();
        let Some(writer) = self.0.writer.lock().take() else { return Ok(()) };
        let (mut sink, written) =
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        close(&mut *sink, &self.0.path, written, ending)
    }

    /// After a failure the guest runs on, and the rest of its trace is lost.
    fn serve(
        &self,
        sink: &mut impl Sink,
        rate: Option<u64>,
        mut outcome: io::Result<()>,
    ) -> io::Result<()> {
        let mut has_gap = [false; 1 << u8::BITS];
        while let Some(item) = self.next() {
            outcome = outcome.and_then(|()| sink.write(&item));
            if let Item::Trace { cpu, tsc, bytes, account: Some(account) } = &item {
                let len = bytes.len() as u64;
                if outcome.is_err() {
                    if !std::mem::replace(&mut has_gap[usize::from(*cpu)], true) {
                        account.open_gap(
                            Cause::SinkTooSlow,
                            account.statement().balance.delivered,
                            *tsc,
                        );
                    }
                    account.widen_gap(len);
                }
                account.post(|balance| {
                    balance.buffered -= len;
                    *if outcome.is_ok() { &mut balance.delivered } else { &mut balance.lost } +=
                        len;
                });
            }
            let class = Self::class(&item);
            let mut queue = self.0.queue.lock();
            if outcome.is_err() && !std::mem::replace(&mut queue.has_failed, true) {
                (self.0.notify)();
            }
            if let Some(rate) = rate.filter(|_| class == 0 && outcome.is_ok()) {
                let pause = Duration::from_secs_f64(item.weight() as f64 / rate as f64);
                self.0.changed.wait_while_for(&mut queue, |queue| !queue.hurries, pause);
            }
            queue.weights[class] -= item.weight();
            self.0.changed.notify_all();
        }
        outcome.and_then(|()| sink.finish())
    }

    fn next(&self) -> Option<Item> {
        let mut queue = self.0.queue.lock();
        self.0.changed.wait_while(&mut queue, |it| it.items.is_empty() && !it.closed);
        queue.items.pop_front()
    }
}

/// Ends the recording at `path` as its writing went.
pub fn close(
    sink: &mut dyn Sink,
    path: &Path,
    written: io::Result<()>,
    ending: Ending,
) -> Result<(), Error> {
    match (sink.close(written.as_ref().map_or_else(Ending::failed, |()| ending)), written) {
        (Err(gone @ Error::Gone(_)), _) => Err(gone),
        (closed, written) => written.map_err(Error::file("write the recording", path)).and(closed),
    }
}
