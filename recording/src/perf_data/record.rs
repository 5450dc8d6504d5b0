//! Builds records, and the other structures of the format, field by field.

#[derive(Default)]
pub struct Fields(pub Vec<u8>);

impl Fields {
    /// A record's header. [`Fields::sealed`] fills in its size.
    pub fn record(kind: u32, misc: u32) -> Self {
        Self::default().halves([kind, misc])
    }

    pub fn words(mut self, words: impl IntoIterator<Item = u64>) -> Self {
        self.0.extend(words.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    pub fn halves<const N: usize>(mut self, halves: [u32; N]) -> Self {
        self.0.extend(halves.into_iter().flat_map(u32::to_le_bytes));
        self
    }

    /// `bytes`, and zeros up to the next whole word.
    pub fn padded(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(8), 0);
        self
    }

    pub fn text(self, text: &[u8]) -> Self {
        self.padded(&[text, &[0]].concat())
    }

    /// Text after its length, as the features have it.
    pub fn counted_text(self, text: &str) -> Self {
        let text = Self::default().text(text.as_bytes()).0;
        let mut fields = self.halves([text.len() as u32]);
        fields.0.extend(text);
        fields
    }

    pub fn sealed(mut self) -> Vec<u8> {
        let size = u16::try_from(self.0.len()).expect("every part of a record is bounded");
        self.0[6..8].copy_from_slice(&size.to_le_bytes());
        self.0
    }
}
