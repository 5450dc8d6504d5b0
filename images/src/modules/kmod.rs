//! Lays out a kernel's modules for modprobe: in `lib/modules/RELEASE`, with depmod's indexes.
//!
//! A cache entry holds the indexes and symbolic links to the modules, so rebuilding a module does
//! not invalidate it.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::cache::{Cache, Kind};
use crate::error::{Context, Error, Result};
use crate::packages::write_wrapper;
use crate::progress::Progress;
use crate::{Kernel, modules};

const PROGRAMS: [&str; 6] = ["modprobe", "depmod", "insmod", "rmmod", "lsmod", "modinfo"];
/// The files that Kbuild writes and depmod reads.
const LISTS: [&str; 3] = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];

/// What a guest needs to load its kernel's modules.
#[derive(Clone, Debug)]
pub struct ModuleDirectory {
    /// The directory for `/lib/modules/RELEASE`. It is named after the release, and is its parent's
    /// only entry.
    pub path: PathBuf,
    /// The host's modprobe, or Debian's if the host has none.
    pub modprobe: PathBuf,
}

impl Cache {
    /// Indexes the modules of `kernel`, unless that is cached. Returns `None` if it has no modules,
    /// or there is no kmod.
    pub fn module_directory(&self, kernel: &Kernel) -> Result<Option<ModuleDirectory>> {
        let Some(source) = kernel.module_directory()? else { return Ok(None) };
        let source = source.canonicalize().context("locate", &source)?;
        let programs = match self.kmod() {
            // The host has no kmod, so the guest has no modprobe to use an index.
            Err(Error::NoDownloader(_)) => return Ok(None),
            programs => programs?,
        };
        let mtime = |name| source.join(name).metadata().and_then(|it| it.modified()).ok();
        let version = ["modules.dep.bin", "modules.order", "Module.symvers"].map(mtime);
        let entry = self.get_or_replace(Kind::Modules, &source, version, |entry| {
            index(&source, entry, &programs.join("depmod"))
        })?;
        let path = entry.join("lib/modules").read_dir().ok().and_then(|mut it| it.next()?.ok());
        Ok(path.map(|it| ModuleDirectory { path: it.path(), modprobe: programs.join("modprobe") }))
    }

    /// A directory with modprobe and depmod.
    fn kmod(&self) -> Result<PathBuf> {
        let search_path = env::var_os("PATH").unwrap_or_default();
        let mut directories =
            env::split_paths(&search_path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
        let has_both = |it: &PathBuf| PROGRAMS[..2].iter().all(|name| it.join(name).is_file());
        if let Some(directory) = directories.find(|it| it.is_absolute() && has_both(it)) {
            return Ok(directory);
        }
        if self.has_failed_recently("kmod") {
            return Err(Error::NoKmod);
        }
        let package = self.packages(&["kmod"]).inspect_err(|error| {
            if matches!(error, Error::Tool { .. }) {
                self.record_failure("kmod");
            }
        })?;
        let entry = self.get_or_build(Kind::Modules, "kmod", |_, entry| {
            write_wrappers(package.root(), entry).context("write in", entry)
        })?;
        Ok(entry.join("bin"))
    }
}

fn write_wrappers(package: &Path, entry: &Path) -> io::Result<()> {
    let kmod = if package.join("usr/bin/kmod").exists() { "usr/bin/kmod" } else { "bin/kmod" };
    symlink(package, entry.join("root"))?;
    ["bin", "names"].iter().try_for_each(|name| fs::create_dir(entry.join(name)))?;
    for name in PROGRAMS {
        symlink(Path::new("../root").join(kmod), entry.join("names").join(name))?;
        write_wrapper(&entry.join("bin").join(name), include_str!("kmod.sh"))?;
    }
    Ok(())
}

/// Fills `entry` with links and indexes, or leaves it empty if the kernel has no modules.
fn index(source: &Path, entry: &Path, depmod: &Path) -> Result<()> {
    let Some(release) = modules::release(source)? else { return Ok(()) };
    let _progress = Progress::spinner(&format!("Indexing the modules of Linux {release}"));
    let directory = entry.join("lib/modules").join(&release);
    let link = |target: &Path| {
        let link = directory.join(target.strip_prefix(source).unwrap_or(target));
        fs::create_dir_all(link.parent().unwrap_or(&directory)).context("create", &link)?;
        symlink(target, &link).context("create", &link)
    };
    if source.join("modules.dep.bin").exists() {
        let mut files = source.read_dir().context("read", source)?;
        return files.try_for_each(|file| link(&file.context("read", source)?.path()));
    }
    let files = modules::files(source)?.into_iter().chain(LISTS.map(|name| source.join(name)));
    files
        .filter(|file| file.starts_with(source) && file.exists())
        .try_for_each(|file| link(&file))?;
    let output = Command::new(depmod).arg("-b").arg(entry).arg(&release).output();
    let output = output.context("run", depmod)?;
    if output.status.success() {
        return Ok(());
    }
    Err(Error::Tool {
        action: format!("index the modules in {}", source.display()),
        diagnostics: String::from_utf8_lossy(&output.stderr).trim_end().into(),
    })
}
