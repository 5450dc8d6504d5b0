//! The branch log, which is also the budget: a slice ends when its part of the log is full.

use pt::flow::{Batch, Branch, Demand, Event, Kind, Outcomes, Place};
use x86::CodeSize;

use crate::host::frame::LOG_RECORDS;
use crate::vcpu::Core;

const RECORD_SIZE: i64 = size_of::<Branch>() as i64;

/// Slices do not shrink below this, however little room a sink has.
const MIN_RECORDS: u64 = 8;

/// The stretch of execution between two chances for a signal.
#[derive(Default)]
pub struct Slice {
    first_record: usize,
    traced: bool,
    /// The bus may have a new signal.
    pub poll_due: bool,
    /// An interrupt may be waiting for RFLAGS.IF.
    pub awaits_window: bool,
    /// The PAUSE instructions since the thread last offered its core to others.
    pub pauses: u32,
}

impl Core<'_> {
    /// Empties the log, and sizes the next slice by what the sinks want now.
    pub fn start_slice(&mut self) {
        let demand = self.bus.demand();
        let records = match demand.room() {
            None => LOG_RECORDS,
            // A record seldom makes more trace than its own size.
            Some(room) => {
                (room / RECORD_SIZE as u64).clamp(MIN_RECORDS, LOG_RECORDS as u64) as usize
            }
        };
        self.slice.first_record = LOG_RECORDS - records;
        self.slice.traced = demand != Demand::Off;
        self.slice.poll_due = true;
        self.arena.log_position = -(records as i64) * RECORD_SIZE;
    }

    pub fn end_slice(&mut self) {
        if self.slice.traced {
            self.report(Event::At(self.linear_ip()));
        } else {
            self.start_slice();
        }
    }

    /// Delivers the log and then `end`, if anyone traces.
    #[inline]
    pub fn report(&mut self, end: Event) {
        if self.slice.traced {
            if self.bus.demand() != Demand::Off {
                let branches = &self.arena.log[self.slice.first_record..self.next_record()];
                self.bus.flow(Batch { branches, end, tsc: self.bus.tsc() });
            }
            self.start_slice();
        }
    }

    #[inline]
    pub fn log_is_full(&self) -> bool {
        self.arena.log_position >= 0
    }

    #[inline]
    pub fn log(&mut self, outcomes: Outcomes, kind: Kind, address: u64, instructions: u8) {
        let index = self.next_record();
        self.arena.log[index] =
            Branch::new(outcomes, kind, address).with_instructions(instructions);
        self.arena.log_position += RECORD_SIZE;
    }

    fn next_record(&self) -> usize {
        (LOG_RECORDS as i64 + self.arena.log_position / RECORD_SIZE) as usize
    }

    /// The linear address of `offset` in the code segment.
    #[inline]
    pub fn code_address(&self, offset: u64) -> u64 {
        match self.state.code_size() {
            CodeSize::Bits64 => offset,
            _ => self.state.cs.base.wrapping_add(offset) & 0xFFFF_FFFF,
        }
    }

    #[inline]
    pub fn linear_ip(&self) -> u64 {
        self.code_address(self.state.rip)
    }

    pub fn place(&self) -> Place {
        let state = &self.state;
        Place {
            ip: self.linear_ip(),
            cpl: state.cpl(),
            code_size: state.code_size(),
            cr3: state.cr3,
        }
    }
}
