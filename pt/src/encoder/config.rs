//! What an encoder traces, and with which packets.

use flow::{Detail, TraceContext};

use super::Clock;

/// What to trace, and with which packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Trace privilege level 0.
    pub kernel: bool,
    /// Trace the other privilege levels.
    pub user: bool,
    /// Trace only the address space with this CR3. Bits 4:0 are not compared.
    pub cr3: Option<u64>,
    /// Trace only some addresses, or stop at some.
    pub ranges: Ranges,
    /// Report a branch out of a range with its own packet, then a FUP and a TIP.PGD. Hardware writes
    /// only the TIP.PGD, so its decoders must be told the ranges.
    pub explicit_range_exits: bool,
    /// Write TNT, TIP, FUP and MODE packets.
    pub branches: bool,
    /// Leave the TNT packets out of those.
    pub omit_tnt: bool,
    /// Write a return to the newest call as one taken bit.
    pub compress_returns: bool,
    /// Addresses include the base of the code segment.
    pub linear_addresses: bool,
    /// Write a PTW packet for each PTWRITE.
    pub ptwrite: bool,
    /// Follow it with a FUP.
    pub fup_on_ptwrite: bool,
    /// Write TSC packets.
    pub tsc: bool,
    /// Write MTC packets, with a period of two to this power, at most 15, in crystal ticks.
    pub mtc_frequency: Option<u8>,
    /// Write CYC packets, each for at least this many cycles.
    pub cyc_threshold: Option<u16>,
    /// The bytes after which a PSB+ is due.
    pub psb_period: usize,
    /// The clocks.
    pub clock: Clock,
}

impl Config {
    /// All branches everywhere, compressed, with no time and the shortest PSB period of hardware.
    pub const fn new(clock: Clock) -> Self {
        Self {
            kernel: true,
            user: true,
            cr3: None,
            ranges: Ranges([None; Ranges::CAPACITY]),
            explicit_range_exits: false,
            branches: true,
            omit_tnt: false,
            compress_returns: true,
            linear_addresses: true,
            ptwrite: false,
            fup_on_ptwrite: false,
            tsc: false,
            mtc_frequency: None,
            cyc_threshold: None,
            psb_period: 2048,
            clock,
        }
    }

    /// The flow that such an encoder needs.
    pub fn detail(&self) -> Detail {
        if self.ranges.0.iter().any(Option::is_some) { Detail::Targets } else { Detail::Branches }
    }

    /// Whether the privilege level and the address space are traced: the SDM's ContextEn.
    #[inline]
    pub fn traces(&self, context: &TraceContext) -> bool {
        (if context.cpl == 0 { self.kernel } else { self.user })
            && self.cr3.is_none_or(|cr3| (cr3 ^ context.cr3) >> 5 == 0)
    }
}

/// An address range that filters the trace or stops it. Only taken branches and events enter or leave them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    /// The lowest.
    pub first: u64,
    /// The highest.
    pub last: u64,
    /// Reaching one ends the trace. Otherwise branches are traced only while in such a range.
    pub stops: bool,
}

/// As many ranges as the architecture has registers for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ranges(pub [Option<Range>; Self::CAPACITY]);

impl Ranges {
    /// Their number.
    pub const CAPACITY: usize = 4;

    /// The SDM's FilterEn after a branch to `ip`.
    #[inline]
    pub(super) fn pass_filter(&self, ip: u64) -> bool {
        let mut filters = self.of_kind(false).peekable();
        filters.peek().is_none() || filters.any(|range| range.contains(&ip))
    }

    #[inline]
    pub(super) fn stop_at(&self, ip: u64) -> bool {
        self.of_kind(true).any(|range| range.contains(&ip))
    }

    #[inline]
    fn of_kind(&self, stops: bool) -> impl Iterator<Item = std::ops::RangeInclusive<u64>> {
        self.0.iter().flatten().filter(move |it| it.stops == stops).map(|it| it.first..=it.last)
    }
}
