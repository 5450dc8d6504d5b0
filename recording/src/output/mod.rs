//! Carries trace from the vCPUs to a sink, through a bounded queue and a writer thread.

mod per_cpu_files;
pub mod perf_data;
pub mod stream;

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flow::ledger::{Cause, LossRecorder};
use introspect::Task;
use parking_lot::{Condvar, Mutex};

pub use self::per_cpu_files::PerCpuFiles;
use crate::destination::Outcome;
use crate::sideband::dso::Contents;
use crate::sideband::event::{EventKind, SidebandEvent};
use crate::{Error, Notify, OnFull, VmInfo};

pub enum Item {
    /// Whole packets, which `account` already counts as buffered.
    Trace {
        cpu: u8,
        tsc: u64,
        bytes: Vec<u8>,
        account: Option<LossRecorder>,
    },
    /// Why the next trace of this vCPU holds an OVF.
    Gap {
        cpu: u8,
        tsc: u64,
        cause: Cause,
        bytes: u64,
    },
    Sideband(SidebandEvent),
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
    /// Whether it can stay in the queue until the trace after it comes, without which it is of no use.
    fn can_wait(&self) -> bool {
        let Self::Sideband(event) = self else { return false };
        match &event.kind {
            EventKind::Switch { .. } | EventKind::Comm { .. } | EventKind::Patch { .. } => true,
            // A file's contents count against a limit for as long as they are held.
            EventKind::Code { page, .. } => {
                page.file.as_ref().is_none_or(|it| matches!(it.0.contents, Contents::None))
            }
            _ => false,
        }
    }

    /// About how much memory it holds.
    fn memory_size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Trace { bytes, .. } => bytes.len(),
                Self::Sample(sample) => {
                    size_of::<Sample>() + sample.trace.len() + 8 * sample.call_chain.len()
                }
                Self::Sideband(event) => event.memory_size(),
                _ => 0,
            }
    }
}

/// Writes items out. The result must be readable wherever writing stops.
pub trait Sink: Send {
    fn write(&mut self, item: &Item) -> io::Result<()>;
    fn finish(&mut self) -> io::Result<()>;

    /// Moves the files into place. Unlike the other methods, it runs outside the sandboxed writer.
    fn close(&mut self, _ending: Outcome) -> Result<(), Error> {
        Ok(())
    }

    /// `Some` if the vCPUs must never block on this sink.
    fn abort_handle(&self) -> Option<AbortHandle> {
        None
    }
}

/// Makes a sink's writes fail after the given delay.
pub type AbortHandle = Box<dyn Fn(Duration) + Send + Sync>;

/// How long an abortable sink gets to write the end of a recording.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

// The classes of items, which have separate capacities. Samples count as trace.
const TRACE: usize = 0;
const SIDEBAND: usize = 1;

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// The memory held by each class of items, including the item being written.
    queued_bytes: [usize; 2],
    /// Set when the run is ending.
    ignores_rate: bool,
    closed: bool,
    has_failed: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    capacity: usize,
    abort_handle: Option<AbortHandle>,
    /// Whether a vCPU may be stalled until the sideband has been written.
    waits_for_sideband: bool,
    path: PathBuf,
    notify: Notify,
    writer: Mutex<Option<JoinHandle<WriterResult>>>,
}

type WriterResult = (Box<dyn Sink>, io::Result<()>);

/// Limits on the trace that is queued for a sink.
#[derive(Clone, Copy)]
pub struct Buffering {
    pub capacity: usize,
    /// The most bytes that are written in a second.
    pub rate: Option<u64>,
    pub on_full: OnFull,
}

/// The queue and its writer thread. Clones share them.
#[derive(Clone)]
pub struct Output(Arc<Shared>);

impl Output {
    /// The capacity for sideband, which does not depend on the trace buffer's size.
    const SIDEBAND_CAPACITY: usize = 64 << 20;
    /// So many items may wait in the queue while the writer sleeps.
    const MAX_UNANNOUNCED: usize = 1024;

    pub fn start(
        mut sink: impl Sink + 'static,
        path: &Path,
        Buffering { capacity, rate, on_full }: Buffering,
        vm: &VmInfo,
    ) -> Result<Self, Error> {
        let (queue, changed, writer) = Default::default();
        let (abort_handle, waits_for_sideband) =
            (sink.abort_handle(), on_full == OnFull::Stall && rate.is_none());
        let shared = Shared {
            queue,
            changed,
            capacity,
            abort_handle,
            waits_for_sideband,
            path: path.into(),
            notify: vm.notify.clone(),
            writer,
        };
        let output = Self(Arc::new(shared));
        let writer_output = output.clone();
        let (confine, directory) =
            (vm.confine.clone(), sink.abort_handle().is_none().then(|| path.to_owned()));
        let writer = thread::Builder::new().name("recording".into()).spawn(move || {
            let confined = confine(directory.as_deref());
            let written = writer_output.run_writer(&mut sink, rate, confined);
            (Box::new(sink) as Box<dyn Sink>, written)
        });
        *output.0.writer.lock() = Some(writer.map_err(Error::file("start a thread for", path))?);
        Ok(output)
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    fn class(item: &Item) -> usize {
        if matches!(item, Item::Trace { .. } | Item::Sample(_)) { TRACE } else { SIDEBAND }
    }

    fn has_room(&self, queue: &Queue, item: &Item) -> bool {
        let class = Self::class(item);
        let (held, capacity) =
            (queue.queued_bytes[class], [self.0.capacity, Self::SIDEBAND_CAPACITY][class]);
        held == 0 || held + item.memory_size() <= capacity || queue.closed
    }

    /// Whether [`push`](Self::push) would not have to wait.
    pub fn has_room_for(&self, item: &Item) -> bool {
        self.has_room(&self.0.queue.lock(), item)
    }

    pub fn may_block(&self) -> bool {
        self.0.abort_handle.is_none()
    }

    /// Whether a write has failed, so that all further trace is lost.
    pub fn has_failed(&self) -> bool {
        self.0.queue.lock().has_failed
    }

    /// Queues an item, and returns how long it waited for room. An abortable sink is aborted rather
    /// than waited for.
    pub fn push(&self, item: Item) -> Duration {
        let (mut queue, mut waited) = (self.0.queue.lock(), Duration::ZERO);
        // Several vCPUs may each have seen room for a chunk, and none of them may block.
        let may_overfill = !self.may_block() && Self::class(&item) == TRACE;
        if !may_overfill && !self.has_room(&queue, &item) {
            let start = Instant::now();
            self.0.abort_handle.iter().for_each(|abort_handle| abort_handle(Duration::ZERO));
            self.0.changed.wait_while(&mut queue, |queue| !self.has_room(queue, &item));
            waited = start.elapsed();
        }
        if !queue.closed {
            queue.queued_bytes[Self::class(&item)] += item.memory_size();
            // A wake-up costs the vCPU more than most sideband does.
            if !item.can_wait() || queue.items.len() >= Self::MAX_UNANNOUNCED {
                self.0.changed.notify_all();
            }
            queue.items.push_back(item);
        }
        waited
    }

    /// Waits until the queued sideband has been written, if the options allow stalls.
    pub fn wait_for_sideband(&self) {
        let is_behind =
            |queue: &mut Queue| self.0.waits_for_sideband && queue.queued_bytes[SIDEBAND] > 0;
        self.0.changed.notify_all();
        self.0.changed.wait_while(&mut self.0.queue.lock(), is_behind);
    }

    /// Stops throttling, and starts an abortable sink's final timeout.
    pub fn lift_rate_limit(&self) {
        self.0.abort_handle.iter().for_each(|abort_handle| abort_handle(FINAL_FLUSH_TIMEOUT));
        self.0.queue.lock().ignores_rate = true;
        self.0.changed.notify_all();
    }

    /// Drains the queue, and ends the recording: with `outcome`, or as partial if a write failed.
    pub fn close(&self, outcome: Outcome) -> Result<(), Error> {
        self.0.queue.lock().closed = true;
        self.lift_rate_limit();
        let Some(writer) = self.0.writer.lock().take() else { return Ok(()) };
        let (mut sink, written) =
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        close(&mut *sink, &self.0.path, written, outcome)
    }

    /// The writer thread. After a failure it counts the remaining trace as lost, and the guest runs
    /// on.
    fn run_writer(
        &self,
        sink: &mut impl Sink,
        rate: Option<u64>,
        mut result: io::Result<()>,
    ) -> io::Result<()> {
        let mut has_gap = [false; 1 << u8::BITS];
        while let Some(item) = self.next() {
            result = result.and_then(|()| sink.write(&item));
            if let Item::Trace { cpu, tsc, bytes, account: Some(account) } = &item {
                let len = bytes.len() as u64;
                if result.is_err() {
                    if !std::mem::replace(&mut has_gap[usize::from(*cpu)], true) {
                        account.open_gap(
                            Cause::SinkTooSlow,
                            account.stats().balance.delivered,
                            *tsc,
                        );
                    }
                    account.widen_gap(len);
                }
                account.update_bytes(|balance| {
                    balance.buffered -= len;
                    *if result.is_ok() { &mut balance.delivered } else { &mut balance.lost } += len;
                });
            }
            let class = Self::class(&item);
            let mut queue = self.0.queue.lock();
            if result.is_err() && !std::mem::replace(&mut queue.has_failed, true) {
                (self.0.notify)();
            }
            if let Some(rate) = rate.filter(|_| class == TRACE && result.is_ok()) {
                let pause = Duration::from_secs_f64(item.memory_size() as f64 / rate as f64);
                self.0.changed.wait_while_for(&mut queue, |queue| !queue.ignores_rate, pause);
            }
            queue.queued_bytes[class] -= item.memory_size();
            self.0.changed.notify_all();
        }
        result.and_then(|()| sink.finish())
    }

    fn next(&self) -> Option<Item> {
        let mut queue = self.0.queue.lock();
        self.0.changed.wait_while(&mut queue, |it| it.items.is_empty() && !it.closed);
        queue.items.pop_front()
    }
}

/// Ends the recording at `path`: with `outcome`, or as partial if writing it failed.
pub fn close(
    sink: &mut dyn Sink,
    path: &Path,
    written: io::Result<()>,
    outcome: Outcome,
) -> Result<(), Error> {
    match (sink.close(written.as_ref().map_or_else(Outcome::failed, |()| outcome)), written) {
        (Err(gone @ Error::Gone(_)), _) => Err(gone),
        (closed, written) => written.map_err(Error::file("write the recording", path)).and(closed),
    }
}
