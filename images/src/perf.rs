//! Debian's perf, for hosts that have none.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::apt::Dependencies;
use crate::cache::{Cache, Kind};
use crate::error::{Doing, Error, Result};
use crate::{Packages, sources};

const PACKAGE: &str = "linux-perf";
const LAUNCHER_DIRECTORY: &str = "launcher";

impl Cache {
    /// Debian's perf with its libraries.
    pub fn perf_package(&self) -> Result<Packages> {
        let mut root = self.perf_directory()?;
        root.pop();
        Ok(Packages { root })
    }

    /// A directory for `PATH` that holds only `perf`, which runs Debian's with its libraries.
    pub fn perf_directory(&self) -> Result<PathBuf> {
        if self.entries_of(Kind::Perf)?.is_empty() && self.is_known_absent("perf") {
            return Err(Error::NoPerf { source: None });
        }
        let root = self.get_or_build(Kind::Perf, PACKAGE, |builder, root| {
            let found = sources::search(builder, "perf", &["stable"], |apt| {
                let dependencies =
                    if apt.is_own { Dependencies::AllButLibc } else { Dependencies::All };
                let is_offered = apt.names("linux-")?.iter().any(|it| it == PACKAGE);
                is_offered.then(|| apt.unpack(&[PACKAGE], dependencies, root)).transpose()
            });
            found?.map_err(|failure| {
                self.note_absent("perf");
                Error::NoPerf { source: failure.map(Box::new) }
            })?;
            let directory = root.join(LAUNCHER_DIRECTORY);
            let launcher = directory.join("perf");
            fs::create_dir(&directory)
                .and_then(|()| fs::write(&launcher, include_str!("perf.sh")))
                .and_then(|()| fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)))
                .doing("write", &launcher)
        })?;
        Ok(root.join(LAUNCHER_DIRECTORY))
    }
}
