//! A reader of perf.data that shares nothing with ptvmm's own.

use std::path::Path;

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
        const DATA_SECTION: usize = 40;
        const RECORD_AUX: usize = 11;
        const RECORD_AUXTRACE: usize = 71;
        const AUX_TRUNCATED: usize = 1;

        // With --kcore, perf writes a directory.
        let path = if path.is_dir() { &path.join("data") } else { path };
        let file = std::fs::read(path).expect("perf wrote its file");
        let field = |at: usize, len: usize| {
            file[at..at + len].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
        };
        let mut at = field(DATA_SECTION, 8);
        let end = at + field(DATA_SECTION + 8, 8);
        let mut recording = Self::default();
        while at < end {
            let mut next = at + field(at + 6, 2);
            assert!(next > at, "an empty record at {at}");
            match field(at, 4) {
                RECORD_AUX => {
                    let truncated = field(at + 24, 8) & AUX_TRUNCATED != 0;
                    recording.truncations += usize::from(truncated);
                    recording.stretches.push((field(at + 8, 8), field(at + 16, 8), truncated));
                }
                RECORD_AUXTRACE => {
                    let payload = &file[next..][..field(at + 8, 8)];
                    recording.trace.extend(payload);
                    next += payload.len();
                }
                _ => {}
            }
            at = next;
        }
        recording
    }
}
