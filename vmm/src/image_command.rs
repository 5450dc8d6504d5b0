//! `ptvmm image`: the cache of kernels and packages.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};

use images::{Cache, KernelChoice};
use indicatif::HumanBytes;

use crate::text::printable;

/// What to do with the cache.
#[derive(Debug, clap::Subcommand)]
pub enum ImageCommand {
    /// Fetch what the cache lacks of Linux 6.12, Linux 6.1 and perf, and print where they are
    Build {
        /// Prepare this kernel instead (repeatable)
        #[arg(long = "kernel", value_name = "FILE|DIR|VERSION")]
        kernels: Vec<OsString>,
        /// Unpack this Debian package instead, with its dependencies (repeatable; all go into
        /// one tree)
        #[arg(long = "package", value_name = "NAME")]
        packages: Vec<String>,
    },
    /// Print the kernel options that ptvmm needs, as a fragment for make to merge
    Config,
    /// Show what the cache holds
    List,
    /// Empty the cache
    Clean,
}

/// Why `ptvmm image` failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cache could not be read or changed.
    #[error(transparent)]
    Cache(#[from] images::Error),
    /// Stdout took no more.
    #[error("cannot write to stdout")]
    Output(#[from] io::Error),
}

/// Carries out `command` on the user's cache.
pub fn run(command: ImageCommand) -> Result<(), Error> {
    let cache = Cache::for_user()?;
    let result = match command {
        ImageCommand::Build { kernels, packages } => build(&cache, kernels, &packages),
        ImageCommand::Config => {
            io::stdout().write_all(images::KERNEL_CONFIG.as_bytes()).map_err(Error::from)
        }
        ImageCommand::List => list(&cache),
        ImageCommand::Clean => Ok(cache.clean()?),
    };
    match result {
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn build(cache: &Cache, mut kernels: Vec<OsString>, packages: &[String]) -> Result<(), Error> {
    cache.forget_absences()?;
    let is_default = kernels.is_empty() && packages.is_empty();
    if is_default {
        kernels.extend(KernelChoice::DEFAULT_VERSIONS.map(OsString::from));
    }
    let mut paths = Vec::new();
    for kernel in kernels {
        let kernel = cache.kernel(&kernel.into())?;
        // Finds out now whether the kernel has the drivers that a run needs.
        kernel.initramfs()?;
        cache.module_directory(&kernel)?;
        paths.push(kernel.path().to_owned());
    }
    if is_default {
        paths.push(cache.perf_directory()?.join("perf"));
    }
    if !packages.is_empty() {
        let names: Vec<_> = packages.iter().map(String::as_str).collect();
        paths.push(cache.packages(&names)?.root().to_owned());
    }
    for path in paths {
        io::stdout().write_all(&[path.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    }
    Ok(())
}

fn list(cache: &Cache) -> Result<(), Error> {
    let entries = cache.entries()?;
    if entries.is_empty() {
        crate::text::report(&format!(
            "{} is empty; `ptvmm image build` fills it",
            cache.root().display()
        ));
    }
    let width = entries.iter().map(|entry| entry.name.len()).max().unwrap_or(0);
    for entry in entries {
        let (kind, size) = (entry.kind.name(), HumanBytes(entry.size()?).to_string());
        let name = printable(entry.name.as_bytes());
        let path = printable(entry.path.as_os_str().as_encoded_bytes());
        writeln!(io::stdout(), "{kind:8}  {name:width$}  {size:>10}  {path}")?;
    }
    Ok(())
}
