//! Builds records and other little-endian structures, field by field.

#[derive(Default)]
pub struct ByteBuilder(pub Vec<u8>);

impl ByteBuilder {
    /// Starts a record. [`Self::finish_record`] fills in its size.
    pub fn record(kind: u32, misc: u32) -> Self {
        Self::default().u32s([kind, misc])
    }

    pub fn u64s(mut self, u64s: impl IntoIterator<Item = u64>) -> Self {
        self.0.extend(u64s.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    pub fn u32s<const N: usize>(mut self, u32s: [u32; N]) -> Self {
        self.0.extend(u32s.into_iter().flat_map(u32::to_le_bytes));
        self
    }

    /// Appends `bytes`, and pads with zeros to a multiple of 8.
    pub fn padded(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self
    }

    /// Appends a padded C string.
    pub fn text(self, text: &[u8]) -> Self {
        self.padded(&[text, &[0]].concat())
    }

    /// Appends a `perf_header_string`: a length, and a padded C string.
    pub fn header_string(self, text: &str) -> Self {
        let text = Self::default().text(text.as_bytes()).0;
        let mut fields = self.u32s([text.len() as u32]);
        fields.0.extend(text);
        fields
    }

    pub fn finish_record(mut self) -> Vec<u8> {
        let size = u16::try_from(self.0.len()).expect("every part of a record is bounded");
        self.0[6..8].copy_from_slice(&size.to_le_bytes());
        self.0
    }
}
