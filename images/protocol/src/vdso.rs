//! Reads the vDSO, which has no file.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

/// The vDSO of this process.
pub fn own_vdso() -> Option<Vec<u8>> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let range = maps.lines().find(|line| line.ends_with("[vdso]"))?.split(' ').next()?;
    let (start, end) = range.split_once('-')?;
    let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).ok());
    let mut bytes = vec![0; (end? - start?) as usize];
    File::open("/proc/self/mem").ok()?.read_exact_at(&mut bytes, start?).ok()?;
    Some(bytes)
}
