//! A reader of perf.data that shares nothing with ptvmm's own, so that it can judge it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Where the file's header has the offset of the records, followed by their size.
const DATA_SECTION: usize = 40;

const LOST: u32 = 2;
const AUX: u32 = 11;
const AUXTRACE: u32 = 71;
const AUX_TRUNCATED: usize = 1;

pub enum Record {
    Lost,
    /// The kernel wrote this stretch of its buffer.
    Aux {
        offset: usize,
        size: usize,
        flags: usize,
    },
    /// perf saved trace at this place in the file.
    Trace {
        at: usize,
        size: usize,
    },
    Other,
}

/// Leaves the trace in the file, as a benchmark's is large.
pub fn records(file: &File) -> impl Iterator<Item = Record> {
    let word = move |at: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at as u64).expect("perf finished its file");
        usize::from_le_bytes(bytes)
    };
    let mut next = word(DATA_SECTION);
    let end = next + word(DATA_SECTION + 8);
    std::iter::from_fn(move || {
        let at = Some(next).filter(|&it| it < end)?;
        let (header, field) = (word(at), |index: usize| word(at + 8 + 8 * index));
        next += header >> 48;
        assert!(next > at, "an empty record at {at}");
        Some(match header as u32 {
            LOST => Record::Lost,
            AUX => Record::Aux { offset: field(0), size: field(1), flags: field(2) },
            AUXTRACE => {
                let (at, size) = (next, field(0));
                next += size;
                Record::Trace { at, size }
            }
            _ => Record::Other,
        })
    })
}

/// The trace in a perf.data file. That of several CPUs is mixed.
#[derive(Default)]
pub struct Recording {
    pub trace: Vec<u8>,
    /// How often the guest's kernel reported that its buffer was full.
    pub truncations: usize,
    /// The offset and size of each stretch that the kernel reported, and whether loss followed it.
    pub stretches: Vec<(usize, usize, bool)>,
}

impl Recording {
    pub fn read(path: &Path) -> Self {
        // With --kcore, perf writes a directory.
        let path = if path.is_dir() { &path.join("data") } else { path };
        let file = File::open(path).expect("perf wrote its file");
        let mut recording = Self::default();
        for record in records(&file) {
            match record {
                Record::Aux { offset, size, flags } => {
                    let truncated = flags & AUX_TRUNCATED != 0;
                    recording.truncations += usize::from(truncated);
                    recording.stretches.push((offset, size, truncated));
                }
                Record::Trace { at, size } => {
                    let mut piece = vec![0; size];
                    file.read_exact_at(&mut piece, at as u64).expect("perf saved the trace");
                    recording.trace.extend(piece);
                }
                Record::Lost | Record::Other => {}
            }
        }
        recording
    }
}
