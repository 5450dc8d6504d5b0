//! The parts of a recording's format that its writer and its readers share.

use pt::packet::{Packet, Reader};

/// The start of every perf.data.
pub const MAGIC: [u8; 8] = *b"PERFILE2";
/// The size of its header.
pub const HEADER_SIZE: u64 = 104;

/// The perf.data in a recording's directory. perf chose this name and those in `kcore_dir`.
pub const DATA: &str = "data";
/// The kernel's code, as an ELF core file.
pub const KCORE: &str = "kcore_dir/kcore";
/// The kernel's symbols.
pub const KALLSYMS: &str = "kcore_dir/kallsyms";
/// The kernel's module list.
pub const MODULES: &str = "kcore_dir/modules";
/// Warnings about what could not be read from the guest's kernel, one on each line.
pub const WARNINGS: &str = "ptvmm-unknown";
/// The directory with the code of user processes.
pub const CODE_DIR: &str = "ptvmm-code";
/// Marks a directory as a recording. Its lines are the format version, and how the recording ended.
pub const MARKER: &str = "ptvmm-recording";

/// A user page is saved with this much of the next, into which its last instruction may run.
pub const PAGE_TAIL: usize = 16;

/// The record types that the perf tool defines, from `PERF_RECORD_USER_TYPE_START` up.
#[expect(missing_docs, reason = "the names are those of PERF_RECORD_*")]
pub mod user_record {
    pub const ATTR: u32 = 64;
    pub const TRACING_DATA: u32 = 66;
    pub const ID_INDEX: u32 = 69;
    pub const AUXTRACE_INFO: u32 = 70;
    pub const AUXTRACE: u32 = 71;
    pub const COMPRESSED: u32 = 81;
    /// The type of an AUXTRACE_INFO.
    pub const INTEL_PT: u64 = 1;
}

/// The position of the PMU-specific byte in an AUX record's flags. ptvmm stores a gap's cause
/// there, as its index plus one.
pub const CAUSE_SHIFT: u32 = 8;

/// Converts TSC values to nanoseconds, like perf's `perf_tsc_conversion`.
#[derive(Clone, Copy, Debug)]
pub struct TscConversion {
    /// perf's `time_shift`.
    pub shift: u32,
    /// `time_mult`.
    pub multiplier: u64,
    /// `time_zero`.
    pub zero: u64,
}

impl TscConversion {
    /// The time at which the TSC has this value.
    pub fn nanoseconds(self, tsc: u64) -> u64 {
        let scaled = (u128::from(tsc) * u128::from(self.multiplier)).checked_shr(self.shift);
        self.zero.wrapping_add(scaled.unwrap_or(0) as u64)
    }
}

/// The TSC in the PSB+ at the start of `bytes`. A packet holds only the low 56 bits, so the others
/// come from `reference`.
pub fn psb_tsc(bytes: &[u8], reference: u64) -> Option<u64> {
    const MASK: u64 = (1 << 56) - 1;
    Reader::new(bytes).take_while(|&it| it != Packet::PsbEnd).find_map(|packet| match packet {
        Packet::Tsc(tsc) => Some(reference & !MASK | tsc),
        _ => None,
    })
}
