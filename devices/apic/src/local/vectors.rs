//! A set of interrupt vectors: IRR or ISR.

#[derive(Clone, Copy, Debug, Default)]
pub struct Vectors([u64; 4]);

impl Vectors {
    pub fn insert(&mut self, vector: u8) {
        self.0[usize::from(vector / 64)] |= 1 << (vector % 64);
    }

    pub fn remove(&mut self, vector: u8) {
        self.0[usize::from(vector / 64)] &= !(1 << (vector % 64));
    }

    pub fn highest(&self) -> Option<u8> {
        let word = self.0.iter().rposition(|&bits| bits != 0)?;
        Some(word as u8 * 64 + self.0[word].ilog2() as u8)
    }

    pub fn pop_highest(&mut self) -> Option<u8> {
        self.highest().inspect(|&vector| self.remove(vector))
    }

    /// One of the eight registers through which software reads the set.
    pub fn register(&self, index: u32) -> u32 {
        (self.0[index as usize / 2] >> (index % 2 * 32)) as u32
    }
}

impl From<[u64; 4]> for Vectors {
    fn from(words: [u64; 4]) -> Self {
        Self(words)
    }
}
