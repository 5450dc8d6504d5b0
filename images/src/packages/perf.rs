//! Debian's perf, for hosts that have none.

use std::fs;
use std::path::PathBuf;

use super::{Packages, write_wrapper};
use crate::cache::{Cache, Kind};
use crate::error::{Context, Error, Result};
use crate::fetch::{Dependencies, Source, Sources};

const PACKAGE: &str = "linux-perf";
const WRAPPER_DIRECTORY: &str = "launcher";

impl Cache {
    /// Debian's perf with its libraries.
    pub fn perf_package(&self) -> Result<Packages> {
        let mut root = self.perf_directory()?;
        root.pop();
        Ok(Packages { root })
    }

    /// A directory for `PATH` whose only file, `perf`, is a wrapper that runs Debian's perf with
    /// its libraries.
    pub fn perf_directory(&self) -> Result<PathBuf> {
        if self.entries_of(Kind::Perf)?.is_empty() && self.has_failed_recently("perf") {
            return Err(Error::NoPerf { source: None });
        }
        let root = self.get_or_build(Kind::Perf, PACKAGE, |writer, root| {
            let fetch = |source: &(dyn Source + '_)| {
                let dependencies =
                    if source.is_hosts() { Dependencies::AllButLibc } else { Dependencies::All };
                let is_offered = source.package_names("linux-")?.iter().any(|it| it == PACKAGE);
                is_offered.then(|| source.unpack(&[PACKAGE], dependencies, root)).transpose()
            };
            Sources::new(writer, "perf").search(&["stable"], fetch, |source| {
                self.record_failure("perf");
                Error::NoPerf { source }
            })?;
            let directory = root.join(WRAPPER_DIRECTORY);
            let wrapper = directory.join("perf");
            fs::create_dir(&directory)
                .and_then(|()| write_wrapper(&wrapper, include_str!("perf.sh")))
                .context("write", &wrapper)
        })?;
        Ok(root.join(WRAPPER_DIRECTORY))
    }
}
