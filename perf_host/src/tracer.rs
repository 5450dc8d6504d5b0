//! An event that writes a trace to an AUX ring.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::event::Event;
use crate::record::Record;
use crate::rings::Rings;
use crate::{Error, Target};

/// The kernel adds a record each time that the thread leaves a CPU. This holds two thousand.
const DATA_PAGES: usize = 16;

/// What happens when the ring is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Tracing stops until [`Tracer::drain`]. The reader is woken after each `watermark` bytes.
    Stream {
        /// In bytes.
        watermark: u32,
    },
    /// The oldest trace is overwritten. [`Tracer::snapshot`] gives the rest.
    Overwrite,
}

/// The shape of a tracer's ring.
#[derive(Clone, Copy, Debug)]
pub struct TraceOptions {
    /// What happens when it is full.
    pub mode: Mode,
    /// Its size in bytes, which is rounded down to a power of two.
    pub size: usize,
    /// It shrinks as far as this to fit the locked-memory limit.
    pub least_size: usize,
}

impl Default for TraceOptions {
    fn default() -> Self {
        Self { mode: Mode::Stream { watermark: 64 << 10 }, size: 4 << 20, least_size: 128 << 10 }
    }
}

/// Why a trace has a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The ring was full.
    Truncated,
    /// The PMU was unavailable for a while, as it is under VMX on some processors.
    Partial,
    /// So many of the kernel's records were lost, any of which may have told of a gap.
    Records(u64),
}

/// The next part of a trace.
#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    /// Bytes, which may begin and end inside a packet.
    Trace(&'a [u8]),
    /// A gap.
    Loss(Loss),
}

/// A trace of one thread. As a file, it becomes readable at the watermark and at a truncation.
#[derive(Debug)]
pub struct Tracer {
    rings: Rings,
    event: Event,
    mode: Mode,
    enabled: bool,
}

impl Tracer {
    /// A tracer that is not yet enabled.
    pub fn open(
        target: Target,
        TraceOptions { mode, size, least_size }: TraceOptions,
    ) -> Result<Self, Error> {
        let event = target.open(|attr| {
            if let Mode::Stream { watermark } = mode {
                attr.aux_watermark = watermark;
            }
        })?;
        let mut rings = Rings::map(&event, DATA_PAGES)?;
        rings.map_aux(&event, least_size, size, mode != Mode::Overwrite)?;
        Ok(Self { rings, event, mode, enabled: false })
    }

    /// The size that the ring got.
    pub fn size(&self) -> usize {
        self.rings.aux_size()
    }

    /// Has each wake-up send `signal` to the calling thread too. Kernels before 6.10 send none.
    pub fn signal_this_thread(&self, signal: i32) -> Result<(), Error> {
        self.event.signal_this_thread(signal)
    }

    /// Starts tracing.
    pub fn enable(&mut self) -> Result<(), Error> {
        self.enabled = true;
        self.event.set_enabled(true)
    }

    /// Stops tracing. The whole trace is then in the ring; before, only that up to the last wake-up.
    pub fn disable(&mut self) -> Result<(), Error> {
        self.enabled = false;
        self.event.set_enabled(false)
    }

    /// Whether the kernel has reported anything since the last drain. It takes no system call.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.rings.has_records()
    }

    /// Waits for a wake-up, and says whether one came in time.
    pub fn wait(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).ok();
        poll(&mut [PollFd::new(&self.event, PollFlags::IN)], limit.as_ref()) == Ok(1)
    }

    /// Gives `read` the new trace and its gaps in order, and resumes tracing if the kernel stopped it.
    /// Of an overwritten ring it gives only the gaps.
    pub fn drain(&mut self, mut read: impl FnMut(Piece<'_>)) -> Result<(), Error> {
        let mut was_stopped = false;
        while let Some(record) = self.rings.take_record() {
            let (end, losses) = match record {
                Record::Aux { end, truncated, partial, overwrite } => {
                    let end = (!overwrite).then_some(end);
                    // A full ring disables its event, whether or not the driver has marked the record.
                    let is_full =
                        truncated || end.is_some_and(|end| self.rings.is_aux_full_at(end));
                    (end, [is_full.then_some(Loss::Truncated), partial.then_some(Loss::Partial)])
                }
                Record::Lost(count) => (None, [Some(Loss::Records(count)), None]),
                Record::Sample | Record::Other => continue,
            };
            end.into_iter()
                .for_each(|end| self.rings.take_aux(end, |bytes| read(Piece::Trace(bytes))));
            was_stopped |= losses[0].is_some();
            losses.into_iter().flatten().for_each(|loss| read(Piece::Loss(loss)));
        }
        // The record for the last bytes may have found no room.
        if !self.enabled && self.mode != Mode::Overwrite {
            self.rings.take_aux(self.rings.aux_head(), |bytes| read(Piece::Trace(bytes)));
        }
        self.rings.free_aux();
        if was_stopped && self.enabled {
            // The kernel disables it a little after it has written the record.
            self.event.set_enabled(false)?;
            self.event.set_enabled(true)?;
        }
        Ok(())
    }

    /// The whole of an overwritten ring, oldest byte first. Zeros fill what was never written.
    pub fn snapshot(&mut self) -> Result<Vec<u8>, Error> {
        let bytes = self.rings.copy_aux(&self.event)?;
        self.event.set_enabled(self.enabled).map(|()| bytes)
    }
}

impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
