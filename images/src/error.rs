//! Errors from fetching and preparing images.

use std::io;
use std::path::{Path, PathBuf};

use crate::distribution::{Package, install_hint};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why a kernel or a package could not be provided.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    #[error("there is no cache directory: set HOME or XDG_CACHE_HOME")]
    NoCacheDirectory,
    #[error("cannot make the cache directory {}, which XDG_CACHE_HOME can move", path.display())]
    CacheDirectory { path: PathBuf, source: io::Error },
    #[error("cannot {action} {}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot fetch {0}, because this machine has neither apt nor curl; install curl{rest}", rest = alternative(.0))]
    NoDownloader(String),
    #[error("cannot {action}:\n{diagnostics}")]
    Tool { action: String, diagnostics: String },
    #[error("{0:?} is not the name of a Debian package")]
    PackageName(String),
    #[error("no cloud kernel {wanted} is on offer; pass --kernel with {choices}")]
    NoSuchVersion { wanted: String, choices: String, source: Option<Box<Error>> },
    #[error("there is no kernel to boot.\nDebian's: {0}\nThis host's: {1}")]
    NoKernel(Box<Error>, Box<Error>),
    #[error("{0}")]
    HostKernel(String),
    #[error(
        "Debian no longer offers the modules of Linux {0}, which has no {1} built in; choose another --kernel"
    )]
    NoModules(String, String),
    #[error(
        "Debian's perf cannot be fetched; {}, or give --perf the program",
        install_hint(Package::Perf)
    )]
    NoPerf { source: Option<Box<Error>> },
    #[error("kmod could not be fetched; install it, or try again with `ptvmm image build`")]
    NoKmod,
    #[error("{} is not a usable kernel: {problem}", path.display())]
    BadKernel { path: PathBuf, problem: String },
    #[error("{} is not a usable kernel module: {problem}", path.display())]
    BadModule { path: PathBuf, problem: String },
    #[error("the kernel in {} lacks {option}: build it in, or as a module", path.display())]
    MissingDriver { path: PathBuf, option: &'static str },
    #[error("the kernel {} lacks {}; `ptvmm image config` prints what to merge", path.display(), options.join(", "))]
    MissingOptions { path: PathBuf, options: Vec<&'static str> },
}

fn alternative(target: &str) -> String {
    match target {
        "perf" => format!(", {}, or give --perf the program", install_hint(Package::Perf)),
        _ if target.starts_with("Linux ") => ", or give --kernel a bzImage or a build tree".into(),
        _ => String::new(),
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: &'static str, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Error::Io { action, path: path.as_ref().into(), source: error.into() })
    }
}
