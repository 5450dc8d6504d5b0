//! What a perf.data says, as far as a decoder needs it.

use std::fmt;

use flow::ledger::Cause;

/// Who and when a record is about.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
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
    /// They are in the parser's file of what it has decompressed.
    pub is_unpacked: bool,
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
        for (own, byte) in id.bytes.iter_mut().zip(bytes).take(len.into()) {
            (*own, id.len) = (*byte, id.len + 1);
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

/// What tells a mapped file from others with its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    None,
    /// Its device, its number and its generation.
    Inode([u64; 3]),
    Build(BuildId),
}

pub enum Record<'a> {
    /// More of the stream with this index. The origin's time is a TSC.
    Trace {
        stream: u32,
        extent: Extent,
    },
    /// The kernel has written so many bytes of trace for perf to save.
    Announced(u64),
    /// Some of those have holes, where the processor ran a guest and could not trace.
    Holes,
    /// A sample, with the trace that it carries.
    Sample(Option<Extent>),
    Map {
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
    Name {
        name: &'a [u8],
        is_exec: bool,
    },
    /// A new task, with the pid and the tid of the one that it is a copy of.
    Fork {
        parent: Option<(u32, u32)>,
    },
    Runs,
    Poke {
        address: u64,
        bytes: &'a [u8],
    },
    /// Code that the kernel has generated.
    KernelSymbol {
        address: u64,
        len: u64,
        name: &'a [u8],
        /// Pokes give its bytes.
        is_poked: bool,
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
