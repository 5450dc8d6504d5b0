//! Debian's cloud kernels. An entry is the unpacked package, named by its release, with the vmlinux
//! and the init's modules added.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules, bad_kernel, installed_modules};
use crate::apt::Dependencies;
use crate::cache::{Cache, Kind};
use crate::error::{Doing, Error, Result};
use crate::progress::Progress;
use crate::{bzimage, initramfs, modules, release, sources};

/// Where a version is looked for that the machine's own sources lack.
const SUITES: [&str; 4] = ["stable-backports", "stable", "oldstable", "unstable"];

/// The packages of one release. The first held all of it until 6.19, and is a stub since.
const PARTS: [&str; 4] = ["linux-image", "linux-binary", "linux-base", "linux-modules"];

pub(super) fn get(cache: &Cache, version: &str) -> Result<Kernel> {
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    let builder = cache.builder()?;
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    let offered = RefCell::new(Vec::new());
    let found = sources::search(&builder, &format!("Linux {version}"), &SUITES, |apt| {
        let names = apt.names("linux-")?;
        let releases = || names.iter().filter_map(|name| release::of_package(name));
        offered.borrow_mut().extend(releases().map(str::to_owned));
        let Some(release) = release::newest(releases(), version) else { return Ok(None) };
        let parts = PARTS.map(|part| format!("{part}-{release}"));
        let parts: Vec<_> =
            parts.iter().filter(|it| names.contains(it)).map(String::as_str).collect();
        let root = builder.build(Kind::Kernel, release, |root| {
            apt.unpack(&parts, Dependencies::None, root)?;
            prepare(root, release)
        })?;
        Ok(Some(kernel_in(&root, release)))
    });
    found?.map_err(|failure| {
        let mut choices = release::series(offered.borrow().iter().map(String::as_str));
        choices.push("a bzImage or a build tree".into());
        let (choices, source) = (choices.join(", "), failure.map(Box::new));
        Error::NoSuchVersion { wanted: version.into(), choices, source }
    })
}

pub(super) fn cached(cache: &Cache, version: &str) -> Result<Option<Kernel>> {
    let entries = cache.entries_of(Kind::Kernel)?;
    let newest = release::newest(entries.iter().map(|entry| entry.name.as_str()), version);
    let entry = entries.iter().find(|entry| Some(entry.name.as_str()) == newest);
    Ok(entry.map(|entry| kernel_in(&entry.path, &entry.name)))
}

const VMLINUX: &str = "boot/vmlinux";
const MODULE_ARCHIVE: &str = "boot/modules.cpio";

fn kernel_in(root: &Path, release: &str) -> Kernel {
    Kernel {
        path: root.join(VMLINUX),
        original: root.join(format!("boot/vmlinuz-{release}")),
        modules: Modules::Archived(root.join(MODULE_ARCHIVE)),
        is_hosts: false,
    }
}

pub(super) fn module_directory(original: &Path) -> Option<PathBuf> {
    installed_modules(original.ancestors().nth(2)?, release(original)?)
}

pub(super) fn release(original: &Path) -> Option<&str> {
    original.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

fn prepare(root: &Path, release: &str) -> Result<()> {
    let _progress = Progress::spinner(&format!("Preparing Linux {release}"));
    let Kernel { path, original, .. } = kernel_in(root, release);
    // Since 7.2, installing the package is what puts these into /boot.
    let boot = root.join("boot");
    fs::create_dir_all(&boot).doing("create", &boot)?;
    for name in ["vmlinuz", "config"] {
        let file = root.join("usr/lib/modules").join(release).join(name);
        if file.exists() {
            fs::rename(&file, boot.join(format!("{name}-{release}"))).doing("move", &file)?;
        }
    }
    let image = fs::read(&original).doing("read", &original)?;
    let vmlinux = bzimage::vmlinux(&image).map_err(|problem| bad_kernel(&original, problem))?;
    fs::write(&path, vmlinux.unwrap_or(image)).doing("write", &path)?;

    // Debian drops the modules of an older series before its image, which can run a command alone.
    let modules = installed_modules(root, release).map(|it| modules::needed(&it)).transpose()?;
    let archive = initramfs::archive_modules(&modules.unwrap_or_default());
    let path = root.join(MODULE_ARCHIVE);
    fs::write(&path, archive).doing("write", &path)
}
