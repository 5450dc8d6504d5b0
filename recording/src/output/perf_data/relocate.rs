//! Makes perf find a recording's code after the recording has been moved.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use introspect::bytes::read_le;
use object::ReadCache;
use tempfile::NamedTempFile;

use super::mmap::MappedFile;
use super::{DATA_OFFSET, FEATURES_OFFSET};
use crate::Error;
use crate::destination::LockedDir;
use crate::format::{DATA, HEADER_SIZE, copies_in_recording, user_record};
use crate::sideband::dso::build_id;

/// Names each file of code by the path that it has now: its own if the same build is there, and
/// otherwise that of its copy. The new perf.data replaces the old one only once it is whole.
pub fn relocate(path: &Path) -> Result<(), Error> {
    let recording = LockedDir::lock(&path.canonicalize().map_err(Error::file("find", path))?)?;
    if !recording.is_recording() {
        return Err(Error::NotARecording(path.into()));
    }
    let rewrite = || {
        let (data, new) = (recording.path.join(DATA), NamedTempFile::new_in(&recording.path)?);
        let (old, mut names) = (File::open(&data)?, HashMap::new());
        copy_renaming(&old, new.as_file(), |name| {
            names.entry(name).or_insert_with_key(|it| current_name(&recording.path, it)).clone()
        })?;
        new.as_file().set_permissions(old.metadata()?.permissions())?;
        new.as_file().sync_all()?;
        new.persist(data).map(drop).map_err(io::Error::from)
    };
    rewrite().map_err(Error::file("rewrite the data of", path))
}

fn current_name(recording: &Path, name: &MappedFile) -> MappedFile {
    let original = name.path.is_file().then(|| File::open(&name.path).ok()).flatten();
    let is_in_place = name.build_id.is_some()
        && !name.path.iter().any(|it| it == crate::format::CODE_DIR)
        && original.and_then(|it| build_id(&ReadCache::new(it))) == name.build_id;
    let id = name.build_id.as_deref().map(super::build_id_cache::hex);
    let mut copies = copies_in_recording(&name.path, id).map(|it| recording.join(it));
    let copy = copies.find(|it| !is_in_place && it.is_file());
    MappedFile { path: copy.unwrap_or_else(|| name.path.clone()), ..name.clone() }
}

/// A longer path makes a longer record, so all that follows it moves.
fn copy_renaming(
    old: &File,
    new: &File,
    mut rename: impl FnMut(MappedFile) -> MappedFile,
) -> io::Result<()> {
    let damaged = || io::Error::other("it is damaged");
    let (mut reader, mut writer) = (BufReader::new(old), BufWriter::new(new));
    let mut header = [0; HEADER_SIZE as usize];
    reader.read_exact(&mut header)?;
    let word = |at: u64| read_le::<8>(&header, at as usize).unwrap_or(0);
    let (start, size) = (word(DATA_OFFSET), word(DATA_OFFSET + 8));
    writer.write_all(&header)?;
    io::copy(&mut (&mut reader).take(start.saturating_sub(HEADER_SIZE)), &mut writer)?;

    let (mut records, mut new_size) = ((&mut reader).take(size), 0);
    while records.limit() > 0 {
        let mut record = vec![0; 8];
        records.read_exact(&mut record)?;
        record.resize(
            read_le::<2>(&record, 6).filter(|&it| it >= 8).ok_or_else(damaged)? as usize,
            0,
        );
        records.read_exact(&mut record[8..])?;
        let is_trace = read_le::<4>(&record, 0) == Some(user_record::AUXTRACE.into());
        let trace_size = read_le::<8>(&record, 8).filter(|_| is_trace).unwrap_or(0);
        if let Some(name) = MappedFile::of_record(&record)
            && let new = rename(name.clone())
            && new != name
        {
            record = new.replace_in(&record);
        }
        writer.write_all(&record)?;
        new_size +=
            record.len() as u64 + io::copy(&mut (&mut records).take(trace_size), &mut writer)?;
    }

    for _ in 0..word(FEATURES_OFFSET).count_ones() {
        let (mut offset, mut len) = ([0; 8], [0; 8]);
        reader.read_exact(&mut offset).and_then(|()| reader.read_exact(&mut len))?;
        let offset = u64::from_le_bytes(offset).wrapping_add(new_size).wrapping_sub(size);
        writer.write_all(&[offset.to_le_bytes(), len].concat())?;
    }
    io::copy(&mut reader, &mut writer).and_then(|_| writer.flush())?;
    new.write_all_at(&new_size.to_le_bytes(), DATA_OFFSET + 8)
}
