//! Extracts the vmlinux from a bzImage. The offsets are from Linux's
//! `Documentation/arch/x86/boot.rst`.

use crate::compression::Compression;

const SETUP_SECTS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const VERSION: usize = 0x206;
const KERNEL_VERSION: usize = 0x20e;
const XLOADFLAGS: usize = 0x236;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;
const XLF_KERNEL_64: u16 = 1;
/// The first protocol with `xloadflags`.
const OLDEST_VERSION: u16 = 0x20c;
const TRUNCATED: &str = "the file is truncated";

/// How much of a file [`is_bzimage`] needs.
pub(crate) const HEADER_SIZE: usize = 0x250;

pub(crate) fn is_bzimage(header: &[u8]) -> bool {
    field(header, MAGIC) == Ok(*b"HdrS")
}

/// The kernel's release, as `uname -r` would print it.
pub(crate) fn release(image: &[u8]) -> Option<&str> {
    let offset = usize::from(u16::from_le_bytes(field(image, KERNEL_VERSION).ok()?));
    let text = image.get(offset + SECTOR..).filter(|_| offset != 0)?;
    str::from_utf8(text.split(|&byte| byte == b' ' || byte == 0).next()?).ok()
}

/// The ELF kernel, or `None` if the compression is unknown and the image must decompress itself.
pub(crate) fn vmlinux(image: &[u8]) -> Result<Option<Vec<u8>>, String> {
    if u16::from_le_bytes(field(image, VERSION)?) < OLDEST_VERSION
        || u16::from_le_bytes(field(image, XLOADFLAGS)?) & XLF_KERNEL_64 == 0
    {
        return Err("it has no 64-bit entry point".into());
    }
    let setup_sectors = match field(image, SETUP_SECTS)? {
        [0] => 4,
        [sectors] => usize::from(sectors),
    };
    let offset = u32::from_le_bytes(field(image, PAYLOAD_OFFSET)?) as usize;
    let length = u32::from_le_bytes(field(image, PAYLOAD_LENGTH)?) as usize;
    let start = (setup_sectors + 1) * SECTOR + offset;
    let payload = image.get(start..start + length).ok_or(TRUNCATED)?;
    let Some(compression) = Compression::of(payload) else { return Ok(None) };

    // Every payload ends with its uncompressed size, which only gzip counts as part of the stream.
    let (stream, size) = payload.split_last_chunk().ok_or(TRUNCATED)?;
    let stream = if compression == Compression::Gzip { payload } else { stream };
    match compression.decompress(stream) {
        Ok(elf) if elf.len() == u32::from_le_bytes(*size) as usize => Ok(Some(elf)),
        Ok(_) => Err("its payload is damaged (wrong size)".into()),
        Err(error) => Err(format!("its payload is damaged ({error})")),
    }
}

fn field<const N: usize>(image: &[u8], offset: usize) -> Result<[u8; N], &'static str> {
    image.get(offset..).and_then(|rest| rest.first_chunk()).copied().ok_or(TRUNCATED)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn plain() -> Vec<u8> {
        (0..5000u32).flat_map(|n| (n / 3).to_le_bytes()).collect()
    }

    /// Payloads in the formats that Linux's `scripts/Makefile.lib` produces.
    fn payloads() -> [Vec<u8>; 4] {
        let plain = plain();
        let size = (plain.len() as u32).to_le_bytes();
        let all = |encoder: &mut dyn Read| {
            let mut bytes = Vec::new();
            encoder.read_to_end(&mut bytes).unwrap();
            bytes
        };
        let lz4_block = |part| {
            let block = lz4_flex::block::compress(part);
            [&(block.len() as u32).to_le_bytes()[..], &block].concat()
        };
        let lz4_blocks: Vec<_> = plain.chunks(8000).flat_map(lz4_block).collect();
        [
            all(&mut flate2::read::GzEncoder::new(&plain[..], flate2::Compression::fast())),
            [all(&mut liblzma::read::XzEncoder::new(&plain[..], 1)), size.into()].concat(),
            [&[0x02, 0x21, 0x4c, 0x18][..], &lz4_blocks, &size].concat(),
            [zstd::encode_all(&plain[..], 1).unwrap(), size.into()].concat(),
        ]
    }

    fn image_with(payload: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 2 * SECTOR + 16];
        let mut set =
            |offset: usize, bytes: &[u8]| image[offset..][..bytes.len()].copy_from_slice(bytes);
        set(SETUP_SECTS, &[1]);
        set(MAGIC, b"HdrS");
        set(VERSION, &[0x0f, 0x02]);
        set(KERNEL_VERSION, &[0x00, 0x01]);
        set(0x300, b"6.12.1-test (user@host) #1");
        set(XLOADFLAGS, &[1]);
        set(PAYLOAD_OFFSET, &[16]);
        set(PAYLOAD_LENGTH, &(payload.len() as u32).to_le_bytes());
        [&image, payload].concat()
    }

    #[test]
    fn unpacks_gzip_xz_lz4_and_zstd() {
        for payload in payloads() {
            let image = image_with(&payload);
            assert!(is_bzimage(&image[..HEADER_SIZE]));
            assert_eq!(release(&image), Some("6.12.1-test"));
            assert_eq!(vmlinux(&image), Ok(Some(plain())), "{:?}", Compression::of(&payload));
        }
    }

    #[test]
    fn leaves_other_compression_to_the_kernel() {
        assert_eq!(vmlinux(&image_with(b"BZh91AY&SY")), Ok(None));
    }

    #[test]
    fn rejects_a_truncated_file_or_payload() {
        for payload in payloads() {
            let image = image_with(&payload);
            for length in 0..image.len() {
                assert_eq!(vmlinux(&image[..length]), Err(TRUNCATED.into()), "{length}");
            }
            let error = vmlinux(&image_with(&payload[..payload.len() / 2])).unwrap_err();
            assert!(error.contains("damaged"), "{error}");
        }
    }
}
