//! What the writer and the readers of a recording must agree on.

/// The start of every perf.data.
pub const MAGIC: [u8; 8] = *b"PERFILE2";
/// The size of its header.
pub const HEADER_SIZE: u64 = 104;

/// The perf.data in a recording's directory. perf chose this name and those in `kcore_dir`.
pub const DATA: &str = "data";
/// The kernel's code.
pub const KCORE: &str = "kcore_dir/kcore";
/// Its symbols.
pub const KALLSYMS: &str = "kcore_dir/kallsyms";
/// Its modules.
pub const MODULES: &str = "kcore_dir/modules";
/// What could not be learnt of it, a line for each.
pub const UNKNOWN: &str = "ptvmm-unknown";
/// The directory with the code of user processes.
pub const CODE: &str = "ptvmm-code";
/// The file by which a directory is known as a recording. It has the format, and then how writing it ended.
pub const MARKER: &str = "ptvmm-recording";

/// A user page is saved with this much of the next, into which its last instruction may run.
pub const TAIL: usize = 16;

/// The records that perf's tool defines.
#[expect(missing_docs, reason = "the names are those of PERF_RECORD_*")]
pub mod tool {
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
pub const CAUSE_SHIFT: u32 = 8;

/// From the TSC to nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    /// perf's `time_shift`.
    pub shift: u32,
    /// `time_mult`.
    pub multiplier: u64,
    /// `time_zero`.
    pub zero: u64,
}

impl Conversion {
    /// The time at which the TSC has this value.
    pub fn nanoseconds(self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.multiplier)).checked_shr(self.shift);
        self.zero.wrapping_add(scaled.unwrap_or(0) as u64)
    }
}
