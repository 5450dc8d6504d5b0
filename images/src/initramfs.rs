//! The initramfs: the init built into this program, and one kernel's modules. It is put together at
//! each start, so a cache never holds the init of another ptvmm.

use crate::archive::Archive;
use crate::modules::Module;

const INIT: &[u8] = include_bytes!(env!("PTVMM_INIT"));

/// The part that depends on the kernel. The init loads these files in the order of their names.
pub(crate) fn archive_modules(modules: &[Module]) -> Vec<u8> {
    let mut archive = Archive::default();
    for (index, Module { name, elf }) in modules.iter().enumerate() {
        archive.file(&format!("{}/{index:03}-{name}.ko", protocol::MODULE_DIRECTORY), 0o644, elf);
    }
    archive.into_bytes()
}

pub(crate) fn with_init(archived_modules: &[u8]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.directory(protocol::MODULE_DIRECTORY);
    [&minimal_initramfs(INIT), &archive.into_bytes(), archived_modules].concat()
}

/// An uncompressed initramfs that holds a static program as `/init`, and a console for it.
pub fn minimal_initramfs(init: &[u8]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.directory("/dev");
    archive.character_device("/dev/console", 5, 1);
    // Rust's runtime opens this if the kernel has no console to give.
    archive.character_device("/dev/null", 1, 3);
    archive.file("/init", 0o755, init);
    archive.into_bytes()
}
