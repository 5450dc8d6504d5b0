//! Slows the traced code while its ring is nearly full, so that the guest's reader catches up.
//! Hardware has no such thing.
//!
//! The ring's last quarter before its STOP is the *reserve*. It is written in steps, and each is
//! followed by a longer pause than the last. Since every pause is followed by a step, a reader that
//! is itself traced still runs, and without a reader the output reaches its STOP in a bounded time.
//!
//! A driver moves the STOP only while tracing is off. So within the reserve, the PMI of the entry with
//! STOP comes early, and again and again.

use std::time::Duration;

/// perf's smallest default. Less is no use: one slice or one interrupt could fill the reserve.
const MIN_RING: u64 = 128 << 10;
const STEPS: u64 = 1024;
const MIN_STEP: u64 = 256;
/// Pauses grow with the square of the depth, so all the steps take a third of this each: 4 s.
const LONGEST_PAUSE: Duration = Duration::from_millis(12);
/// The kernel's pauses are so many times shorter, since a reader does its work there. A program that
/// makes trace in system calls has its full pause on the way back.
const KERNEL_DISCOUNT: u32 = 8;
/// In a whole reserve. When the kernel is traced, each one uses some of it up.
const EARLY_PMIS: u64 = 32;

/// What a walk along the ToPA tables has found, from the position of the next byte on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ring {
    /// The bytes in all its regions, or in as many as were walked.
    pub size: u64,
    /// The bytes that fit before the first STOP, if that entry has INT too.
    pub room: Option<u64>,
    /// The walk ended before it came round.
    pub has_more: bool,
}

/// The state for one stretch with TraceEn set. Positions count the bytes that the unit has written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backpressure {
    /// The position of the STOP, and the size of the reserve.
    stop: Option<(u64, u64)>,
    /// Where the tables are to be walked again, because the STOP may lie beyond the last walk.
    walk_at: u64,
    /// Where the driver last had a chance to move the STOP.
    last_driver_update: u64,
    /// Where the last pause ended, and the last one in user mode.
    last_pause: u64,
    last_user_pause: u64,
    pub in_user_mode: bool,
}

impl Backpressure {
    pub const NONE: Self = Self {
        stop: None,
        walk_at: u64::MAX,
        last_driver_update: 0,
        last_pause: 0,
        last_user_pause: 0,
        in_user_mode: false,
    };

    /// Takes a walk that was made at `position`.
    pub fn follow(&mut self, ring: Ring, position: u64) {
        let room = ring.room.filter(|_| ring.size >= MIN_RING);
        self.stop = room.map(|room| (position + room, ring.size / 4));
        let is_unknown = ring.has_more && ring.room.is_none();
        self.walk_at = if is_unknown { position + ring.size / 2 } else { u64::MAX };
        self.last_driver_update = position;
    }

    pub fn needs_walk(&self, position: u64) -> bool {
        position >= self.walk_at
    }

    /// Whether output goes to a ring that somebody is expected to empty.
    pub fn has_reader(&self) -> bool {
        self.stop.is_some() || self.walk_at != u64::MAX
    }

    /// The bytes that fit before the next pause is due.
    #[inline]
    pub fn room(&self, position: u64) -> u64 {
        self.stop.map_or(u64::MAX, |(stop, reserve)| {
            let last = if self.in_user_mode { self.last_user_pause } else { self.last_pause };
            let next_step = last + (reserve / STEPS).max(MIN_STEP);
            next_step.max(stop.saturating_sub(reserve)).saturating_sub(position)
        })
    }

    /// The pause that is due.
    #[inline]
    pub fn pause(&self, position: u64) -> Option<Duration> {
        let (stop, reserve) = self.stop.filter(|_| self.room(position) == 0)?;
        let depth = 1.0 - stop.saturating_sub(position).min(reserve) as f64 / reserve as f64;
        let pause = LONGEST_PAUSE.mul_f64(depth * depth);
        Some(if self.in_user_mode { pause } else { pause / KERNEL_DISCOUNT })
    }

    /// Ends a pause, and says whether an early PMI is due.
    pub fn resume(&mut self, position: u64) -> bool {
        self.last_pause = position;
        if self.in_user_mode {
            self.last_user_pause = position;
        }
        let is_due = self.stop.is_some_and(|(stop, reserve)| {
            stop.saturating_sub(position) <= reserve
                && position - self.last_driver_update >= reserve / EARLY_PMIS
        });
        if is_due {
            self.last_driver_update = position;
        }
        is_due
    }
}
