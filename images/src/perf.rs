//! Debian's perf, for hosts that have none.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::Packages;
use crate::apt::{Apt, Dependencies};
use crate::cache::{Cache, Kind};
use crate::error::{Doing, Result};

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
        let root = self.get_or_build(Kind::Perf, "linux-perf", |builder, root| {
            let mut apt = Apt::new(builder, "perf")?;
            apt.with_lists(|apt| apt.unpack(&["linux-perf"], Dependencies::AllButLibc, root))?;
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
