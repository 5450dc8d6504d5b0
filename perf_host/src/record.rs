//! The records of the data ring that this crate asks for.

use perf_event_open_sys::bindings as sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    /// The AUX ring is filled up to `end`.
    Aux {
        end: u64,
        truncated: bool,
        partial: bool,
        overwrite: bool,
    },
    /// So many records did not fit, or samples were dropped.
    Lost(u64),
    Sample,
    Other,
}

impl Record {
    /// `words` are the first of those after the header.
    pub fn parse(kind: u32, words: [u64; 3]) -> Self {
        let flag = |flag: u32| words[2] & u64::from(flag) != 0;
        match kind {
            sys::PERF_RECORD_AUX => Self::Aux {
                end: words[0].wrapping_add(words[1]),
                truncated: flag(sys::PERF_AUX_FLAG_TRUNCATED),
                partial: flag(sys::PERF_AUX_FLAG_PARTIAL),
                overwrite: flag(sys::PERF_AUX_FLAG_OVERWRITE),
            },
            sys::PERF_RECORD_LOST => Self::Lost(words[1]),
            sys::PERF_RECORD_LOST_SAMPLES => Self::Lost(words[0]),
            sys::PERF_RECORD_SAMPLE => Self::Sample,
            _ => Self::Other,
        }
    }
}
