//! The parts of a recording's format that its writer and its readers share.

use std::fmt;
use std::path::{Path, PathBuf};

use borsh::{BorshDeserialize, BorshSerialize};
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
/// One [`Crash`] on each line.
pub const CRASHES: &str = "ptvmm-crashes";
/// The directory with the symbol files that JITs wrote: `perf-PID.map` and `jit-PID.dump`.
pub const JIT_DIR: &str = "ptvmm-jit";
/// The file in [`CODE_DIR`] with the code that had no file.
pub const ANONYMOUS_CODE: &str = "pages";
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

/// What has ended a process, or the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum CrashKind {
    /// A process has died of the signal with this number.
    Signal(u8),
    /// The kernel has faulted, and will kill the task.
    Oops,
    /// The kernel has stopped.
    Panic,
}

impl CrashKind {
    /// Whether the kernel is what has crashed.
    pub fn is_kernel(self) -> bool {
        !matches!(self, Self::Signal(_))
    }

    /// Whether it shows a fault in the code: all but the signals that dump no core. See signal(7).
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Oops | Self::Panic | Self::Signal(3..=8 | 11 | 24 | 25 | 31))
    }
}

/// A line of [`CRASHES`]: `TIME PID TID KIND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crash {
    /// In nanoseconds, as in the perf.data.
    pub time: u64,
    /// The process.
    pub pid: u32,
    /// Its thread that took the signal, or on which the kernel crashed.
    pub tid: u32,
    /// Written as a signal's number, `oops` or `panic`.
    pub kind: CrashKind,
}

impl Crash {
    /// A recording holds no more than this many.
    pub const MAX_COUNT: usize = 10_000;

    /// `None` if the line is damaged.
    pub fn parse(line: &str) -> Option<Self> {
        let [time, pid, tid, kind] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let kind = match kind {
            "oops" => CrashKind::Oops,
            "panic" => CrashKind::Panic,
            number => CrashKind::Signal(number.parse().ok()?),
        };
        Some(Self {
            time: time.parse().ok()?,
            pid: pid.parse().ok()?,
            tid: tid.parse().ok()?,
            kind,
        })
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} ", self.time, self.pid, self.tid)?;
        match self.kind {
            CrashKind::Signal(number) => write!(f, "{number}"),
            CrashKind::Oops => f.write_str("oops"),
            CrashKind::Panic => f.write_str("panic"),
        }
    }
}

/// Where in a recording the copy of a mapped file may be, wherever the recording was made.
pub fn copies_in_recording(path: &Path, build_id: Option<String>) -> impl Iterator<Item = PathBuf> {
    let by_id = build_id
        .map(|id| Path::new(CODE_DIR).join(id).join(path.strip_prefix("/").unwrap_or(path)));
    let starts = path.iter().enumerate().filter(|it| it.1 == CODE_DIR);
    by_id.into_iter().chain(starts.map(|(start, _)| path.iter().skip(start).collect()))
}

/// The names of the files in which the JIT of a process lists its functions: perf's map, and the
/// jitdump.
pub fn jit_file_names(pid: u32) -> [String; 2] {
    [format!("perf-{pid}.map"), format!("jit-{pid}.dump")]
}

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
