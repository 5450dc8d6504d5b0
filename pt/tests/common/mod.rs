use ptvmm_pt::encoder::{Clock, Config};
use ptvmm_pt::flow::Place;
use x86::CodeSize;

pub const CLOCK: Clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };

/// Branches at every privilege level, and no time.
pub const PLAIN: Config = Config {
    kernel: true,
    user: true,
    cr3: None,
    branches: true,
    compress_returns: true,
    tsc: false,
    mtc_frequency: None,
    psb_period: 2048,
    clock: CLOCK,
};

pub const USER: Place = Place { ip: 0x40_1000, cpl: 3, code_size: CodeSize::Bits64, cr3: 0x5000 };
pub const KERNEL: Place = Place { ip: 0xFFFF_FFFF_8100_0000, cpl: 0, ..USER };
