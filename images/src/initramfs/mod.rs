//! Builds the initramfs from the init that is embedded in ptvmm and one kernel's modules.
//!
//! It is built at every start and never cached, so it cannot contain the init of another version of
//! ptvmm.

mod newc;

use std::collections::HashSet;
use std::path::Path;

use self::newc::Archive;
use crate::Kernel;
use crate::error::Result;
use crate::modules::Module;

const INIT: &[u8] = include_bytes!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/ptvmm-init"));
/// The path and the contents of each shared library that the init and the suite need, if any.
const LIBRARIES: &[(&str, &[u8])] =
    include!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/libraries.rs"));
/// The kernel suite of `ptvmm test`.
pub const SUITE: &[u8] = include_bytes!(concat!(env!("PTVMM_GUEST_PROGRAMS"), "/ptvmm-suite"));

/// A builder for an uncompressed initramfs.
pub struct Initramfs {
    /// The archives of `/init`, its libraries and the modules, which precede `files`.
    base: Vec<u8>,
    files: Archive,
    directories: HashSet<String>,
}

impl Initramfs {
    /// An initramfs whose `/init` is the kernel suite of `ptvmm test`.
    pub fn with_suite() -> Self {
        Self::with_init_program(SUITE)
    }

    fn with_init_program(init: &[u8]) -> Self {
        Self { base: with_libraries(init), files: Archive::default(), directories: HashSet::new() }
    }

    /// An initramfs that loads `kernel`'s drivers for ptvmm's devices, and boots the system on the
    /// first disk.
    pub fn for_disk(kernel: &Kernel) -> Result<Self> {
        const DRIVERS: [&str; 7] =
            ["virtio_pci", "virtio_blk", "virtio_net", "virtio_rng", "virtiofs", "button", "evdev"];
        kernel.require_modules(&["virtio_blk"])?;
        let mut initramfs = Self::with_init_program(INIT);
        initramfs.add_modules(kernel, &DRIVERS)?;
        initramfs.add(protocol::BOOT_FROM_DISK, &[]);
        Ok(initramfs)
    }

    /// Adds an executable file, and the directories above it.
    pub fn add(&mut self, path: &str, contents: &[u8]) {
        let parents: Vec<_> =
            Path::new(path).ancestors().skip(1).filter_map(Path::to_str).collect();
        parents.into_iter().rev().skip(1).for_each(|directory| self.add_directory(directory));
        self.files.file(path, 0o755, contents);
    }

    /// Adds those of `names` that `kernel` has as modules, for the init to load.
    pub fn add_modules(&mut self, kernel: &Kernel, names: &[&str]) -> Result<()> {
        let mut directory = Archive::default();
        directory.directory(protocol::MODULE_DIRECTORY);
        self.base.extend(directory.into_bytes());
        self.base.extend(archive_modules(&kernel.modules(names)?));
        Ok(())
    }

    /// Finishes the archive.
    pub fn into_bytes(self) -> Vec<u8> {
        [self.base, self.files.into_bytes()].concat()
    }

    fn add_directory(&mut self, path: &str) {
        if self.directories.insert(path.into()) {
            self.files.directory(path);
        }
    }
}

/// Archives modules under numbered names, since the init loads them in the order of their names.
pub(crate) fn archive_modules(modules: &[Module]) -> Vec<u8> {
    archive_modules_from(0, modules)
}

/// Like [`archive_modules`], with numbers that start at `first`.
pub(crate) fn archive_modules_from(first: usize, modules: &[Module]) -> Vec<u8> {
    let mut archive = Archive::default();
    for (index, Module { name, elf }) in (first..).zip(modules) {
        archive.file(&format!("{}/{index:03}-{name}.ko", protocol::MODULE_DIRECTORY), 0o644, elf);
    }
    archive.into_bytes()
}

/// The initramfs for running a command: ptvmm's init, followed by `archived_modules`.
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
    // Rust's runtime opens this for stdio if the kernel has no console.
    archive.character_device("/dev/null", 1, 3);
    archive.file("/init", 0o755, init);
    archive.into_bytes()
}
