//! The formats in which distributions compress kernels and modules.

use std::io::{self, BufRead, Read, Write};

/// No kernel is larger than the 1 GiB that x86-64 Linux maps for its own image.
pub(crate) const MAX_SIZE: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Xz,
    /// Also the legacy frame of `lz4 -l`, which is what Linux uses.
    Lz4,
    Zstd,
}

impl Compression {
    pub fn of(data: &[u8]) -> Option<Self> {
        match data {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x02, 0x21, 0x4c, 0x18, ..] | [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn decompress(self, data: &[u8]) -> io::Result<Vec<u8>> {
        let mut plain = Vec::new();
        copy_up_to(MAX_SIZE, self.decoder(data)?, &mut plain).map(|()| plain)
    }

    pub fn decoder<'a>(self, data: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(data)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(data)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(data)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(data)?),
        })
    }
}

/// Copies `from` to `to`, and fails if it has `limit` bytes or more.
pub(crate) fn copy_up_to(limit: u64, from: impl Read, to: &mut impl Write) -> io::Result<()> {
    if io::copy(&mut from.take(limit), to)? == limit {
        return Err(io::Error::other(format!("it unpacks to {} MiB or more", limit >> 20)));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_stream_is_refused() {
        let error = copy_up_to(2 << 20, io::repeat(0), &mut io::sink()).unwrap_err();
        assert_eq!(error.to_string(), "it unpacks to 2 MiB or more");
    }
}
