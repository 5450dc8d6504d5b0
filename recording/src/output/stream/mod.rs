//! Streams a recording over a socket, to a client that writes the directory.
//!
//! After [`MAGIC`] come frames: a 32-bit little-endian length, and then a [`Header`] or a
//! [`Message`] in Borsh.

mod receive;
mod send;

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use flow::ledger::Cause;
use introspect::Task;

pub use self::receive::receive;
pub use self::send::StreamSink;
use super::Item;
use crate::format::{CrashKind, PAGE_TAIL};
use crate::sideband::dso::Dso;
use crate::sideband::event::{CodePage, EventKind, PAGE, Patch, SidebandEvent};

const MAGIC: &[u8] = b"ptvmm-stream 1\n";

#[derive(BorshSerialize, BorshDeserialize)]
struct Header {
    cpus: u8,
    tsc_hz: u64,
    tsc_per_crystal_tick: u16,
    core_bus_ratio: u8,
    kernel: bool,
    user: bool,
    compress_returns: bool,
    timing: u8,
}

/// Users store streams, so variants may only be appended.
#[derive(BorshSerialize, BorshDeserialize)]
enum Message<'a> {
    End,
    Trace {
        cpu: u8,
        tsc: u64,
        bytes: Cow<'a, [u8]>,
    },
    Gap {
        cpu: u8,
        tsc: u64,
        cause: Cow<'a, str>,
        bytes: u64,
    },
    Kernel {
        image: Range<u64>,
        kallsyms: Cow<'a, str>,
        vdso: Option<Cow<'a, [u8]>>,
    },
    ModuleSymbols(Cow<'a, str>),
    Code {
        tsc: u64,
        pid: Option<u32>,
        address: u64,
        id: u64,
        bytes: Cow<'a, [u8]>,
    },
    Switch {
        tsc: u64,
        cpu: u8,
        pid: u32,
        tid: u32,
        name: Cow<'a, str>,
    },
    CodeInFile {
        tsc: u64,
        pid: u32,
        address: u64,
        id: u64,
        bytes: Cow<'a, [u8]>,
        file: FileRef<'a>,
    },
    Patch {
        tsc: u64,
        pid: Option<u32>,
        address: u64,
        range: Range<u16>,
        bytes: Cow<'a, [u8]>,
    },
    Comm {
        tsc: u64,
        pid: u32,
        tid: u32,
        name: Cow<'a, str>,
        is_exec: bool,
    },
    Warnings(Cow<'a, str>),
    Crash {
        tsc: u64,
        pid: u32,
        tid: u32,
        kind: CrashKind,
    },
}

#[derive(BorshSerialize, BorshDeserialize)]
struct FileRef<'a> {
    key: u64,
    path: Cow<'a, [u8]>,
    offset: u64,
}

impl<'a> Message<'a> {
    fn from_item(item: &'a Item) -> Option<Self> {
        Some(match *item {
            Item::Trace { cpu, tsc, ref bytes, .. } => {
                Self::Trace { cpu, tsc, bytes: bytes.into() }
            }
            Item::Gap { cpu, tsc, cause, bytes } => {
                Self::Gap { cpu, tsc, cause: cause.name().into(), bytes }
            }
            Item::Sideband(SidebandEvent { tsc, ref kind }) => match *kind {
                EventKind::Kernel { ref image, ref kallsyms, ref vdso } => Self::Kernel {
                    image: image.clone(),
                    kallsyms: Cow::Borrowed(kallsyms),
                    vdso: vdso.as_deref().map(Cow::Borrowed),
                },
                EventKind::ModuleSymbols(ref listing) => {
                    Self::ModuleSymbols(Cow::Borrowed(listing))
                }
                EventKind::Warnings(ref lines) => Self::Warnings(Cow::Borrowed(lines)),
                EventKind::Code { pid, address, ref page } => {
                    let (id, bytes) = (page.id, Cow::Borrowed(&*page.bytes));
                    match pid.zip(page.file.as_ref()) {
                        Some((pid, &(ref file, offset))) => {
                            let path = file.path.as_os_str().as_bytes().into();
                            let file = FileRef { key: file.key, path, offset };
                            Self::CodeInFile { tsc, pid, address, id, bytes, file }
                        }
                        None => Self::Code { tsc, pid, address, id, bytes },
                    }
                }
                EventKind::Patch { pid, address, patch: Patch { ref range, ref bytes } } => {
                    let range = range.start as u16..range.end as u16;
                    Self::Patch { tsc, pid, address, range, bytes: Cow::Borrowed(bytes) }
                }
                EventKind::Crash { pid, tid, kind } => Self::Crash { tsc, pid, tid, kind },
                EventKind::Evict { .. } => return None,
                EventKind::Comm { task: Task { pid, tid, ref name }, is_exec } => {
                    Self::Comm { tsc, pid, tid, name: Cow::Borrowed(name), is_exec }
                }
                EventKind::Switch { cpu, task: Task { pid, tid, ref name } } => {
                    Self::Switch { tsc, cpu, pid, tid, name: Cow::Borrowed(name) }
                }
            },
            Item::Sample(_) | Item::LostSamples { .. } => return None,
        })
    }

    /// Validates the message. `None` if no VM with this many `cpus` could have sent it.
    fn into_item(self, cpus: u8) -> Option<Item> {
        const MAX_IMAGE: u64 = 1 << 30;
        let sideband = |tsc, kind| Item::Sideband(SidebandEvent { tsc, kind });
        let is_page = |address: u64| address.is_multiple_of(PAGE as u64);
        Some(match self {
            Self::Trace { cpu, tsc, bytes } if cpu < cpus => {
                Item::Trace { cpu, tsc, bytes: bytes.into(), account: None }
            }
            Self::Gap { cpu, tsc, cause, bytes } if cpu < cpus => Item::Gap {
                cpu,
                tsc,
                cause: Cause::ALL.into_iter().find(|it| it.name() == cause)?,
                bytes,
            },
            Self::Kernel { image, kallsyms, vdso }
                if image.end.checked_sub(image.start)? < MAX_IMAGE =>
            {
                sideband(
                    0,
                    EventKind::Kernel {
                        image,
                        kallsyms: kallsyms.into(),
                        vdso: vdso.map(Arc::from),
                    },
                )
            }
            Self::ModuleSymbols(listing) => sideband(0, EventKind::ModuleSymbols(listing.into())),
            Self::Warnings(lines) => sideband(0, EventKind::Warnings(lines.into())),
            Self::Code { tsc, pid, address, id, bytes }
                if bytes.len() == PAGE + PAGE_TAIL && is_page(address) =>
            {
                let page = CodePage { id, bytes: bytes.into(), file: None }.into();
                sideband(tsc, EventKind::Code { pid, address, page })
            }
            Self::Switch { tsc, cpu, pid, tid, name } if cpu < cpus && name.len() < 256 => {
                sideband(tsc, EventKind::Switch { cpu, task: Task { pid, tid, name: name.into() } })
            }
            Self::CodeInFile {
                tsc,
                pid,
                address,
                id,
                bytes,
                file: FileRef { key, path, offset },
            } if bytes.len() == PAGE + PAGE_TAIL && is_page(address) => {
                let path = Path::new(OsStr::from_bytes(&path));
                path.components().all(|it| matches!(it, Component::Normal(_))).then_some(())?;
                let file = Dso { key, path: path.into(), ..Dso::default() };
                let page = CodePage { id, bytes: bytes.into(), file: Some((file.into(), offset)) };
                sideband(tsc, EventKind::Code { pid: Some(pid), address, page: page.into() })
            }
            Self::Patch { tsc, pid, address, range, bytes }
                if is_page(address) && usize::from(range.end) <= PAGE && !range.is_empty() =>
            {
                (bytes.len() == range.len() + pid.map_or(0, |_| PAGE_TAIL)).then_some(())?;
                let patch =
                    Patch { range: range.start.into()..range.end.into(), bytes: bytes.into() };
                sideband(tsc, EventKind::Patch { pid, address, patch })
            }
            Self::Comm { tsc, pid, tid, name, is_exec } if name.len() < 256 => sideband(
                tsc,
                EventKind::Comm { task: Task { pid, tid, name: name.into() }, is_exec },
            ),
            Self::Crash { tsc, pid, tid, kind } => {
                sideband(tsc, EventKind::Crash { pid, tid, kind })
            }
            _ => return None,
        })
    }
}
