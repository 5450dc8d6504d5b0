//! Which of the guest's owners have locked which bytes of one file.

use rustix::io::{Errno, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Shared,
    Exclusive,
}

impl Kind {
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

/// Some bytes, up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const WHOLE: Self = Self { start: 0, end: 1 << 63 };

    pub fn new(first: u64, last: u64) -> Result<Self> {
        let is_valid = first <= last && last < Self::WHOLE.end;
        is_valid.then(|| Self { start: first, end: last + 1 }).ok_or(Errno::INVAL)
    }

    fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// What lies before `other`, and what lies after it.
    fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let before = Self { end: self.end.min(other.start), ..self };
        let after = Self { start: self.start.max(other.end), ..self };
        [before, after].into_iter().filter(|span| span.start < span.end)
    }
}

/// The owner is a process, or for flock's and OFD locks an open file.
#[derive(Clone, Copy, Debug)]
pub struct Lock {
    pub owner: u64,
    pub handle: u64,
    pub pid: u32,
    pub kind: Kind,
    pub span: Span,
}

#[derive(Default)]
pub struct Ranges(Vec<Lock>);

impl Ranges {
    pub fn all(&self) -> &[Lock] {
        &self.0
    }

    pub fn conflict(&self, owner: u64, kind: Kind, span: Span) -> Option<Lock> {
        let excludes = |held: &Lock| kind == Kind::Exclusive || held.kind == Kind::Exclusive;
        let mut others = self.0.iter().filter(|held| held.owner != owner);
        others.find(|held| held.span.overlaps(span) && excludes(held)).copied()
    }

    pub fn is_exclusive(&self, owner: u64, span: Span) -> bool {
        let mut own = self.0.iter().filter(|held| held.owner == owner);
        own.any(|held| held.kind == Kind::Exclusive && held.span.overlaps(span))
    }

    /// Replaces what the owner has there, and joins it to its neighbours.
    pub fn insert(&mut self, mut new: Lock) {
        self.remove(new.owner, new.span);
        let Span { start, end } = new.span;
        self.0.retain(|held| {
            let joins = (held.owner, held.kind) == (new.owner, new.kind)
                && (held.span.end == start || held.span.start == end);
            if joins {
                new.span.start = new.span.start.min(held.span.start);
                new.span.end = new.span.end.max(held.span.end);
            }
            !joins
        });
        self.0.push(new);
    }

    pub fn remove(&mut self, owner: u64, span: Span) {
        let cut: Vec<_> =
            self.0.extract_if(.., |held| held.owner == owner && held.span.overlaps(span)).collect();
        for held in cut {
            self.0.extend(held.span.without(span).map(|span| Lock { span, ..held }));
        }
    }

    /// The parts of `span` that nobody has locked.
    pub fn gaps(&self, span: Span) -> Vec<Span> {
        let mut held: Vec<_> =
            self.0.iter().map(|it| it.span).filter(|it| it.overlaps(span)).collect();
        held.sort_by_key(|it| it.start);
        let (mut gaps, mut start) = (Vec::new(), span.start);
        for next in held.into_iter().chain([Span { start: span.end, ..span }]) {
            if start < next.start {
                gaps.push(Span { start, end: next.start });
            }
            start = start.max(next.end);
        }
        gaps
    }
}
