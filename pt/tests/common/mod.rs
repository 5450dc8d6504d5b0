//! Settings and contexts that the tests share.

use flow::TraceContext;
use ptvmm_pt::encoder::{Clock, Config};

pub const CLOCK: Clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };

/// Branches at every privilege level, and no time.
pub const PLAIN: Config = Config::new(CLOCK);

pub const USER: TraceContext = TraceContext::flat(0x40_1000, 0x5000);
pub const KERNEL: TraceContext = TraceContext::flat(0xFFFF_FFFF_8100_0000, USER.cr3);
