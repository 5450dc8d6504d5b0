//! Debian's cloud kernels. An entry is the unpacked package, named by its release, with the vmlinux
//! and the init's modules added.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules, bad_kernel, installed_modules};
use crate::apt::{Apt, Dependencies};
use crate::cache::{Cache, Kind};
use crate::error::{Doing, Error, Result};
use crate::progress::Progress;
use crate::release::{self, PACKAGE_PREFIX};
use crate::{bzimage, initramfs, modules};

pub(super) fn get(cache: &Cache, version: &str) -> Result<Kernel> {
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    let builder = cache.builder()?;
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    Apt::new(&builder, &format!("Linux {version}"))?.with_lists(|apt| {
        let release = newest_on_offer(apt, version)?;
        let root = builder.build(Kind::Kernel, &release, |root| {
            apt.unpack(&[&format!("{PACKAGE_PREFIX}{release}")], Dependencies::None, root)?;
            prepare(root, &release)
        })?;
        Ok(kernel_in(&root, &release))
    })
}

fn cached(cache: &Cache, version: &str) -> Result<Option<Kernel>> {
    let entries = cache.entries_of(Kind::Kernel)?;
    let newest = release::newest(entries.iter().map(|entry| entry.name.as_str()), version);
    let entry = entries.iter().find(|entry| Some(entry.name.as_str()) == newest);
    Ok(entry.map(|entry| kernel_in(&entry.path, &entry.name)))
}

fn newest_on_offer(apt: &Apt, version: &str) -> Result<String> {
    let names = apt.names(PACKAGE_PREFIX)?;
    let releases = || names.iter().filter_map(|name| release::of_package(name));
    release::newest(releases(), version).map(str::to_owned).ok_or_else(|| {
        let mut choices = release::series(releases());
        choices.push("a bzImage or a build tree".into());
        Error::NoSuchVersion { wanted: version.into(), choices: choices.join(", ") }
    })
}

const VMLINUX: &str = "boot/vmlinux";
const MODULE_ARCHIVE: &str = "boot/modules.cpio";

fn kernel_in(root: &Path, release: &str) -> Kernel {
    Kernel {
        path: root.join(VMLINUX),
        original: root.join(format!("boot/vmlinuz-{release}")),
        modules: Modules::Archived(root.join(MODULE_ARCHIVE)),
    }
}

pub(super) fn module_directory(original: &Path) -> Option<PathBuf> {
    installed_modules(original.ancestors().nth(2)?, original.to_str()?.rsplit_once("vmlinuz-")?.1)
}

fn prepare(root: &Path, release: &str) -> Result<()> {
    let _progress = Progress::spinner(&format!("Preparing Linux {release}"));
    let Kernel { path, original, .. } = kernel_in(root, release);
    let image = fs::read(&original).doing("read", &original)?;
    let vmlinux = bzimage::vmlinux(&image).map_err(|problem| bad_kernel(&original, problem))?;
    fs::write(&path, vmlinux.unwrap_or(image)).doing("write", &path)?;

    let directory = installed_modules(root, release)
        .ok_or_else(|| bad_kernel(&original, "its package holds no modules"))?;
    let archive = initramfs::archive_modules(&modules::needed(&directory)?);
    let path = root.join(MODULE_ARCHIVE);
    fs::write(&path, archive).doing("write", &path)
}
