//! The kernel that `--kernel` names.

mod default;
mod local;
mod packaged;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::error::{Doing, Error, Result};
use crate::{Purpose, config, initramfs, modules, release};

/// Which kernel to boot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum KernelChoice {
    /// Debian's cloud kernel 6.12; where apt cannot give that, the kernel that the host runs.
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

/// Reads `--kernel`. What looks like a version is one; `./6.12` names a file.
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
    /// The user has named none, and this is the one that the host runs.
    is_hosts: bool,
}

#[derive(Clone, Debug)]
enum Modules {
    /// Already chosen, decompressed and archived in this file.
    Archived(PathBuf),
    /// Still to be looked for, near the kernel and in this cache.
    Unknown(Cache),
}

impl Cache {
    /// Finds a kernel, and fetches or unpacks it unless the cache has it already.
    pub fn kernel(&self, choice: &KernelChoice) -> Result<Kernel> {
        match choice {
            KernelChoice::Version(version) => packaged::get(self, version),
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

    /// An uncompressed initramfs with ptvmm's init and the modules that it needs on this kernel.
    /// A kernel whose modules cannot be found is taken to have the drivers built in.
    pub fn initramfs(&self) -> Result<Vec<u8>> {
        self.try_initramfs().map_err(|error| match error {
            Error::MissingOptions { .. } | Error::MissingDriver { .. } if self.is_hosts => {
                Error::HostKernel(format!(
                    "{error}\nThat is this host's kernel; {}",
                    default::cure()
                ))
            }
            error => error,
        })
    }

    fn try_initramfs(&self) -> Result<Vec<u8>> {
        self.check_config(Purpose::Command)?;
        let archive = match &self.modules {
            Modules::Archived(path) => fs::read(path).doing("read", path)?,
            Modules::Unknown(cache) => match local::module_directory(cache, &self.original)? {
                Some(directory) => initramfs::archive_modules(&modules::needed(&directory)?),
                None => Vec::new(),
            },
        };
        Ok(initramfs::with_init(&archive))
    }

    /// What to append to the [`initramfs`](Self::initramfs), for its init to load these drivers too.
    pub fn further_drivers(&self, names: &[&str]) -> Result<Vec<u8>> {
        const AFTER_THE_OTHERS: usize = 500;
        self.require_modules(names)?;
        Ok(initramfs::archive_modules_from(AFTER_THE_OTHERS, &self.modules(names)?))
    }

    /// Names the options that the kernel lacks, if its configuration lies in its tree or beside it.
    pub fn check_config(&self, purpose: Purpose) -> Result<()> {
        let name =
            self.original.file_name().and_then(|name| name.to_str()?.strip_prefix("vmlinuz-"));
        let installed = name.map(|release| format!("config-{release}"));
        let installed = installed.or(self.original.ends_with("vmlinuz").then(|| "config".into()));
        let installed = installed.map(|name| self.original.with_file_name(name));
        let mut files = local::tree_of(&self.original)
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

    /// The perf that has been built in the kernel's tree.
    pub fn perf(&self) -> Option<PathBuf> {
        let tree = local::tree_of(&self.original)?;
        // With `make O=`, a link leads to the source.
        ["tools/perf/perf", "source/tools/perf/perf"]
            .map(|it| tree.join(it))
            .into_iter()
            .find(|it| it.is_file())
    }

    /// Fails for a packaged kernel that has come without its modules, among which are `names`.
    pub(crate) fn require_modules(&self, names: &[&str]) -> Result<()> {
        match packaged::release(&self.original) {
            Some(release)
                if matches!(self.modules, Modules::Archived(_))
                    && self.module_directory()?.is_none() =>
            {
                Err(Error::NoModules(release.into(), names.join(" or ")))
            }
            _ => Ok(()),
        }
    }

    /// Those of the modules `names` that it has, and what they need, in the order to load them.
    pub(crate) fn modules(&self, names: &[&str]) -> Result<Vec<modules::Module>> {
        self.module_directory()?.map_or(Ok(Vec::new()), |it| modules::available(&it, names))
    }

    /// Its build tree, or where its modules are installed.
    pub(crate) fn module_directory(&self) -> Result<Option<PathBuf>> {
        match &self.modules {
            Modules::Archived(_) => Ok(packaged::module_directory(&self.original)),
            Modules::Unknown(cache) => local::module_directory(cache, &self.original),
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
