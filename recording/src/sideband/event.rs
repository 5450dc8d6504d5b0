//! Sideband events: what a recording holds besides the trace.

use std::ops::Range;
use std::sync::Arc;

use introspect::Task;
use x86::PAGE_SIZE;

use super::dso::Dso;
use crate::format::CrashKind;

pub const PAGE: usize = PAGE_SIZE as usize;

/// One version of a page of code.
#[derive(Debug)]
pub struct CodePage {
    /// Pages with one ID have the same bytes and origin. Equal pages usually share an ID.
    pub id: u64,
    pub bytes: Box<[u8]>,
    /// The file that it came from, and its offset there.
    pub file: Option<(Arc<Dso>, u64)>,
}

/// New bytes for a part of a page.
#[derive(Clone, Debug)]
pub struct Patch {
    /// Within the page.
    pub range: Range<usize>,
    /// The range's new bytes. For user code, the tail follows them.
    pub bytes: Box<[u8]>,
}

#[derive(Clone, Debug)]
pub enum EventKind {
    Kernel {
        image: Range<u64>,
        kallsyms: Arc<str>,
        vdso: Option<Arc<[u8]>>,
    },
    ModuleSymbols(Arc<str>),
    /// Warnings about the guest's kernel, one on each line.
    Warnings(Arc<str>),
    /// A code page is mapped at `address`. `pid` is `None` for the kernel.
    Code {
        pid: Option<u32>,
        address: u64,
        page: Arc<CodePage>,
    },
    /// Part of the page at `address` has changed.
    Patch {
        pid: Option<u32>,
        address: u64,
        patch: Patch,
    },
    /// A process's pages are no longer tracked. They are recorded again before they next run.
    Evict {
        pid: Option<u32>,
    },
    /// A vCPU has switched to a task.
    Switch {
        cpu: u8,
        task: Task,
    },
    /// A task has a new name.
    Comm {
        task: Task,
        is_exec: bool,
    },
    Crash {
        pid: u32,
        tid: u32,
        kind: CrashKind,
    },
}

/// An event, and the TSC at which it takes effect.
#[derive(Clone, Debug)]
pub struct SidebandEvent {
    pub tsc: u64,
    pub kind: EventKind,
}

impl SidebandEvent {
    /// About how much memory it holds.
    pub fn memory_size(&self) -> usize {
        size_of::<Self>()
            + match &self.kind {
                EventKind::Code { .. } => PAGE,
                EventKind::Patch { patch, .. } => patch.bytes.len(),
                _ => 0,
            }
    }
}
