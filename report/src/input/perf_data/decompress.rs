//! Decompresses the records of `perf record -z`. They form one Zstandard stream, which may be split
//! anywhere.

use zstd::stream::raw::{Decoder, Operation};

use super::Header;

/// How much is decompressed at a time.
const STEP: usize = 128 << 10;

#[derive(Default)]
pub struct Decompressor {
    decoder: Option<Decoder<'static>>,
    /// The start of the next record.
    pending: Vec<u8>,
}

impl Decompressor {
    /// Decompresses more of the stream, and passes each completed record to `visit`.
    pub fn decompress(
        &mut self,
        mut compressed: &[u8],
        mut visit: impl FnMut(Header, &[u8]) -> Option<()>,
    ) -> Option<()> {
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            none => none.insert(Decoder::new().ok()?),
        };
        loop {
            let held = self.pending.len();
            self.pending.resize(held + STEP, 0);
            let status = decoder.run_on_buffers(compressed, &mut self.pending[held..]).ok()?;
            self.pending.truncate(held + status.bytes_written);
            compressed = &compressed[status.bytes_read..];
            let mut rest = &self.pending[..];
            while rest.len() >= Header::SIZE {
                let header = Header::parse(rest)?;
                let Some((body, next)) = rest[Header::SIZE..].split_at_checked(header.body_len)
                else {
                    break;
                };
                visit(header, body)?;
                rest = next;
            }
            self.pending.drain(..self.pending.len() - rest.len());
            if compressed.is_empty() && status.bytes_written < STEP {
                return Some(());
            }
        }
    }

    pub fn ends_inside_a_record(&self) -> bool {
        !self.pending.is_empty()
    }
}
