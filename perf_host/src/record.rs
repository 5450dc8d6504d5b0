//! The records of the data ring.

use perf_event_open_sys::bindings as sys;

/// One record, with its header.
#[derive(Clone, Debug)]
pub struct Record(Vec<u8>);

/// A PERF_RECORD_AUX: some trace has been added to the AUX ring.
#[derive(Clone, Copy, Debug)]
pub struct Aux {
    /// Its position.
    pub offset: u64,
    /// Its length in bytes.
    pub size: u64,
    /// Any of the `PERF_AUX_FLAG` bits.
    pub flags: u64,
}

impl Record {
    /// `bytes` hold at least the header.
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    /// All its bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The header's `type`: one of the `PERF_RECORD` numbers.
    pub fn kind(&self) -> u32 {
        self.word_at(0) as u32
    }

    /// The header's `misc`.
    pub fn misc(&self) -> u32 {
        ((self.word_at(0) >> 32) as u16).into()
    }

    /// The header's `size`.
    pub fn size(&self) -> u16 {
        (self.word_at(0) >> 48) as u16
    }

    /// The word with this index after the header, or 0 beyond the end.
    pub fn word(&self, index: usize) -> u64 {
        self.word_at(index + 1)
    }

    /// Its fields, if it is an AUX record.
    pub fn aux(&self) -> Option<Aux> {
        let [offset, size, flags] = [0, 1, 2].map(|index| self.word(index));
        (self.kind() == sys::PERF_RECORD_AUX).then_some(Aux { offset, size, flags })
    }

    /// How many records or samples were dropped, if that is what it reports.
    pub fn lost(&self) -> Option<u64> {
        match self.kind() {
            sys::PERF_RECORD_LOST => Some(self.word(1)),
            sys::PERF_RECORD_LOST_SAMPLES => Some(self.word(0)),
            _ => None,
        }
    }

    fn word_at(&self, index: usize) -> u64 {
        self.0.as_chunks().0.get(index).map_or(0, |word| u64::from_ne_bytes(*word))
    }
}

impl Aux {
    /// The position after the trace.
    pub fn end(self) -> u64 {
        self.offset.wrapping_add(self.size)
    }

    /// The ring was full, and trace is missing after this.
    pub fn is_truncated(self) -> bool {
        self.has(sys::PERF_AUX_FLAG_TRUNCATED)
    }

    /// The ring is in overwrite mode.
    pub fn is_overwrite(self) -> bool {
        self.has(sys::PERF_AUX_FLAG_OVERWRITE)
    }

    /// The trace has gaps, in which the PMU was unavailable.
    pub fn is_partial(self) -> bool {
        self.has(sys::PERF_AUX_FLAG_PARTIAL)
    }

    fn has(self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}
