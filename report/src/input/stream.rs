//! Streams of packets that are stored as extents of a file, and the merging of overlapping
//! snapshots.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memchr::memmem;
use pt::packet::{PAD, PSB, find_psb};

use super::perf_data::{Extent, SampleId};

/// A reference TSC for streams that have none. It is near enough to any 56-bit value.
pub const NO_REFERENCE: u64 = 1 << 55;

/// The files that hold trace.
pub struct Source {
    pub file: File,
    /// The temporary file with the trace of compressed records.
    pub decompressed: Option<File>,
}

impl Source {
    fn append(&self, extent: Extent, bytes: &mut Vec<u8>) -> io::Result<()> {
        let start = bytes.len();
        bytes.resize(start + extent.len as usize, 0);
        let decompressed = self.decompressed.as_ref().filter(|_| extent.is_decompressed);
        decompressed.unwrap_or(&self.file).read_exact_at(&mut bytes[start..], extent.offset)
    }
}

/// One unbroken run of packets.
pub struct Stream {
    source: Arc<Source>,
    /// Each with the position in the stream at which it ends.
    extents: Vec<(u64, Extent)>,
    /// Its CPU or its thread.
    pub origin: SampleId,
    /// A nearby TSC, which supplies the bits that TSC packets lack.
    pub reference: u64,
}

impl Stream {
    pub fn new(source: &Arc<Source>, origin: SampleId, reference: u64) -> Self {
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
pub struct Snapshot {
    pub origin: SampleId,
    pub reference: u64,
    pub extent: Extent,
}

/// Merges one buffer's snapshots, given in time order, into streams that have each byte once.
///
/// A snapshot may overlap many earlier ones, but none ends after its successor. So the streams are
/// built backwards, and only the head of the current one is compared.
pub fn merge_snapshots(source: &Arc<Source>, snapshots: &[Snapshot]) -> io::Result<Vec<Stream>> {
    // The extents of each stream are in reverse, as are the streams.
    let mut streams: Vec<(&Snapshot, Vec<Extent>)> = Vec::new();
    // The current stream's head, from its first PSB on, and the number of bytes before that PSB.
    let (mut head, mut before_psb) = (Vec::new(), 0);
    for snapshot in snapshots.iter().rev() {
        let mut bytes = Vec::new();
        source.append(snapshot.extent, &mut bytes)?;
        let Some(first) = find_psb(&bytes) else {
            streams.insert(streams.len().saturating_sub(1), (snapshot, vec![snapshot.extent]));
            continue;
        };
        bytes.truncate(bytes.iter().rposition(|&it| it != PAD).map_or(0, |last| last + 1));
        if let Some(at) = memmem::rfind(&head, &bytes[first..]) {
            head.truncate(at + bytes.len() - first);
            continue;
        }
        let next = |&at: &usize| Some(at + PSB.len() + find_psb(&bytes[at + PSB.len()..])?);
        let overlap =
            std::iter::successors(Some(first), next).find(|&at| head.starts_with(&bytes[at..]));
        match (overlap, streams.last_mut()) {
            (Some(at), Some((_, extents))) => {
                if let Some(Extent { offset, len, .. }) = extents.last_mut() {
                    (*offset, *len) = (*offset + before_psb, *len - before_psb);
                }
                extents.push(Extent { len: at as u64, ..snapshot.extent });
            }
            _ => streams.push((snapshot, vec![snapshot.extent])),
        }
        (head, before_psb) = (bytes.split_off(first), first as u64);
    }
    let stream = |(last, extents): (&Snapshot, Vec<Extent>)| {
        let mut stream = Stream::new(source, last.origin, last.reference);
        extents.into_iter().rev().for_each(|extent| stream.extend(extent));
        stream
    };
    Ok(streams.into_iter().rev().map(stream).collect())
}
