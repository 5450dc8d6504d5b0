//! The file that `--kernel` names, up to its first instruction.

use std::fs;

use images::{Cache, KernelChoice};
use zerocopy::IntoBytes;

use crate::{put, scratch};

pub fn run(bytes: &[u8]) -> bool {
    let directory = scratch();
    let (file, cache) =
        (directory.path().join("kernel"), Cache::at(directory.path().join("cache")).unwrap());
    fs::write(&file, bytes).unwrap();
    let Ok(kernel) = cache.kernel(&KernelChoice::Path(file)) else { return false };
    _ = kernel.extra_drivers(&[]);
    ptvmm::dry_run::loads_kernel(kernel.path())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let elf = elf();
    vec![bzimage(&lz4(&elf)), bzimage(b"a compression that we do not know"), elf]
}

/// One segment with a note that Linux owns and a banner, to be loaded at 2 MiB.
fn elf() -> Vec<u8> {
    const START: u64 = 2 << 20;
    let mut file = vec![0; 0x100];
    put(&mut file, 0, b"\x7FELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3E\0\x01");
    put(&mut file, 0x18, [START, 0x40].as_bytes());
    put(&mut file, 0x34, [0x40_u16, 0x38, 2].as_bytes());
    put(&mut file, 0x40, [1, 0, START, START, 0x100, 0x1000, 0].as_bytes());
    put(&mut file, 0x78, [4_u64, 0xC0, 0, 0, 20, 20, 4].as_bytes());
    put(&mut file, 0xC0, b"\x06\0\0\0\0\0\0\0\0\x01\0\0Linux\0\0\0Linux version 6.12.1 ");
    file
}

/// A legacy frame of one literal, followed by its length as in Linux's images.
fn lz4(plain: &[u8]) -> Vec<u8> {
    let block = [&[0xF0, u8::try_from(plain.len() - 15).unwrap()], plain].concat();
    let size = |bytes: &[u8]| (bytes.len() as u32).to_le_bytes();
    [b"\x02\x21\x4C\x18", &size(&block)[..], &block, &size(plain)].concat()
}

/// The offsets are those of Linux's boot protocol.
fn bzimage(payload: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 0x400];
    put(&mut file, 0x1F1, &[1]);
    put(&mut file, 0x202, b"HdrS\x0F\x02");
    put(&mut file, 0x20E, &[0, 1, 0, 1]);
    put(&mut file, 0x214, &(2_u32 << 20).to_le_bytes());
    put(&mut file, 0x22C, &i32::MAX.to_le_bytes());
    put(&mut file, 0x236, &[1, 0, 0xFF, 7]);
    put(&mut file, 0x24C, &(payload.len() as u32).to_le_bytes());
    put(&mut file, 0x258, &(2_u64 << 20).to_le_bytes());
    put(&mut file, 0x300, b"6.12.1 ");
    [&file, payload].concat()
}
