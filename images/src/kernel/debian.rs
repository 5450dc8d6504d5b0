//! Debian's cloud kernels. A cache entry is named after the release, and holds the unpacked
//! packages, the vmlinux and an archive of the init's modules.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Kernel, Modules, installed_modules, local, release};
use crate::cache::{Cache, Kind};
use crate::error::{Context, Error, Result};
use crate::fetch::{Dependencies, Source, Sources};
use crate::progress::Progress;
use crate::{initramfs, modules};

/// The suites to search for a version that the host's sources lack.
const SUITES: [&str; 4] = ["stable-backports", "stable", "oldstable", "unstable"];

/// The name prefixes of one release's packages. `linux-image` held everything until 6.19, and is a
/// stub since.
const PACKAGE_PREFIXES: [&str; 4] = ["linux-image", "linux-binary", "linux-base", "linux-modules"];

pub(super) fn get(cache: &Cache, version: &str) -> Result<Kernel> {
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    let writer = cache.writer()?;
    if let Some(kernel) = cached(cache, version)? {
        return Ok(kernel);
    }
    let offered = RefCell::new(Vec::new());
    let fetch = |source: &(dyn Source + '_)| {
        let names = source.package_names("linux-")?;
        let releases = || names.iter().filter_map(|name| release::of_package(name));
        offered.borrow_mut().extend(releases().map(str::to_owned));
        let Some(release) = release::newest(releases(), version) else { return Ok(None) };
        let packages = PACKAGE_PREFIXES.map(|prefix| format!("{prefix}-{release}"));
        let packages: Vec<_> =
            packages.iter().filter(|it| names.contains(it)).map(String::as_str).collect();
        let root = writer.build(Kind::Kernel, release, |root| {
            source.unpack(&packages, Dependencies::None, root)?;
            prepare(root, release)
        })?;
        Ok(Some(kernel_in(&root, release)))
    };
    Sources::new(&writer, &format!("Linux {version}")).search(&SUITES, fetch, |source| {
        let mut choices = release::series(offered.borrow().iter().map(String::as_str));
        choices.push("a bzImage or a build tree".into());
        Error::NoSuchVersion { wanted: version.into(), choices: choices.join(", "), source }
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
        is_host_kernel: false,
    }
}

pub(super) fn module_directory(original: &Path) -> Option<PathBuf> {
    installed_modules(original.ancestors().nth(2)?, release(original)?)
}

/// The release in a file name of the form `vmlinuz-RELEASE`.
pub(super) fn release(original: &Path) -> Option<&str> {
    original.file_name()?.to_str()?.strip_prefix("vmlinuz-")
}

/// Adds the vmlinux and the module archive to the unpacked packages.
fn prepare(root: &Path, release: &str) -> Result<()> {
    let _progress = Progress::spinner(&format!("Preparing Linux {release}"));
    let Kernel { path, original, .. } = kernel_in(root, release);
    // Since 7.2, the package's maintainer script is what puts these into /boot.
    let boot = root.join("boot");
    fs::create_dir_all(&boot).context("create", &boot)?;
    for name in ["vmlinuz", "config"] {
        let file = root.join("usr/lib/modules").join(release).join(name);
        if file.exists() {
            fs::rename(&file, boot.join(format!("{name}-{release}"))).context("move", &file)?;
        }
    }
    local::unpack_bzimage(&original, &original, &path)?;

    // Debian removes an old series' modules before its image. Such a kernel can still run a
    // command.
    let modules = installed_modules(root, release).map(|it| modules::for_init(&it)).transpose()?;
    let archive = initramfs::archive_modules(&modules.unwrap_or_default());
    let path = root.join(MODULE_ARCHIVE);
    fs::write(&path, archive).context("write", &path)
}
