//! The formats in which distributions compress kernels and modules.

use std::io::{self, ErrorKind, Read};

/// No kernel is larger than the 1 GiB that x86-64 Linux maps for its own image.
const MAX_SIZE: u64 = 1 << 30;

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
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(data)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new(data)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(data)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(data)?),
        };
        let mut plain = Vec::new();
        if decoder.take(MAX_SIZE).read_to_end(&mut plain)? as u64 == MAX_SIZE {
            return Err(ErrorKind::FileTooLarge.into());
        }
        Ok(plain)
    }
}
