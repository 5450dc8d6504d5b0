//! The records of a perf.data, reduced to what a decoder needs.

use std::fmt;

use flow::ledger::Cause;

/// The task, time and CPU of a record, as in perf's `sample_id`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SampleId {
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: Option<u32>,
}

/// The bytes of the file that hold some trace.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    /// The offset is in the temporary file of decompressed trace.
    pub is_decompressed: bool,
}

/// As much of a build-id as perf keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BuildId {
    bytes: [u8; Self::MAX_LEN as usize],
    len: u8,
}

impl BuildId {
    pub const MAX_LEN: u8 = 20;

    /// The first `len` of `bytes`.
    pub fn new(bytes: &[u8], len: u8) -> Self {
        let mut id = Self { bytes: Default::default(), len: 0 };
        for (slot, byte) in id.bytes.iter_mut().zip(bytes).take(len.into()) {
            (*slot, id.len) = (*byte, id.len + 1);
        }
        id
    }

    /// Older versions of perf pad a short one with zeros.
    pub fn matches(&self, note: &[u8]) -> bool {
        self.bytes == Self::new(note, Self::MAX_LEN).bytes
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes[..self.len.into()].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Tells a mapped file from others that have had its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    None,
    /// Its device, its number and its generation.
    Inode([u64; 3]),
    Build(BuildId),
}

pub enum Record<'a> {
    /// An AUXTRACE record: more of the stream with this index. Its time is a TSC.
    Trace {
        stream: u32,
        extent: Extent,
    },
    /// An AUX record: the kernel wrote this many bytes of trace.
    AuxWritten(u64),
    /// `PERF_AUX_FLAG_PARTIAL`: the trace has holes, as where the CPU ran a guest.
    AuxPartial,
    /// A sample, with the trace that it carries.
    Sample(Option<Extent>),
    Mmap {
        address: u64,
        len: u64,
        offset: u64,
        path: &'a [u8],
        id: FileId,
    },
    /// The build-id that a file had when perf finished.
    BuildId {
        path: &'a [u8],
        id: BuildId,
    },
    KernelRelease(&'a [u8]),
    Comm {
        name: &'a [u8],
        is_exec: bool,
    },
    /// A new task, with the pid and the tid of the one that it is a copy of.
    Fork {
        parent: Option<(u32, u32)>,
    },
    /// The task starts to run on the CPU.
    Switch,
    TextPoke {
        address: u64,
        bytes: &'a [u8],
    },
    /// Code that the kernel has generated.
    KernelSymbol {
        address: u64,
        len: u64,
        name: &'a [u8],
        /// Out-of-line code, whose bytes come in TEXT_POKE records.
        is_out_of_line: bool,
    },
    BpfLoad {
        id: u32,
    },
    /// One function of the eBPF program with this `id`, as it was compiled.
    BpfFunction {
        id: u32,
        address: u64,
        code: &'a [u8],
    },
    Gap {
        cause: Cause,
        bytes: Option<u64>,
        has_overflow: bool,
    },
    LostSamples(u64),
    LostRecords(u64),
}
