//! MMAP2 records for user code. Their paths are absolute, and are rewritten in place when a file
//! moves.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use introspect::bytes::{c_string, read_le};
use perf_event_open_sys::bindings::*;

use super::DATA_OFFSET;
use super::builder::ByteBuilder;
use crate::format::user_record;

/// The longest build-id that a record holds.
pub const MAX_BUILD_ID: usize = 20;

/// Leaves room in each path for the recording to be renamed to `.old`.
const PATH_PADDING: &[u8] = &[0; ".old".len()];

/// Where the build-id and the name lie in an MMAP2 record, and the size of what follows the name.
const BUILD_ID_OFFSET: usize = 40;
const NAME_OFFSET: usize = 72;
const SAMPLE_ID_SIZE: usize = 32;

/// Larger than any record, apart from the trace after an AUXTRACE.
const CHUNK: usize = 128 << 10;

const PROT_READ_EXEC: u32 = 5;
const MAP_PRIVATE: u32 = 2;

/// A file's path and build-id, as an MMAP2 record holds them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MappedFile {
    pub path: PathBuf,
    pub build_id: Option<Vec<u8>>,
}

impl MappedFile {
    fn misc(&self) -> u32 {
        PERF_RECORD_MISC_USER | self.build_id.as_ref().map_or(0, |_| PERF_RECORD_MISC_MMAP_BUILD_ID)
    }

    fn build_id_field(&self) -> [u8; 4 + MAX_BUILD_ID] {
        let (mut field, id) = ([0; 4 + MAX_BUILD_ID], self.build_id.as_deref().unwrap_or_default());
        field[0] = id.len() as u8;
        field[4..][..id.len()].copy_from_slice(id);
        field
    }

    /// Builds the record that maps `len` bytes of the file from `offset` on.
    pub fn map(&self, pid: u32, address: u64, len: u64, offset: u64) -> ByteBuilder {
        ByteBuilder::record(PERF_RECORD_MMAP2, self.misc())
            .u32s([pid, pid])
            .u64s([address, len, offset])
            .padded(&self.build_id_field())
            .u32s([PROT_READ_EXEC, MAP_PRIVATE])
            .text(&[self.path.as_os_str().as_bytes(), PATH_PADDING].concat())
    }

    /// The file that a record names, if it is an MMAP2, or an MMAP as in format 1.
    pub fn of_record(record: &[u8]) -> Option<Self> {
        let name_offset = match read_le::<4>(record, 0)? as u32 {
            PERF_RECORD_MMAP2 => NAME_OFFSET,
            PERF_RECORD_MMAP => BUILD_ID_OFFSET,
            _ => return None,
        };
        let field = record.get(name_offset..record.len().checked_sub(SAMPLE_ID_SIZE)?)?;
        let (misc, id) = (read_le::<2>(record, 4)? as u32, &record[BUILD_ID_OFFSET..]);
        let build_id = (misc & PERF_RECORD_MISC_MMAP_BUILD_ID != 0)
            .then(|| id[4..][..usize::from(id[0]).min(MAX_BUILD_ID)].into());
        Some(Self { path: OsStr::from_bytes(c_string(field)).into(), build_id })
    }

    /// An MMAP2 record that is as `old`, but names this file.
    pub fn replace_in(&self, old: &[u8]) -> Vec<u8> {
        let word = |index: usize| read_le::<8>(old, 8 * index).unwrap_or(0);
        let record = self.map(word(1) as u32, word(2), word(3), word(4));
        record.padded(&old[old.len() - SAMPLE_ID_SIZE..]).finish_record()
    }

    /// The size of an MMAP2 record for a path of this length.
    pub fn record_size(path_len: usize) -> usize {
        NAME_OFFSET + (path_len + PATH_PADDING.len() + 1).next_multiple_of(8) + SAMPLE_ID_SIZE
    }
}

/// Rewrites the paths under `from` in a `data` file to be under `to`.
pub fn replace_prefix(data: &File, from: &Path, to: &Path) -> io::Result<()> {
    rename(data, |name| {
        Some(MappedFile { path: to.join(name.path.strip_prefix(from).ok()?), ..name.clone() })
    })
}

/// Rewrites each MMAP2 record for which `new_name` returns a name that fits.
pub fn rename(
    data: &File,
    mut new_name: impl FnMut(&MappedFile) -> Option<MappedFile>,
) -> io::Result<()> {
    let mut section = [0; 16];
    let len = data.read_at(&mut section, DATA_OFFSET)?;
    let [Some(mut position), Some(size)] = [0, 8].map(|at| read_le::<8>(&section[..len], at))
    else {
        return Ok(());
    };
    let (end, mut chunk) = (position.saturating_add(size).min(data.metadata()?.len()), Vec::new());
    while position < end {
        chunk.resize(CHUNK.min((end - position) as usize), 0);
        data.read_exact_at(&mut chunk, position)?;
        let (mut at, mut changed) = (0usize, 0..0);
        while let Some(size) = chunk.get(at..).and_then(|rest| read_le::<2>(rest, 6))
            && let Some(record) = chunk.get_mut(at..at + size as usize).filter(|_| size >= 8)
        {
            let start = at;
            at += record.len();
            if read_le::<4>(record, 0) == Some(user_record::AUXTRACE.into()) {
                at = at.saturating_add(read_le::<8>(record, 8).unwrap_or(0) as usize);
            } else if rename_one(record, &mut new_name).is_some() {
                changed = if changed.is_empty() { start } else { changed.start }..at;
            }
        }
        data.write_all_at(&chunk[changed.clone()], position + changed.start as u64)?;
        if at == 0 {
            break;
        }
        position = position.saturating_add(at as u64);
    }
    Ok(())
}

fn rename_one(
    record: &mut [u8],
    new_name: impl FnOnce(&MappedFile) -> Option<MappedFile>,
) -> Option<()> {
    read_le::<4>(record, 0).filter(|&kind| kind == u64::from(PERF_RECORD_MMAP2))?;
    let new = new_name(&MappedFile::of_record(record)?)?;
    let field = NAME_OFFSET..record.len() - SAMPLE_ID_SIZE;
    let path = Some(new.path.as_os_str().as_bytes()).filter(|it| it.len() < field.len())?;
    record[field.clone()].fill(0);
    record[field][..path.len()].copy_from_slice(path);
    record[4..6].copy_from_slice(&(new.misc() as u16).to_le_bytes());
    record[BUILD_ID_OFFSET..][..4 + MAX_BUILD_ID].copy_from_slice(&new.build_id_field());
    Some(())
}
