//! perf's file format, as perf 6.1 reads it.

mod build_id_cache;
mod code;
mod directory;
mod file;
mod kcore;
pub mod mappings;
mod record;

pub use directory::PerfDirectory;
use pt::encoder::Config;

use self::build_id_cache::BuildIdCache;
use crate::format::Conversion;
use crate::{SampleOptions, VmInfo};

/// Where the header has the offset of the records, and then their size.
const DATA_OFFSET: u64 = 40;

/// What a file's header says.
#[derive(Clone)]
pub struct Description {
    pub cpus: u8,
    conversion: Conversion,
    /// That of the trace, if there is any.
    config: Option<Config>,
    samplers: Vec<SampleOptions>,
    /// Present for a guest that is trusted with all the host's files.
    build_id_cache: Option<BuildIdCache>,
    /// To save space, the kernel's symbols are listed only for pages that ran.
    pub omits_unused_symbols: bool,
}

impl Description {
    pub fn new(vm: &VmInfo, config: Option<Config>, samplers: Vec<SampleOptions>) -> Self {
        let sees_host = vm.shares.iter().any(|share| share.parent().is_none());
        let build_id_cache = BuildIdCache::of_user().filter(|_| sees_host);
        let omits_unused_symbols = samplers.is_empty() && config.is_some_and(|it| !it.kernel);
        Self {
            samplers,
            build_id_cache,
            omits_unused_symbols,
            ..Self::of_trace(vm.cpus, vm.tsc_hz, config)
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
