//! A PT event with its rings, read as perf reads them. It checks the kernel's bookkeeping as it goes.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use perf_event_open_sys::bindings::{self as sys, perf_event_attr, perf_event_mmap_page as Page};

use crate::decode::{Decoded, Hole};
use crate::event::{Event, Mapping, Record, Scope, attribute};
use crate::outcome::{Doing, Outcome, require};
use crate::system::PAGE;
use crate::workload::count;
use crate::{evidence, unit};

/// How a trace is set up.
#[derive(Clone, Copy)]
pub struct Shape {
    pub config: u64,
    pub scope: Scope,
    pub kernel: bool,
    pub user: bool,
    /// The sizes of the AUX ring and of the data ring.
    pub pages: usize,
    pub data_pages: usize,
    pub overwrite: bool,
    pub watermark: Option<u32>,
    /// The reader gives room back in multiples of so many bytes.
    pub freeing_unit: u64,
    /// Sets whatever else the attribute needs.
    pub tune: fn(&mut perf_event_attr),
}

impl Shape {
    /// This thread's user code, streamed into a ring that most tests do not fill.
    pub const USER: Self = Self {
        config: 0,
        scope: Scope::THIS_THREAD,
        kernel: false,
        user: true,
        pages: 64,
        data_pages: 16,
        overwrite: false,
        watermark: None,
        freeing_unit: 1,
        tune: |_| {},
    };

    pub const fn with_config(config: u64) -> Self {
        Self { config, ..Self::USER }
    }

    pub const fn snapshot(pages: usize) -> Self {
        Self { pages, overwrite: true, ..Self::USER }
    }

    /// A ring that may fill at any time. Unless whole pages are freed, the driver can then put its
    /// STOP behind the head, and overwrite what is unread.
    pub const fn overrun(pages: usize) -> Self {
        Self { pages, freeing_unit: PAGE as u64, ..Self::USER }
    }

    fn attribute(&self, pmu: u32) -> perf_event_attr {
        let mut attr = attribute(pmu, self.config, 1);
        attr.set_disabled(1);
        attr.set_exclude_kernel((!self.kernel).into());
        attr.set_exclude_user((!self.user).into());
        // As perf has it. With the kernel's default, a half, the unit meets STOP however quick the reader is.
        let usual = if self.overwrite { 0 } else { (self.pages * PAGE / 4) as u32 };
        attr.aux_watermark = self.watermark.unwrap_or(usual);
        (self.tune)(&mut attr);
        attr
    }

    /// The event alone, or the kernel's refusal.
    pub fn try_event(&self) -> Outcome<io::Result<Event>> {
        Ok(Event::open(self.attribute(unit::pmu()?), self.scope, None))
    }

    pub fn event(&self) -> Outcome<Event> {
        self.try_event()?.doing(format_args!("open a PT event with config {:#x}", self.config))
    }

    /// The data ring and the AUX ring of `event`.
    pub fn map(&self, event: &Event) -> io::Result<(Mapping, Mapping)> {
        let base = event.map(0, (1 + self.data_pages) * PAGE, true)?;
        base.word(offset_of!(Page, aux_offset)).store(base.len as u64, SeqCst);
        base.word(offset_of!(Page, aux_size)).store((self.pages * PAGE) as u64, SeqCst);
        let aux = event.map(base.len, self.pages * PAGE, !self.overwrite)?;
        Ok((base, aux))
    }

    pub fn open(self) -> Outcome<Tracer> {
        let event = self.event()?;
        let (base, aux) = self.map(&event).doing(format_args!("map {} AUX pages", self.pages))?;
        let (attr, pieces) = (self.attribute(unit::pmu()?), vec![Vec::new()]);
        let (records, position, truncations, is_stopped) = Default::default();
        Ok(Tracer {
            aux,
            base,
            event,
            shape: self,
            attr,
            pieces,
            records,
            position,
            truncations,
            is_stopped,
        })
    }

    /// Opens a tracer, and traces `work`.
    pub fn trace(self, work: impl FnOnce()) -> Outcome<Tracer> {
        let mut tracer = self.open()?;
        tracer.during(|_| {
            work();
            Ok(())
        })?;
        Ok(tracer)
    }
}

pub struct Tracer {
    aux: Mapping,
    base: Mapping,
    pub event: Event,
    shape: Shape,
    attr: perf_event_attr,
    /// The trace, cut wherever the kernel has said that it stopped for want of room.
    pub pieces: Vec<Vec<u8>>,
    pub records: Vec<Record>,
    /// How many bytes have been delivered.
    pub position: u64,
    pub truncations: usize,
    is_stopped: bool,
}

impl Tracer {
    pub fn enable(&mut self) -> Outcome {
        self.is_stopped = false;
        self.event.set_enabled(true).doing("enable the event")
    }

    /// Traces `work`, and collects the trace.
    pub fn during<T>(&mut self, work: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        self.enable()?;
        let result = work(self);
        self.event.set_enabled(false).doing("disable the event")?;
        self.collect()?;
        let head = self.header(offset_of!(Page, aux_head));
        if self.shape.overwrite {
            self.pieces = vec![self.aux.copy(0, head, self.aux.len)];
        } else {
            require!(
                head == self.position,
                "aux_head is {head}, but AUX records reach {}",
                self.position
            );
        }
        result
    }

    pub fn count(&mut self, numbers: Range<u32>) -> Outcome {
        self.during(|_| {
            count(numbers);
            Ok(())
        })
    }

    /// Counts, and reads the rings after each `chunk` numbers. Gives how often it was woken.
    pub fn stream(&mut self, numbers: Range<u32>, chunk: u32) -> Outcome<usize> {
        self.during(|tracer| {
            let mut wake_ups = 0;
            for from in numbers.clone().step_by(chunk as usize) {
                count(from..numbers.end.min(from + chunk));
                wake_ups += usize::from(tracer.event.has_woken());
                tracer.collect()?;
                if tracer.is_stopped {
                    tracer.event.set_enabled(false).doing("disable the event")?;
                    tracer.collect()?;
                    tracer.enable()?;
                }
            }
            Ok(wake_ups)
        })
    }

    fn header(&self, offset: usize) -> u64 {
        self.base.word(offset).load(SeqCst)
    }

    pub fn collect(&mut self) -> Outcome {
        let (mut tail, freed) = (self.header(offset_of!(Page, data_tail)), self.freed());
        while tail != self.header(offset_of!(Page, data_head)) {
            let header = self.base.copy(PAGE, tail, 8);
            let size = u16::from_le_bytes([header[6], header[7]]).into();
            require!(size >= 8, "a record has {size} bytes");
            let record = Record(self.base.copy(PAGE, tail, size));
            require!(
                record.kind() != sys::PERF_RECORD_LOST,
                "records were lost from a ring with room"
            );
            if record.kind() == sys::PERF_RECORD_AUX {
                self.take_stretch(&record, freed)?;
            }
            self.records.push(record);
            tail += size as u64;
        }
        self.base.word(offset_of!(Page, data_tail)).store(tail, SeqCst);
        if !self.shape.overwrite {
            self.base.word(offset_of!(Page, aux_tail)).store(self.freed(), SeqCst);
        }
        Ok(())
    }

    fn freed(&self) -> u64 {
        self.position - self.position % self.shape.freeing_unit
    }

    /// Everything before `freed` has been given back to the kernel.
    fn take_stretch(&mut self, record: &Record, freed: u64) -> Outcome {
        let [offset, size, flags] = [0, 1, 2].map(|index| record.word(index));
        let has = |flag: u32| flags & u64::from(flag) != 0;
        require!(
            has(sys::PERF_AUX_FLAG_OVERWRITE) == self.shape.overwrite,
            "an AUX record has flags {flags:#x}"
        );
        require!(!has(sys::PERF_AUX_FLAG_PARTIAL), "an AUX record is marked PARTIAL");
        self.truncations += usize::from(has(sys::PERF_AUX_FLAG_TRUNCATED));
        if self.shape.overwrite {
            return Ok(());
        }
        require!(
            offset == self.position,
            "an AUX record starts at {offset}, and the last ended at {}",
            self.position
        );
        self.position = offset.saturating_add(size);
        let unread = self.position - freed;
        require!(
            unread <= self.aux.len as u64,
            "{unread} unread bytes are reported in a ring of {}",
            self.aux.len
        );
        let bytes = self.aux.copy(0, offset, size as usize);
        self.pieces.last_mut().into_iter().for_each(|piece| piece.extend(&bytes));
        // A full ring stops its event, flag or no flag, and the kernel keeps one byte spare.
        if has(sys::PERF_AUX_FLAG_TRUNCATED) || unread + 1 >= self.aux.len as u64 {
            self.pieces.push(Vec::new());
            self.is_stopped = true;
        }
        Ok(())
    }

    pub fn records_of(&self, kind: u32) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(move |record| record.kind() == kind)
    }

    /// The time in perf's records that a TSC stands for.
    pub fn perf_time(&self, tsc: u64) -> Outcome<u64> {
        const HAS_TIME_ZERO: u64 = 1 << 4;
        let capabilities = self.header(offset_of!(Page, __bindgen_anon_1));
        require!(capabilities & HAS_TIME_ZERO != 0, "cap_user_time_zero is clear");
        let factors = self.header(offset_of!(Page, pmc_width));
        let scaled = (u128::from(tsc) * u128::from(factors >> 32)) >> (factors >> 16) as u16;
        Ok(self.header(offset_of!(Page, time_zero)).wrapping_add(scaled as u64))
    }

    /// Fails the test if the trace does not fit the code.
    pub fn decode(&self) -> Outcome<Decoded> {
        Decoded::new(&self.pieces, self.shape.config, crate::workload::counting()).without_faults()
    }

    /// Requires exactly these numbers in the trace, and no loss.
    pub fn holds(&self, numbers: Range<u32>) -> Outcome<Decoded> {
        require!(self.truncations == 0, "trace was lost from a ring with room");
        self.decode()?.holding(numbers)
    }

    /// Requires these numbers, but for holes where the kernel or the trace owns up to loss.
    pub fn accounts_for(&self, numbers: Range<u32>) -> Outcome<Decoded> {
        let decoded = self.decode()?;
        for Hole { numbers, is_reported } in decoded.holes(numbers)? {
            require!(is_reported, "the trace lacks {numbers:?}, and no loss is reported there");
        }
        Ok(decoded)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        evidence::save(&self.attr, &self.records, &self.pieces);
    }
}
