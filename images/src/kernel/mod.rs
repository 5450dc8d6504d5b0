//! Resolves `--kernel` to a loadable file and its modules.

mod bzimage;
pub(crate) mod config;
mod debian;
mod default;
mod local;
mod release;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::error::{Context, Error, Result};
use crate::{Purpose, initramfs, modules};

/// Which kernel to boot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum KernelChoice {
    /// Debian's cloud kernel 6.12, or the host's running kernel if apt cannot provide that.
    #[default]
    Default,
    /// Debian's newest cloud kernel of a version such as `6.12` or `6.1.0-47`.
    Version(String),
    /// A bzImage, a vmlinux or a build tree.
    Path(PathBuf),
}

impl KernelChoice {
    /// The versions in the default image. The first is booted unless another is chosen.
    pub const DEFAULT_VERSIONS: [&str; 2] = ["6.12", "6.1"];
}

/// Parses `--kernel`. Anything that looks like a version is taken as one, so write `./6.12` for a
/// file.
impl From<OsString> for KernelChoice {
    fn from(argument: OsString) -> Self {
        match argument.to_str() {
            Some(version) if release::is_version(version) => Self::Version(version.into()),
            _ => Self::Path(argument.into()),
        }
    }
}

/// A kernel that is ready to load.
#[derive(Clone, Debug)]
pub struct Kernel {
    path: PathBuf,
    original: PathBuf,
    modules: Modules,
    /// This is the host's running kernel, used as the fallback for the default.
    is_host_kernel: bool,
}

#[derive(Clone, Debug)]
enum Modules {
    /// A Debian kernel: the init's modules are already in this cpio archive.
    Archived(PathBuf),
    /// A local kernel: its modules are looked for on demand, near the kernel and in this cache.
    Local(Cache),
}

impl Cache {
    /// Finds a kernel, and fetches or unpacks it unless the cache has it already.
    pub fn kernel(&self, choice: &KernelChoice) -> Result<Kernel> {
        match choice {
            KernelChoice::Version(version) => debian::get(self, version),
            KernelChoice::Path(path) => local::get(self, path),
            KernelChoice::Default => default::get(self),
        }
    }
}

impl Kernel {
    /// The file to load: an ELF vmlinux, or a bzImage whose compression we do not know.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file as it was packaged or named, usually a bzImage.
    pub fn original(&self) -> &Path {
        &self.original
    }

    /// An uncompressed initramfs with ptvmm's init and the modules that it needs on this kernel. If
    /// no modules can be found, the drivers are assumed to be built in.
    pub fn initramfs(&self) -> Result<Vec<u8>> {
        self.try_initramfs().map_err(|error| match error {
            Error::MissingOptions { .. } | Error::MissingDriver { .. } if self.is_host_kernel => {
                Error::HostKernel(format!(
                    "{error}\nThat is this host's kernel; {}",
                    default::advice()
                ))
            }
            error => error,
        })
    }

    fn try_initramfs(&self) -> Result<Vec<u8>> {
        self.check_config(Purpose::Command)?;
        let archive = match &self.modules {
            Modules::Archived(path) => fs::read(path).context("read", path)?,
            Modules::Local(cache) => match local::module_directory(cache, &self.original)? {
                Some(directory) => initramfs::archive_modules(&modules::for_init(&directory)?),
                None => Vec::new(),
            },
        };
        Ok(initramfs::with_init(&archive))
    }

    /// An archive to append to the [`initramfs`](Self::initramfs), so that the init loads these
    /// drivers too.
    pub fn extra_drivers(&self, names: &[&str]) -> Result<Vec<u8>> {
        // Sorts after the modules that are already in the initramfs.
        const FIRST_INDEX: usize = 500;
        self.require_modules(names)?;
        Ok(initramfs::archive_modules_from(FIRST_INDEX, &self.modules(names)?))
    }

    /// Fails with the options that the kernel lacks. Passes if no configuration is found in its
    /// build tree or next to it.
    pub fn check_config(&self, purpose: Purpose) -> Result<()> {
        let installed = debian::release(&self.original).map(|release| format!("config-{release}"));
        let installed = installed.or(self.original.ends_with("vmlinuz").then(|| "config".into()));
        let installed = installed.map(|name| self.original.with_file_name(name));
        let mut files = local::build_tree(&self.original)
            .map(|tree| tree.join(".config"))
            .into_iter()
            .chain(installed);
        let config = files.find_map(|file| fs::read_to_string(file).ok());
        match config.map(|config| config::missing(&config, purpose)) {
            Some(options) if !options.is_empty() => {
                Err(Error::MissingOptions { path: self.original.clone(), options })
            }
            _ => Ok(()),
        }
    }

    /// The perf in the kernel's build tree, if it has been built.
    pub fn perf(&self) -> Option<PathBuf> {
        let tree = local::build_tree(&self.original)?;
        // With `make O=`, the `source` link points to the source tree.
        ["tools/perf/perf", "source/tools/perf/perf"]
            .map(|it| tree.join(it))
            .into_iter()
            .find(|it| it.is_file())
    }

    /// Fails if this is a Debian kernel whose modules package is no longer available. `names` are
    /// for the message.
    pub(crate) fn require_modules(&self, names: &[&str]) -> Result<()> {
        match debian::release(&self.original) {
            Some(release)
                if matches!(self.modules, Modules::Archived(_))
                    && self.module_directory()?.is_none() =>
            {
                Err(Error::NoModules(release.into(), names.join(" or ")))
            }
            _ => Ok(()),
        }
    }

    /// Those of `names` that the kernel has as modules, with their dependencies, in load order.
    pub(crate) fn modules(&self, names: &[&str]) -> Result<Vec<modules::Module>> {
        self.module_directory()?.map_or(Ok(Vec::new()), |it| modules::resolve(&it, names))
    }

    /// Its build tree, or where its modules are installed.
    pub(crate) fn module_directory(&self) -> Result<Option<PathBuf>> {
        match &self.modules {
            Modules::Archived(_) => Ok(debian::module_directory(&self.original)),
            Modules::Local(cache) => local::module_directory(cache, &self.original),
        }
    }
}

/// Where a kernel's modules are in the file system at `root`.
fn installed_modules(root: &Path, release: &str) -> Option<PathBuf> {
    let candidates = ["lib/modules", "usr/lib/modules"].map(|path| root.join(path).join(release));
    candidates.into_iter().find(|path| modules::is_module_directory(path))
}

fn bad_kernel(path: &Path, problem: impl Into<String>) -> Error {
    Error::BadKernel { path: path.into(), problem: problem.into() }
}
