//! Where packages come from: the machine's own apt sources, or else one suite of Debian's archive.

use std::path::{Path, PathBuf};

use crate::apt::{Apt, Dependencies};
use crate::cache::Builder;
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

/// Runs `task` on the machine's sources, and then on each of `suites`, until it finds what it wants.
/// `Err` within `Ok` says why a suite could not be searched, if none has it.
pub(crate) fn search<T>(
    builder: &Builder,
    goal: &str,
    suites: &[&'static str],
    task: impl Fn(&Apt) -> Result<Option<T>>,
) -> Result<std::result::Result<T, Option<Error>>> {
    let mut own = Apt::new(builder, goal)?;
    if let Some(found) = own.find(&task)? {
        return Ok(Ok(found));
    }
    let mirror = own.debian_mirror()?.unwrap_or_else(|| DEFAULT_MIRROR.into());
    let keyring = match keyring(builder, &own) {
        Ok(keyring) => keyring,
        Err(error) => return Ok(Err(Some(error))),
    };
    let mut failure = None;
    for &name in suites {
        let suite = Suite { name, mirror: &mirror, keyring: &keyring };
        match Apt::for_suite(builder, goal, &suite)?.find(&task) {
            Ok(Some(found)) => return Ok(Ok(found)),
            Ok(None) => {}
            Err(error @ Error::Tool { .. }) => _ = failure.get_or_insert(error),
            Err(error) => return Err(error),
        }
    }
    Ok(Err(failure))
}

/// Debian's keys: the machine's copy, or else the one that its own sources offer, as Ubuntu's do.
fn keyring(builder: &Builder, own: &Apt) -> Result<PathBuf> {
    let under = |root: &Path| KEYRINGS.map(|it| root.join(it)).into_iter().find(|it| it.exists());
    if let Some(installed) = under("/".as_ref()) {
        return Ok(installed);
    }
    let root = builder.scratch("keyring")?;
    own.unpack(&[KEYRING_PACKAGE], Dependencies::None, &root)?;
    Ok(under(&root).unwrap_or_else(|| root.join(KEYRINGS[0])))
}
