//! What a recording holds besides the trace.

use std::ops::Range;
use std::sync::Arc;

use introspect::Task;
use x86::PAGE_SIZE;

use crate::code::CodeFile;

pub const PAGE: usize = PAGE_SIZE as usize;

/// One version of a page of code.
#[derive(Debug)]
pub struct Page {
    /// Equal for equal bytes at one place in one file, as a rule, and never for others.
    pub id: u64,
    pub bytes: Box<[u8]>,
    /// The file that it came from, and its offset there.
    pub file: Option<(Arc<CodeFile>, u64)>,
}

/// New bytes for a part of a page.
#[derive(Clone, Debug)]
pub struct Patch {
    /// Within the page.
    pub range: Range<usize>,
    /// Those of the range. User code has a tail after them.
    pub bytes: Box<[u8]>,
}

#[derive(Clone, Debug)]
pub enum Fact {
    Kernel {
        image: Range<u64>,
        kallsyms: Arc<str>,
        vdso: Option<Arc<[u8]>>,
    },
    ModuleSymbols(Arc<str>),
    /// What could not be learnt of the kernel, a line for each.
    Unknown(Arc<str>),
    /// The kernel's pages have no process.
    Code {
        pid: Option<u32>,
        address: u64,
        page: Arc<Page>,
    },
    Patch {
        pid: Option<u32>,
        address: u64,
        patch: Patch,
    },
    /// The pages of a process are noted again before they next run.
    Forget {
        pid: Option<u32>,
    },
    Runs {
        cpu: u8,
        task: Task,
    },
    /// A task has a new name.
    Comm {
        task: Task,
        is_exec: bool,
    },
}

/// A fact, and the time from which it holds.
#[derive(Clone, Debug)]
pub struct Note {
    pub tsc: u64,
    pub fact: Fact,
}

impl Note {
    /// About how much memory it holds.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.fact {
                Fact::Code { .. } => PAGE,
                Fact::Patch { patch, .. } => patch.bytes.len(),
                _ => 0,
            }
    }
}
