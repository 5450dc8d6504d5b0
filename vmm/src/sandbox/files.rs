//! Landlock: which files a thread may still reach.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, make_bitflags,
};
use rustix::fs::{Mode, OFlags};

/// The first with rules for truncation.
const VERSION: ABI = ABI::V3;

#[derive(Clone, Copy)]
pub enum Use {
    Read,
    Write,
    Remove,
}

/// A directory, and what may be done beneath it.
pub struct Grant(OwnedFd, Use);

impl Grant {
    /// Whoever wants a directory that is missing will say so.
    pub fn new(directory: &Path, purpose: Use) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Some(Self(rustix::fs::open(directory, flags, Mode::empty()).ok()?, purpose))
    }

    pub fn for_reading(&self) -> Option<Self> {
        Some(Self(self.0.try_clone().ok()?, Use::Read))
    }

    fn rights(&self) -> BitFlags<AccessFs> {
        match self.1 {
            Use::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Use::Write => {
                AccessFs::from_all(VERSION)
                    & !make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock})
            }
            Use::Remove => AccessFs::RemoveFile.into(),
        }
    }
}

/// Says whether the host has Landlock. Its first version, which lets no file change directories, does not count.
pub fn restrict<'a>(grants: impl IntoIterator<Item = &'a Grant>) -> io::Result<bool> {
    let restrict = || -> Result<_, RulesetError> {
        let rules = Ruleset::default()
            .set_compatibility(CompatLevel::SoftRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(VERSION))?;
        let grants = grants
            .into_iter()
            .map(|it| Ok::<_, RulesetError>(PathBeneath::new(&it.0, it.rights())));
        rules.create()?.add_rules(grants)?.restrict_self()
    };
    restrict().map(|status| status.ruleset != RulesetStatus::NotEnforced).map_err(io::Error::other)
}

/// Keeps the directories open until the thread ends.
pub fn keep_for_this_thread(grants: Vec<Grant>) {
    thread_local!(static KEPT: RefCell<Vec<Grant>> = const { RefCell::new(Vec::new()) });
    KEPT.set(grants);
}
