//! The byte-range locks that the guest's owners hold on one file.

use rustix::io::{Errno, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockType {
    Shared,
    Exclusive,
}

impl LockType {
    /// None stands for `F_UNLCK`.
    pub fn from_raw(raw: u32) -> Result<Option<Self>> {
        match raw as i32 {
            libc::F_RDLCK => Ok(Some(Self::Shared)),
            libc::F_WRLCK => Ok(Some(Self::Exclusive)),
            libc::F_UNLCK => Ok(None),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn to_raw(kind: Option<Self>) -> u32 {
        (match kind {
            Some(Self::Shared) => libc::F_RDLCK,
            Some(Self::Exclusive) => libc::F_WRLCK,
            None => libc::F_UNLCK,
        }) as u32
    }
}

/// A range of bytes. `end` is exclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteRange {
    pub start: u64,
    pub end: u64,
}

impl ByteRange {
    pub const WHOLE: Self = Self { start: 0, end: 1 << 63 };

    /// From FUSE's inclusive bounds.
    pub fn new(first: u64, last: u64) -> Result<Self> {
        let is_valid = first <= last && last < Self::WHOLE.end;
        is_valid.then(|| Self { start: first, end: last + 1 }).ok_or(Errno::INVAL)
    }

    fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The parts of this range before and after `other`.
    fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let before = Self { end: self.end.min(other.start), ..self };
        let after = Self { start: self.start.max(other.end), ..self };
        [before, after].into_iter().filter(|range| range.start < range.end)
    }
}

/// A held lock. Its owner is a process for POSIX locks, and an open file for `flock` and OFD locks.
#[derive(Clone, Copy, Debug)]
pub struct Lock {
    pub owner: u64,
    pub fh: u64,
    pub pid: u32,
    pub kind: LockType,
    pub range: ByteRange,
}

#[derive(Default)]
pub struct LockList(Vec<Lock>);

impl LockList {
    pub fn all(&self) -> &[Lock] {
        &self.0
    }

    pub fn conflict(&self, owner: u64, kind: LockType, range: ByteRange) -> Option<Lock> {
        let excludes =
            |held: &Lock| kind == LockType::Exclusive || held.kind == LockType::Exclusive;
        let mut others = self.0.iter().filter(|held| held.owner != owner);
        others.find(|held| held.range.overlaps(range) && excludes(held)).copied()
    }

    pub fn is_exclusive(&self, owner: u64, range: ByteRange) -> bool {
        let mut own = self.0.iter().filter(|held| held.owner == owner);
        own.any(|held| held.kind == LockType::Exclusive && held.range.overlaps(range))
    }

    /// Replaces the owner's locks in that range, and merges the new one with adjacent ones of its
    /// type.
    pub fn insert(&mut self, mut new: Lock) {
        self.remove(new.owner, new.range);
        let ByteRange { start, end } = new.range;
        self.0.retain(|held| {
            let joins = (held.owner, held.kind) == (new.owner, new.kind)
                && (held.range.end == start || held.range.start == end);
            if joins {
                new.range.start = new.range.start.min(held.range.start);
                new.range.end = new.range.end.max(held.range.end);
            }
            !joins
        });
        self.0.push(new);
    }

    pub fn remove(&mut self, owner: u64, range: ByteRange) {
        let cut: Vec<_> = self
            .0
            .extract_if(.., |held| held.owner == owner && held.range.overlaps(range))
            .collect();
        for held in cut {
            self.0.extend(held.range.without(range).map(|range| Lock { range, ..held }));
        }
    }

    /// The parts of `span` that nobody has locked.
    pub fn gaps(&self, range: ByteRange) -> Vec<ByteRange> {
        let mut held: Vec<_> =
            self.0.iter().map(|it| it.range).filter(|it| it.overlaps(range)).collect();
        held.sort_by_key(|it| it.start);
        let (mut gaps, mut start) = (Vec::new(), range.start);
        for next in held.into_iter().chain([ByteRange { start: range.end, ..range }]) {
            if start < next.start {
                gaps.push(ByteRange { start, end: next.start });
            }
            start = start.max(next.end);
        }
        gaps
    }
}
