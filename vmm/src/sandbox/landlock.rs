//! Landlock: which files a thread may still access.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, make_bitflags,
};
use rustix::fs::{Mode, OFlags};

/// The first ABI with rules for truncation.
const VERSION: ABI = ABI::V3;

#[derive(Clone, Copy)]
pub enum Permission {
    Read,
    Write,
    Remove,
}

/// A directory, and what may be done beneath it.
pub struct PathRule(OwnedFd, Permission);

impl PathRule {
    /// Returns `None` for a missing directory. Whatever tries to use it reports the error.
    pub fn new(directory: &Path, permission: Permission) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Some(Self(rustix::fs::open(directory, flags, Mode::empty()).ok()?, permission))
    }

    pub fn read_only(&self) -> Option<Self> {
        Some(Self(self.0.try_clone().ok()?, Permission::Read))
    }

    fn rights(&self) -> BitFlags<AccessFs> {
        match self.1 {
            Permission::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Permission::Write => {
                AccessFs::from_all(VERSION)
                    & !make_bitflags!(AccessFs::{Execute | MakeChar | MakeBlock})
            }
            Permission::Remove => AccessFs::RemoveFile.into(),
        }
    }
}

/// Confines the calling thread, and returns whether Landlock is in force. ABI 1 is not used, since
/// it forbids all renames across directories.
pub fn restrict<'a>(rules: impl IntoIterator<Item = &'a PathRule>) -> io::Result<bool> {
    let restrict = || -> Result<_, RulesetError> {
        let ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::SoftRequirement)
            .handle_access(AccessFs::Refer)?
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(VERSION))?;
        let rules =
            rules.into_iter().map(|it| Ok::<_, RulesetError>(PathBeneath::new(&it.0, it.rights())));
        ruleset.create()?.add_rules(rules)?.restrict_self()
    };
    restrict().map(|status| status.ruleset != RulesetStatus::NotEnforced).map_err(io::Error::other)
}

/// Keeps the directories open until the thread ends.
pub fn keep_for_this_thread(rules: Vec<PathRule>) {
    thread_local!(static KEPT: RefCell<Vec<PathRule>> = const { RefCell::new(Vec::new()) });
    KEPT.set(rules);
}
