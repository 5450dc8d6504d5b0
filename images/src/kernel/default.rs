//! The default kernel: Debian's cloud kernel, or the host's own if that cannot be fetched.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Kernel, KernelChoice, debian, local};
use crate::cache::{Cache, Kind};
use crate::distribution::{Package, install_hint};
use crate::error::{Error, Result};
use crate::fetch::{Dependencies, Sources};

pub(super) fn get(cache: &Cache) -> Result<Kernel> {
    let version = KernelChoice::DEFAULT_VERSIONS[0];
    if let Some(kernel) = debian::cached(cache, version)? {
        return Ok(kernel);
    }
    // Skip the search after a recent failure, but only if the host's kernel is usable.
    if cache.has_failed_recently("kernel")
        && let Ok(kernel) = host_kernel(cache)
    {
        return Ok(kernel);
    }
    match debian::get(cache, version) {
        Err(error @ (Error::NoDownloader(_) | Error::NoSuchVersion { .. })) => {
            let kernel = host_kernel(cache)
                .map_err(|host_error| Error::NoKernel(error.into(), host_error.into()))?;
            cache.record_failure("kernel");
            Ok(kernel)
        }
        result => result,
    }
}

fn host_kernel(cache: &Cache) -> Result<Kernel> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let files = installed_paths("/".as_ref(), &release);
    let path = match files.iter().find(|it| File::open(it).is_ok()) {
        Some(readable) => readable.clone(),
        None => from_package(cache, &release).map_err(|_| {
            Error::HostKernel(match files.iter().find(|it| it.exists()) {
                Some(file) => {
                    format!("only root can read it; run `sudo chmod a+r {}`", file.display())
                }
                None => {
                    format!("Linux {release} is in neither /boot nor /lib/modules; {}", advice())
                }
            })
        })?,
    };
    Ok(Kernel { is_host_kernel: true, ..local::get(cache, &path)? })
}

/// The paths at which distributions install a kernel.
fn installed_paths(root: &Path, release: &str) -> [PathBuf; 3] {
    [
        format!("boot/vmlinuz-{release}"),
        format!("lib/modules/{release}/vmlinuz"),
        format!("usr/lib/modules/{release}/vmlinuz"),
    ]
    .map(|it| root.join(it))
}

/// Fetches the host kernel's package. Ubuntu lets only root read an installed kernel, though anyone
/// can read its modules.
fn from_package(cache: &Cache, release: &str) -> Result<PathBuf> {
    let name = format!("linux-image-{release}");
    let root = cache.get_or_build(Kind::Packages, &name, |writer, root| {
        let source = Sources::new(writer, &name).hosts()?;
        source.ok_or(Error::NoDownloader(name.clone()))?.fetch(&[&name], Dependencies::None, root)
    })?;
    let file = installed_paths(&root, release).into_iter().find(|it| it.exists());
    file.ok_or_else(|| super::bad_kernel(&root, "the package holds no vmlinuz"))
}

/// The advice for when the host's kernel is unusable.
pub(super) fn advice() -> String {
    format!("{}, and give its vmlinuz to --kernel", install_hint(Package::Kernel))
}
