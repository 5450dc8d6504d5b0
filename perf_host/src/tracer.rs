//! An event that writes a trace to an AUX ring.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::{Error, Event, PAGE_SIZE, Rings, Target};

/// The kernel adds a record each time that the thread leaves a CPU. This holds two thousand.
const DATA_PAGES: usize = 16;

/// Trace is copied out so many bytes at a time, which stay in the cache for their reader.
const MAX_PIECE: u64 = 16 << 10;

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

/// The mode and the size of a tracer's ring.
#[derive(Clone, Copy, Debug)]
pub struct TraceOptions {
    /// What happens when it is full.
    pub mode: Mode,
    /// Its size in bytes, which is rounded down to a power of two.
    pub size: usize,
    /// It shrinks as far as this to fit the locked-memory limit.
    pub min_size: usize,
}

impl Default for TraceOptions {
    fn default() -> Self {
        Self { mode: Mode::Stream { watermark: 64 << 10 }, size: 4 << 20, min_size: 128 << 10 }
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
pub enum Chunk<'a> {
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
    /// How far the AUX ring has been read. The kernel's tail trails this.
    position: u64,
}

impl Tracer {
    /// A tracer that is not yet enabled.
    pub fn open(
        target: Target,
        TraceOptions { mode, size, min_size }: TraceOptions,
    ) -> Result<Self, Error> {
        let event = target.open(|attr| {
            if let Mode::Stream { watermark } = mode {
                attr.aux_watermark = watermark;
            }
        })?;
        let mut rings = Rings::map(&event, DATA_PAGES)
            .map_err(|error| Error::mapping(error, (1 + DATA_PAGES) * PAGE_SIZE))?;
        let mut size = 1 << size.max(PAGE_SIZE).ilog2();
        while let Err(error) = rings.map_aux(&event, size / PAGE_SIZE, mode == Mode::Overwrite) {
            let is_too_large = matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM));
            if !is_too_large || size / 2 < min_size.max(PAGE_SIZE) {
                return Err(Error::mapping(error, size));
            }
            size /= 2;
        }
        Ok(Self { rings, event, mode, enabled: false, position: 0 })
    }

    /// The size that the ring got.
    pub fn size(&self) -> usize {
        self.rings.aux_size()
    }

    /// Has each wake-up send `signal` to the calling thread too. Kernels before 6.10 send none.
    pub fn signal_this_thread(&self, signal: i32) -> Result<(), Error> {
        self.event
            .signal_this_thread(signal)
            .map_err(|error| Error::refused("have a perf event signal", error))
    }

    /// Starts tracing.
    pub fn enable(&mut self) -> Result<(), Error> {
        self.enabled = true;
        self.switch(true)
    }

    /// Stops tracing. The whole trace is then in the ring; before, only that up to the last wake-up.
    pub fn disable(&mut self) -> Result<(), Error> {
        self.enabled = false;
        self.switch(false)
    }

    /// Whether the kernel has reported anything since the last drain. It takes no system call.
    #[inline]
    pub fn has_records(&self) -> bool {
        self.rings.has_records()
    }

    /// Waits for a wake-up, and says whether one came in time.
    pub fn wait(&self, limit: Duration) -> bool {
        self.event.wait(limit)
    }

    /// Gives `read` the new trace and its gaps in order, and resumes tracing if the kernel stopped it.
    /// Of an overwritten ring it gives only the gaps.
    pub fn drain(&mut self, mut read: impl FnMut(Chunk<'_>)) -> Result<(), Error> {
        let mut was_stopped = false;
        while let Some(record) = self.rings.take_record() {
            let mut losses = [record.lost().map(Loss::Records), None];
            if let Some(aux) = record.aux() {
                let is_stream = !aux.is_overwrite();
                if is_stream {
                    self.read_up_to(aux.end(), &mut read);
                }
                let is_full =
                    aux.is_truncated() || is_stream && self.rings.is_aux_full_at(aux.end());
                losses =
                    [is_full.then_some(Loss::Truncated), aux.is_partial().then_some(Loss::Partial)];
            }
            was_stopped |= losses[0].is_some();
            losses.into_iter().flatten().for_each(|loss| read(Chunk::Loss(loss)));
        }
        // The record for the last bytes may have found no room.
        if !self.enabled && self.mode != Mode::Overwrite {
            self.read_up_to(self.rings.aux_head(), &mut read);
        }
        // With a tail inside a page, Linux's PT driver can put its STOP behind the head, and overwrite
        // unread trace without reporting that.
        self.rings.set_aux_tail(self.position - self.position % PAGE_SIZE as u64);
        if was_stopped && self.enabled {
            // The kernel disables it a little after it has written the record.
            self.switch(false)?;
            self.switch(true)?;
        }
        Ok(())
    }

    /// The whole of an overwritten ring, oldest byte first. Zeros fill what was never written.
    pub fn snapshot(&mut self) -> Result<Vec<u8>, Error> {
        self.switch(false)?;
        let bytes = self.rings.read_aux(self.rings.aux_head(), self.size());
        self.switch(self.enabled).map(|()| bytes)
    }

    fn switch(&self, enabled: bool) -> Result<(), Error> {
        self.event.set_enabled(enabled).map_err(Error::switching)
    }

    /// Gives `read` the unread trace before `end`, unless that lies outside what the kernel has published.
    fn read_up_to(&mut self, end: u64, read: &mut impl FnMut(Chunk<'_>)) {
        let published = self.rings.aux_head().wrapping_sub(self.position).min(self.size() as u64);
        if end.wrapping_sub(self.position) > published {
            return;
        }
        while self.position != end {
            let len = end.wrapping_sub(self.position).min(MAX_PIECE);
            read(Chunk::Trace(&self.rings.read_aux(self.position, len as usize)));
            self.position = self.position.wrapping_add(len);
        }
    }
}

impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
