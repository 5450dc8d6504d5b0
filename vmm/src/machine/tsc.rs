//! The host's time-stamp counter, on which the guest's is built.

#![allow(unsafe_code, reason = "RDTSC is an intrinsic")]

use std::thread;
use std::time::{Duration, Instant};

use flow::{Batch, Demand, Detail};
use x86::cpuid::Clock;

use super::instruction_clock::InstructionClock;

#[inline]
pub fn host() -> u64 {
    // SAFETY: every x86-64 processor has RDTSC, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// A vCPU's counter: the host's, or an instruction clock, plus an offset.
#[derive(Clone)]
pub struct GuestTsc {
    instructions: Option<InstructionClock>,
    offset: u64,
    adjust: u64,
}

impl GuestTsc {
    /// A counter that starts from 0 now.
    pub fn new(instructions: Option<InstructionClock>) -> Self {
        let offset = if instructions.is_some() { 0 } else { host().wrapping_neg() };
        Self { instructions, offset, adjust: 0 }
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.instructions
            .as_ref()
            .map_or_else(host, InstructionClock::now)
            .wrapping_add(self.offset)
    }

    /// The flow that the counter itself needs.
    #[inline]
    pub fn demand(&self) -> Demand {
        Demand::new(if self.instructions.is_some() { Detail::Branches } else { Detail::Off })
    }

    /// Advances an instruction clock over `batch`, and corrects the batch's time.
    #[inline]
    pub fn follow(&mut self, batch: &mut Batch<'_>) {
        if let Some(clock) = &mut self.instructions {
            clock.retire(batch.instructions());
            batch.tsc = self.now();
        }
    }

    /// Says that the vCPU is idle until [`wake`](Self::wake), or the time `alarm`.
    pub fn sleep(&mut self, alarm: Option<u64>) {
        let alarm = alarm.map_or(u64::MAX, |alarm| alarm.wrapping_sub(self.offset));
        self.instructions.iter_mut().for_each(|clock| clock.sleep(alarm));
    }

    pub fn wake(&mut self) {
        self.instructions.iter_mut().for_each(InstructionClock::wake);
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Makes up for a jump of the host's counter, which the guest does not see.
    pub fn shift(&mut self, ticks: u64) {
        self.offset = self.offset.wrapping_add(ticks);
    }

    pub fn set(&mut self, value: u64) {
        self.set_adjust(self.adjust.wrapping_add(value.wrapping_sub(self.now())));
    }

    /// IA32_TSC_ADJUST: the sum of all that the guest has added to the counter.
    pub fn adjust(&self) -> u64 {
        self.adjust
    }

    pub fn set_adjust(&mut self, value: u64) {
        self.offset = self.offset.wrapping_add(value.wrapping_sub(self.adjust));
        self.adjust = value;
    }
}

/// Measures the counter's rate while other work goes on, since few hosts state it.
pub struct Calibration {
    time: Instant,
    tsc: u64,
}

impl Calibration {
    /// A reading is good to some tens of nanoseconds, so this gives a few parts in a million.
    const MIN_SPAN: Duration = Duration::from_millis(10);

    pub fn start() -> Self {
        // Of several readings, the quickest is the one that nothing interrupted.
        let read = || {
            let (before, time, after) = (host(), Instant::now(), host());
            (after.wrapping_sub(before), Self { time, tsc: before.midpoint(after) })
        };
        let quicker =
            |best: (u64, Self), next: (u64, Self)| if next.0 < best.0 { next } else { best };
        std::iter::repeat_with(read).take(16).fold(read(), quicker).1
    }

    pub fn finish(&self) -> Clock {
        thread::sleep(Self::MIN_SPAN.saturating_sub(self.time.elapsed()));
        let end = Self::start();
        let ticks = end.tsc.wrapping_sub(self.tsc);
        Clock::from_tsc_hz((ticks as f64 / (end.time - self.time).as_secs_f64()) as u64)
    }
}
