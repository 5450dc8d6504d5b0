//! Searches for a package in the host's apt sources, and then in suites of Debian's archive.

use std::path::{Path, PathBuf};

use super::{Apt, Dependencies};
use crate::cache::CacheWriter;
use crate::error::{Error, Result};

const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const KEYRINGS: [&str; 2] = [
    "usr/share/keyrings/debian-archive-keyring.gpg",
    "usr/share/keyrings/debian-archive-keyring.pgp",
];

/// One suite of Debian's archive, such as `stable`.
pub(crate) struct Suite<'a> {
    pub name: &'static str,
    pub mirror: &'a str,
    pub keyring: &'a Path,
}

/// Runs `task` on the host's sources and then on each of `suites`, until it finds something.
///
/// If it never does, fails with the error that `not_found` makes. That is given the first error, if
/// any, that kept a suite from being searched.
pub(crate) fn search<T>(
    writer: &CacheWriter,
    target: &str,
    suites: &[&'static str],
    task: impl Fn(&Apt) -> Result<Option<T>>,
    not_found: impl FnOnce(Option<Box<Error>>) -> Error,
) -> Result<T> {
    let mut host_apt = Apt::new(writer, target)?;
    if let Some(found) = host_apt.find(&task)? {
        return Ok(found);
    }
    let mirror = host_apt.debian_mirror()?.unwrap_or_else(|| DEFAULT_MIRROR.into());
    let keyring = match keyring(writer, &host_apt) {
        Ok(keyring) => keyring,
        Err(error) => return Err(not_found(Some(error.into()))),
    };
    let mut failure = None;
    for &name in suites {
        let suite = Suite { name, mirror: &mirror, keyring: &keyring };
        match Apt::for_suite(writer, target, &suite)?.find(&task) {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => {}
            Err(error @ Error::Tool { .. }) => _ = failure.get_or_insert(error),
            Err(error) => return Err(error),
        }
    }
    Err(not_found(failure.map(Box::new)))
}

/// Debian's archive keyring: the installed one, or else the package from the host's sources, which
/// Ubuntu's have too.
fn keyring(writer: &CacheWriter, host_apt: &Apt) -> Result<PathBuf> {
    let under = |root: &Path| KEYRINGS.map(|it| root.join(it)).into_iter().find(|it| it.exists());
    if let Some(installed) = under("/".as_ref()) {
        return Ok(installed);
    }
    let root = writer.scratch("keyring")?;
    host_apt.unpack(&[KEYRING_PACKAGE], Dependencies::None, &root)?;
    Ok(under(&root).unwrap_or_else(|| root.join(KEYRINGS[0])))
}
