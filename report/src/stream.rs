//! Runs of packets that lie in pieces in a file, and the joining of those that overlap.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memchr::memmem;
use pt::packet::{PAD, PSB, find_psb};

use crate::perf_data::{Extent, Origin};

/// Every TSC that a packet can hold lies within reach of this one.
pub const NO_REFERENCE: u64 = 1 << 55;

/// Where trace lies.
pub struct Source {
    pub file: File,
    /// That of compressed records.
    pub unpacked: Option<File>,
}

impl Source {
    fn append(&self, extent: Extent, bytes: &mut Vec<u8>) -> io::Result<()> {
        let start = bytes.len();
        bytes.resize(start + extent.len as usize, 0);
        let unpacked = self.unpacked.as_ref().filter(|_| extent.is_unpacked);
        unpacked.unwrap_or(&self.file).read_exact_at(&mut bytes[start..], extent.offset)
    }
}

/// One unbroken run of packets.
pub struct Stream {
    source: Arc<Source>,
    /// Each with the position in the stream at which it ends.
    extents: Vec<(u64, Extent)>,
    /// Its CPU or its thread.
    pub origin: Origin,
    /// A TSC near its own.
    pub reference: u64,
}

impl Stream {
    pub fn new(source: &Arc<Source>, origin: Origin, reference: u64) -> Self {
        Self { source: source.clone(), extents: Vec::new(), origin, reference }
    }

    pub fn extend(&mut self, extent: Extent) {
        self.extents.push((self.len() + extent.len, extent));
    }

    pub fn len(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.0)
    }

    /// Appends up to `len` bytes from `position` on.
    pub fn read(&self, mut position: u64, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
        let end = self.len().min(position + len);
        while position < end {
            let (extent_end, extent) =
                self.extents[self.extents.partition_point(|it| it.0 <= position)];
            let offset = extent.offset + extent.len - (extent_end - position);
            let len = extent_end.min(end) - position;
            self.source.append(Extent { offset, len, ..extent }, bytes)?;
            position += len;
        }
        Ok(())
    }
}

/// A snapshot, or the trace in a sample: the newest bytes of some buffer at some time.
pub struct Excerpt {
    pub origin: Origin,
    pub reference: u64,
    pub extent: Extent,
}

/// Makes streams that have each byte once, of the excerpts from one buffer in the order of their times.
///
/// An excerpt may reach back over many before it, but none ends after the next. So the streams grow
/// backwards, and only the start of the latest is ever compared.
pub fn join(source: &Arc<Source>, excerpts: &[Excerpt]) -> io::Result<Vec<Stream>> {
    // The extents of each stream are in reverse, as are the streams.
    let mut streams: Vec<(&Excerpt, Vec<Extent>)> = Vec::new();
    // The latest stream from its first PSB to the end of the last excerpt, and the bytes before that.
    let (mut known, mut lead) = (Vec::new(), 0);
    for excerpt in excerpts.iter().rev() {
        let mut bytes = Vec::new();
        source.append(excerpt.extent, &mut bytes)?;
        let Some(first) = find_psb(&bytes) else {
            streams.insert(streams.len().saturating_sub(1), (excerpt, vec![excerpt.extent]));
            continue;
        };
        bytes.truncate(bytes.iter().rposition(|&it| it != PAD).map_or(0, |last| last + 1));
        if let Some(at) = memmem::rfind(&known, &bytes[first..]) {
            known.truncate(at + bytes.len() - first);
            continue;
        }
        let next = |&at: &usize| Some(at + PSB.len() + find_psb(&bytes[at + PSB.len()..])?);
        let overlap =
            std::iter::successors(Some(first), next).find(|&at| known.starts_with(&bytes[at..]));
        match (overlap, streams.last_mut()) {
            (Some(at), Some((_, extents))) => {
                if let Some(Extent { offset, len, .. }) = extents.last_mut() {
                    (*offset, *len) = (*offset + lead, *len - lead);
                }
                extents.push(Extent { len: at as u64, ..excerpt.extent });
            }
            _ => streams.push((excerpt, vec![excerpt.extent])),
        }
        (known, lead) = (bytes.split_off(first), first as u64);
    }
    let stream = |(last, extents): (&Excerpt, Vec<Extent>)| {
        let mut stream = Stream::new(source, last.origin, last.reference);
        extents.into_iter().rev().for_each(|extent| stream.extend(extent));
        stream
    };
    Ok(streams.into_iter().rev().map(stream).collect())
}
