//! Containment. The translator runs code that the guest has shaped in this very process, so each thread
//! gives up the system calls and the files that its job does not need. `docs/reference/security.md` has the threat model.

mod calls;
mod files;
mod violation;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::files::{Grant, Use};
use crate::error::Error;

/// A kind of thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The main thread, the API and stdio. It starts the others, so it has all that they do.
    Control,
    Vcpu,
    Events,
    /// The storage thread, with no share or with some.
    Disks,
    Shares,
    /// The writer of one recording.
    Recording,
}

/// The files that a run may touch once its guest has started.
#[derive(Default)]
pub struct Reach {
    /// Each, and whether the guest may change it.
    pub shares: Vec<(PathBuf, bool)>,
    /// The directories in which recordings may be made.
    pub outputs: Vec<PathBuf>,
    /// What is to be removed at the end.
    pub socket: Option<PathBuf>,
}

/// The default confines nothing. Clones share the rules.
#[derive(Clone, Default)]
pub struct Sandbox(Option<Arc<Rules>>);

struct Rules {
    shares: Vec<Grant>,
    /// Kept open, since some file systems forget a directory, and the rule with it.
    _others: Vec<Grant>,
    has_landlock: bool,
}

impl Sandbox {
    /// Confines the calling thread, and so all that it starts.
    pub fn enter(reach: &Reach) -> Result<Self, Error> {
        let share = |(path, is_writable): &(PathBuf, bool)| {
            Grant::new(path, if *is_writable { Use::Write } else { Use::Read })
        };
        let shares: Vec<_> = reach.shares.iter().filter_map(share).collect();
        // The host's events are described there.
        let read = ["/proc", "/sys"].map(|it| Grant::new(it.as_ref(), Use::Read));
        let written = reach.outputs.iter().map(|it| Grant::new(it, Use::Write));
        let removed = reach.socket.iter().map(|it| Grant::new(it.parent()?, Use::Remove));
        let others: Vec<_> = read.into_iter().chain(written).chain(removed).flatten().collect();

        violation::report_forbidden_calls().map_err(Error::Sandbox)?;
        let has_landlock = files::restrict(shares.iter().chain(&others)).map_err(Error::Sandbox)?;
        calls::restrict(Role::Control).map_err(Error::Sandbox)?;
        Ok(Self(Some(Arc::new(Rules { shares, _others: others, has_landlock }))))
    }

    /// Narrows the calling thread's rights to those of `role`. A writer names its `recording`.
    pub fn confine(&self, role: Role, recording: Option<&Path>) -> io::Result<()> {
        let Some(rules) = &self.0 else { return Ok(()) };
        match role {
            Role::Shares => _ = files::restrict(&rules.shares)?,
            Role::Recording => {
                let sources = rules.shares.iter().filter_map(Grant::for_reading);
                let own = recording.and_then(|path| Grant::new(path, Use::Write));
                let grants: Vec<_> = sources.chain(own).collect();
                files::restrict(&grants)?;
                files::keep_for_this_thread(grants);
            }
            _ => {}
        }
        calls::restrict(role)
    }

    /// What is in force.
    pub fn layers(&self) -> Vec<&'static str> {
        let layers = |rules: &Arc<Rules>| {
            ["seccomp"].into_iter().chain(rules.has_landlock.then_some("landlock"))
        };
        self.0.iter().flat_map(layers).collect()
    }
}

#[cfg(test)]
mod tests;
