//! The initramfs for each kind of test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use images::{Cache, Initramfs, Kernel, LOADER, Packages};
use suite::ExtraFiles;
use util::{programs, text};

use crate::Error;

/// Builds an initramfs with the suite and what `extra_files` adds to it. `perf` is the user's `--perf`.
pub fn pack(
    extra_files: ExtraFiles,
    kernel: &Kernel,
    perf: Option<&Path>,
    cache: &Cache,
) -> Result<Vec<u8>, Error> {
    let mut initramfs = Initramfs::with_suite();
    match extra_files {
        ExtraFiles::Modules([]) => {}
        ExtraFiles::Modules(names) => initramfs.add_modules(kernel, names)?,
        ExtraFiles::Kernel => {
            let image = read(kernel.original())?;
            // kexec cannot load a vmlinux, so it is left out, and the tests report that.
            if !image.starts_with(b"\x7FELF") {
                initramfs.add(suite::KERNEL, &image);
                initramfs.add(suite::INITRAMFS, &Initramfs::with_suite().into_bytes());
            }
        }
        ExtraFiles::Perf => {
            if let Some((perf, package)) =
                find_perf(perf.map(Path::to_owned).or_else(|| kernel.perf()), cache)?
            {
                add_program(&mut initramfs, &perf, package)?;
            }
        }
    }
    Ok(initramfs.into_bytes())
}

/// Returns perf's path, and the package tree with its libraries if it is Debian's.
fn find_perf(
    named: Option<PathBuf>,
    cache: &Cache,
) -> Result<Option<(PathBuf, Option<Packages>)>, Error> {
    if let Some(named) = named {
        return Ok(Some((programs::named_perf(&named)?, None)));
    }
    Ok(match (cache.perf_package(), programs::perf()) {
        (Ok(package), _) => Some((package.path("usr/bin/perf"), Some(package))),
        (Err(_), Some(perf)) => Some((perf, None)),
        (Err(error), None) => {
            text::report(&format!("there is no perf to test with: {error}"));
            None
        }
    })
}

fn add_program(
    initramfs: &mut Initramfs,
    perf: &Path,
    package: Option<Packages>,
) -> Result<(), Error> {
    initramfs.add(suite::PERF, &read(perf)?);
    let loader = package.as_ref().map_or(LOADER.into(), Packages::loader);
    let mut list = Command::new(&loader);
    list.envs(package.map(|it| ("LD_LIBRARY_PATH", it.library_path()))).arg("--list").arg(perf);
    // A static program lists no libraries.
    let Ok(listing) = list.output() else { return Ok(()) };
    initramfs.add(LOADER, &read(&loader)?);
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        if let Some((name, rest)) = line.trim().split_once(" => ")
            && let Some((path, _address)) = rest.rsplit_once(" (")
            && !name.contains('/')
        {
            initramfs.add(&format!("{}/{name}", suite::LIBRARIES), &read(Path::new(path))?);
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    fs::read(path).map_err(Error::file("read", path))
}
