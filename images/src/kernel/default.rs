//! The kernel of a run that names none: Debian's, or else the one that the host runs.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Kernel, KernelChoice, local, packaged};
use crate::apt::{Apt, Dependencies};
use crate::cache::{Cache, Kind};
use crate::distribution::{Package, install_command};
use crate::error::{Error, Result};

pub(super) fn get(cache: &Cache) -> Result<Kernel> {
    let version = KernelChoice::DEFAULT_VERSIONS[0];
    if let Some(kernel) = packaged::cached(cache, version)? {
        return Ok(kernel);
    }
    // A failure is remembered only where the host's kernel then serves.
    if cache.is_known_absent("kernel")
        && let Ok(kernel) = running(cache)
    {
        return Ok(kernel);
    }
    match packaged::get(cache, version) {
        Err(error @ (Error::NoApt(_) | Error::NoSuchVersion { .. })) => {
            let kernel = running(cache).map_err(|own| Error::NoKernel(error.into(), own.into()))?;
            cache.note_absent("kernel");
            Ok(kernel)
        }
        result => result,
    }
}

fn running(cache: &Cache) -> Result<Kernel> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let files = files_of("/".as_ref(), &release);
    let path = match files.iter().find(|it| File::open(it).is_ok()) {
        Some(readable) => readable.clone(),
        None => from_package(cache, &release).map_err(|_| {
            Error::HostKernel(match files.iter().find(|it| it.exists()) {
                Some(file) => {
                    format!("only root can read it; run `sudo chmod a+r {}`", file.display())
                }
                None => format!("Linux {release} is in neither /boot nor /lib/modules; {}", cure()),
            })
        })?,
    };
    Ok(Kernel { is_hosts: true, ..local::get(cache, &path)? })
}

/// Where distributions install a kernel.
fn files_of(root: &Path, release: &str) -> [PathBuf; 3] {
    [
        format!("boot/vmlinuz-{release}"),
        format!("lib/modules/{release}/vmlinuz"),
        format!("usr/lib/modules/{release}/vmlinuz"),
    ]
    .map(|it| root.join(it))
}

/// Ubuntu keeps its installed kernels from users, but not their packages. The modules are readable.
fn from_package(cache: &Cache, release: &str) -> Result<PathBuf> {
    let name = format!("linux-image-{release}");
    let root = cache.get_or_build(Kind::Packages, &name, |builder, root| {
        Apt::new(builder, &name)?.with_lists(|apt| apt.unpack(&[&name], Dependencies::None, root))
    })?;
    let file = files_of(&root, release).into_iter().find(|it| it.exists());
    file.ok_or_else(|| super::bad_kernel(&root, "the package holds no vmlinuz"))
}

/// For a host whose own kernel will not do.
pub(super) fn cure() -> String {
    format!("{}, and give its vmlinuz to --kernel", install_command(Package::Kernel))
}
