//! perf's file format, as perf 6.1 reads it.

mod build_id_cache;
mod code;
mod directory;
mod file;
mod kcore;
pub mod mappings;
pub mod read;
mod record;

pub use directory::PerfDirectory;
use pt::encoder::Config;

use self::build_id_cache::BuildIdCache;
use crate::{Machine, SamplePlan};

pub const MAGIC: [u8; 8] = *b"PERFILE2";
const HEADER_SIZE: u64 = 104;
/// Where the header has the offset of the records, and then their size.
const DATA_OFFSET: u64 = 40;

/// The names of a recording's files. perf chose the first four.
pub const DATA: &str = "data";
pub const KCORE: &str = "kcore_dir/kcore";
pub const KALLSYMS: &str = "kcore_dir/kallsyms";
pub const MODULES: &str = "kcore_dir/modules";
/// The directory with the code of user processes.
pub const UNKNOWN: &str = "ptvmm-unknown";
pub const CODE: &str = "ptvmm-code";

/// The records that perf's tool defines.
mod tool {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const ID_INDEX: u32 = 69;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const COMPRESSED: u32 = 81;
    /// The type of an AUXTRACE_INFO.
    pub const INTEL_PT: u64 = 1;
}

/// An AUX record's flags have a byte for its PMU's own use. Ours holds one more than the index of
/// a gap's cause.
const CAUSE_SHIFT: u32 = 8;

/// From the TSC to nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    shift: u32,
    multiplier: u64,
    zero: u64,
}

impl Conversion {
    pub fn nanoseconds(self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.multiplier)).checked_shr(self.shift);
        self.zero.wrapping_add(scaled.unwrap_or(0) as u64)
    }
}

/// What a file's header says.
#[derive(Clone)]
pub struct Description {
    pub cpus: u8,
    conversion: Conversion,
    /// That of the trace, if there is any.
    config: Option<Config>,
    samplers: Vec<SamplePlan>,
    /// Present for a guest that is trusted with all the host's files.
    build_id_cache: Option<BuildIdCache>,
    /// To save space, the kernel's symbols are listed only for pages that ran.
    pub omits_unused_symbols: bool,
}

impl Description {
    pub fn new(machine: &Machine, config: Option<Config>, samplers: Vec<SamplePlan>) -> Self {
        let sees_host = machine.shares.iter().any(|share| share.parent().is_none());
        let build_id_cache = BuildIdCache::of_user().filter(|_| sees_host);
        let omits_unused_symbols = samplers.is_empty() && config.is_some_and(|it| !it.kernel);
        Self {
            samplers,
            build_id_cache,
            omits_unused_symbols,
            ..Self::of_trace(machine.cpus, machine.tsc_hz, config)
        }
    }

    /// With no samples, and none of the guest's files at hand.
    pub fn of_trace(cpus: u8, tsc_hz: u64, config: Option<Config>) -> Self {
        // perf keeps the multiplier in 32 bits.
        const SHIFT: u32 = 30;
        let multiplier = (1_000_000_000 << SHIFT) / tsc_hz.max(1);
        let conversion = Conversion { shift: SHIFT, multiplier, zero: 0 };
        Self {
            cpus,
            conversion,
            config,
            samplers: Vec::new(),
            build_id_cache: None,
            omits_unused_symbols: false,
        }
    }
}
