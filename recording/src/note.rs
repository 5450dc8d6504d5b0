//! What a recording holds besides the trace.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use x86::PAGE_SIZE;

use crate::guest::Task;

pub const PAGE: usize = PAGE_SIZE as usize;

/// A user page is saved with the start of the next, into which its last instruction may run.
pub const TAIL: usize = 16;

/// One version of a page of code.
#[derive(Debug)]
pub struct Page {
    /// Equal for equal bytes, as a rule, and never for others.
    pub id: u64,
    pub bytes: Box<[u8]>,
    /// The file that it came from, within that file's own file system, and its offset there.
    pub file: Option<(PathBuf, u64)>,
}

#[derive(Clone, Debug)]
pub enum Fact {
    Kernel {
        image: Range<u64>,
        kallsyms: Arc<str>,
        vdso: Option<Arc<[u8]>>,
    },
    ModuleSymbols(Arc<str>),
    /// The kernel's pages have no process.
    Code {
        pid: Option<u32>,
        address: u64,
        page: Arc<Page>,
    },
    Runs {
        cpu: u8,
        task: Task,
    },
}

/// A fact, and the time from which it holds.
#[derive(Clone, Debug)]
pub struct Note {
    pub tsc: u64,
    pub fact: Fact,
}
