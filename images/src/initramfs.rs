//! The initramfs: the init built into this program, and one kernel's modules. It is put together at
//! each start, so a cache never holds the init of another ptvmm.

use std::collections::HashSet;
use std::path::Path;

use crate::Kernel;
use crate::archive::Archive;
use crate::error::Result;
use crate::modules::Module;

const INIT: &[u8] = include_bytes!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/ptvmm-init"));
/// The path and the contents of each shared library that the init and the suite need, if any.
const LIBRARIES: &[(&str, &[u8])] =
    include!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/libraries.rs"));
/// The kernel suite of `ptvmm test`.
pub const SUITE: &[u8] = include_bytes!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/ptvmm-suite"));

/// An uncompressed initramfs in the making.
pub struct Initramfs {
    start: Vec<u8>,
    files: Archive,
    directories: HashSet<String>,
}

impl Initramfs {
    /// With the kernel suite of `ptvmm test` as `/init`.
    pub fn with_suite() -> Self {
        Self::with(SUITE)
    }

    fn with(init: &[u8]) -> Self {
        Self { start: with_libraries(init), files: Archive::default(), directories: HashSet::new() }
    }

    /// With an init that loads `kernel`'s drivers for ptvmm's devices, and starts the system on the first disk.
    pub fn for_disk(kernel: &Kernel) -> Result<Self> {
        const DRIVERS: [&str; 7] =
            ["virtio_pci", "virtio_blk", "virtio_net", "virtio_rng", "virtiofs", "button", "evdev"];
        kernel.require_modules(&["virtio_blk"])?;
        let mut initramfs = Self::with(INIT);
        initramfs.add_modules(kernel, &DRIVERS)?;
        initramfs.add(protocol::BOOT_FROM_DISK, &[]);
        Ok(initramfs)
    }

    /// Adds an executable file, and the directories above it.
    pub fn add(&mut self, path: &str, contents: &[u8]) {
        let above: Vec<_> = Path::new(path).ancestors().skip(1).filter_map(Path::to_str).collect();
        above.into_iter().rev().skip(1).for_each(|directory| self.add_directory(directory));
        self.files.file(path, 0o755, contents);
    }

    /// Adds those of the modules `names` that `kernel` has, for the init to load.
    pub fn add_modules(&mut self, kernel: &Kernel, names: &[&str]) -> Result<()> {
        let mut directory = Archive::default();
        directory.directory(protocol::MODULE_DIRECTORY);
        self.start.extend(directory.into_bytes());
        self.start.extend(archive_modules(&kernel.modules(names)?));
        Ok(())
    }

    /// The archive.
    pub fn into_bytes(self) -> Vec<u8> {
        [self.start, self.files.into_bytes()].concat()
    }

    fn add_directory(&mut self, path: &str) {
        if self.directories.insert(path.into()) {
            self.files.directory(path);
        }
    }
}

/// The part that depends on the kernel. The init loads these files in the order of their names.
pub(crate) fn archive_modules(modules: &[Module]) -> Vec<u8> {
    archive_modules_from(0, modules)
}

pub(crate) fn archive_modules_from(first: usize, modules: &[Module]) -> Vec<u8> {
    let mut archive = Archive::default();
    for (index, Module { name, elf }) in (first..).zip(modules) {
        archive.file(&format!("{}/{index:03}-{name}.ko", protocol::MODULE_DIRECTORY), 0o644, elf);
    }
    archive.into_bytes()
}

pub(crate) fn with_init(archived_modules: &[u8]) -> Vec<u8> {
    let mut archive = Archive::default();
    archive.directory(protocol::MODULE_DIRECTORY);
    [&with_libraries(INIT), &archive.into_bytes(), archived_modules].concat()
}

fn with_libraries(init: &[u8]) -> Vec<u8> {
    let mut archive = Archive::default();
    let directory = LIBRARIES.first().and_then(|it| it.0.rsplit_once('/'));
    directory.inspect(|it| archive.directory(it.0));
    LIBRARIES.iter().for_each(|(path, contents)| archive.file(path, 0o755, contents));
    [minimal_initramfs(init), archive.into_bytes()].concat()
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
