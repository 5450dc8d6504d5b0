//! One thread's call stack, inferred from its branches.
//!
//! A trace has no stack pointer. So each frame keeps its return address, and a transfer that is not
//! a call is matched against those addresses, or else against the frames' functions.

use introspect::is_kernel_address;

use super::suspended::{Key, SuspendedStacks};
use crate::decode::functions::{Site, StackRole};

/// A deeper stack loses frames from its middle.
const MAX_FRAMES: usize = 1 << 18;

/// Each transfer adds this many frames to the search budget, which keeps the total time linear.
const SEARCH_BUDGET: usize = 32;

/// The length of SYSCALL and INT 0x80. A restarted system call returns that much earlier.
pub const SYSCALL_LEN: u64 = 2;

/// How control reached an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// A direct jump, or no branch at all.
    Jump,
    IndirectJump,
    /// A call, with its return address.
    Call(u64),
    Return,
    /// A system call or an interrupt, whose entry frame has just been pushed.
    Entry,
    FarReturn,
    /// From code that is not traced.
    Resumption,
    /// From code that could not be decoded.
    Recovery,
    /// From a gap in the trace.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Call,
    /// A call within a function, as a retpoline makes.
    Local,
    /// Its function has returned, though not to the frame below: a signal's handler, say.
    Returned,
    /// A system call or an interrupt. An interrupt may come between a transfer and its target, and
    /// then holds that transfer.
    KernelEntry(Option<Transfer>),
}

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    kind: Kind,
    /// `None` until it runs an instruction.
    pub site: Option<Site>,
    /// The function that jumped to this one, whose cold part this may be.
    jumped_from: Option<u32>,
    pub in_kernel: bool,
    /// How many kernel entries the stack has, up to and including this frame.
    pub entries: u32,
    /// It is the kernel entry of an interrupt or an exception, so it returns to an instruction that
    /// has not run.
    pub is_interrupt: bool,
    pub returns_to: Option<u64>,
    /// Where a `longjmp` would resume it.
    pub longjmp_target: Option<u64>,
}

impl Frame {
    /// The function to show for it.
    pub fn label(&self) -> Option<u32> {
        self.site.filter(|_| self.kind != Kind::Local).map(|site| site.label)
    }

    pub fn is_kernel_entry(&self) -> bool {
        matches!(self.kind, Kind::KernelEntry(_))
    }

    pub fn function(&self) -> Option<u32> {
        self.site?.function
    }

    fn role(&self) -> StackRole {
        self.site.map_or(StackRole::Plain, |site| site.role)
    }
}

#[derive(Default)]
pub struct ThreadStack {
    /// The user's come before the kernel's.
    frames: Vec<Frame>,
    /// How many frames are unchanged since the last [`take_unchanged`](Self::take_unchanged).
    unchanged: usize,
    /// A transfer that cannot be resolved until its target's function is known.
    deferred: Option<Transfer>,
    search_budget: usize,
}

/// The target of a transfer, and its process.
pub struct Target<'a> {
    pub ip: u64,
    /// `None` if an interrupt came first.
    pub site: Option<Site>,
    pub pid: u32,
    pub suspended: &'a mut SuspendedStacks,
}

impl ThreadStack {
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// How many system calls, interrupts and signal handlers are under way.
    pub fn entries(&self) -> u32 {
        self.frames.last().map_or(0, |it| it.entries)
    }

    /// How many of the outermost frames are unchanged since the last call.
    pub fn take_unchanged(&mut self) -> usize {
        std::mem::replace(&mut self.unchanged, self.frames.len())
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops the user frames at an exec. The kernel's remain.
    pub fn drop_user_frames(&mut self) {
        self.frames.drain(..self.user_frames());
        self.unchanged = 0;
    }

    /// Pushes the frame of a system call or an interrupt that will return to `address`.
    pub fn push_kernel_entry(&mut self, address: u64, is_interrupt: bool) {
        let kind = Kind::KernelEntry(self.deferred.take());
        self.push(kind, None, address, Some(address));
        self.frames.last_mut().into_iter().for_each(|it| it.is_interrupt = is_interrupt);
    }

    /// Applies a transfer whose target the trace does not show.
    pub fn leave(&mut self, transfer: Transfer) {
        match (transfer, self.frames.last()) {
            (Transfer::Call(next), _) => self.push(Kind::Call, None, next, Some(next)),
            (Transfer::Return, Some(top)) if !top.is_kernel_entry() => self.pop(),
            (Transfer::FarReturn, _) => self.truncate(self.user_frames()),
            _ => {}
        }
    }

    /// Applies a transfer to `target`.
    pub fn arrive(&mut self, transfer: Transfer, target: &mut Target<'_>) {
        let (ip, site) = (target.ip, target.site);
        self.search_budget += SEARCH_BUDGET;
        if !is_kernel_address(ip) && self.frames.last().is_some_and(|top| top.in_kernel) {
            self.truncate(self.user_frames());
        }
        match transfer {
            Transfer::Jump => self.continue_at(target),
            Transfer::Call(next) => {
                self.push(Kind::Call, None, ip, Some(next));
                self.continue_at(target);
            }
            Transfer::Entry => self.enter(target),
            Transfer::Unknown if self.frames.is_empty() => self.enter(target),
            Transfer::Unknown => self.switch_stack(target),
            Transfer::IndirectJump if site.is_some_and(|it| it.is_start || self.is_in(it)) => {
                self.continue_at(target)
            }
            _ => match (self.return_by_address(transfer, target), site) {
                (Some(Kind::KernelEntry(Some(deferred))), _) => self.arrive(deferred, target),
                (Some(_), _) => self.continue_at(target),
                (None, None) => self.deferred = Some(transfer),
                (None, Some(site)) => self.resolve_unexpected(transfer, site, target),
            },
        }
    }

    /// Unwinds to the frame that expects to continue at the target, in this stack or a suspended
    /// one. Returns the kind of that frame.
    fn return_by_address(&mut self, transfer: Transfer, target: &mut Target<'_>) -> Option<Kind> {
        let (ip, is_far) =
            (target.ip, !matches!(transfer, Transfer::Return | Transfer::IndirectJump));
        let returns = move |frame: &Frame| {
            frame.returns_to == Some(ip)
                || is_far
                    && frame.is_kernel_entry()
                    && frame.returns_to == Some(ip.wrapping_add(SYSCALL_LEN))
        };
        let expects = move |frame: &Frame| returns(frame) || frame.longjmp_target == Some(ip);
        let index = match self.search(ip, expects) {
            Some(index) => {
                // The skipped frames may be a coroutine that was not recognised when it was
                // entered.
                if transfer == Transfer::IndirectJump && returns(&self.frames[index]) {
                    let mut skipped = self.frames[index..].to_vec();
                    skipped[0].returns_to = None;
                    target.suspended.add(target.pid, skipped);
                }
                index
            }
            None => {
                self.resume(Key::Address(ip), target)?;
                self.frames.iter().rposition(expects)?
            }
        };
        let frame = self.frames[index];
        self.truncate(index + usize::from(!returns(&frame)));
        Some(if returns(&frame) { frame.kind } else { Kind::Call })
    }

    /// Applies a transfer that no frame's return address matches, by heuristics.
    fn resolve_unexpected(&mut self, transfer: Transfer, site: Site, target: &mut Target<'_>) {
        let Some(&top) = self.frames.last() else { return self.enter(target) };
        let in_kernel = is_kernel_address(target.ip);
        match transfer {
            Transfer::Return if top.kind == Kind::Local => {
                self.pop();
                self.continue_at(target);
            }
            Transfer::Return if self.unwind_to(site, target.ip, 1) => self.continue_at(target),
            // The caller is unknown, or this is a signal handler that the kernel called.
            Transfer::Return if top.returns_to.is_none() && !top.is_kernel_entry() => {
                self.pop();
                self.push(Kind::Returned, Some(site), target.ip, None);
            }
            Transfer::Return if in_kernel => {
                self.pop();
                self.continue_at(target);
            }
            Transfer::Return => self.switch_stack(target),
            Transfer::IndirectJump => {
                let Some(function) = site.function.filter(|_| !in_kernel) else {
                    return self.continue_at(target);
                };
                if self.unwind_to(site, target.ip, 1) {
                    self.continue_at(target);
                } else if self.resume(Key::Function(function), target).is_some() {
                    self.unwind_to(site, target.ip, 0);
                    self.continue_at(target);
                } else if site.is_named || top.site.is_some_and(|it| it.dso != site.dso) {
                    self.switch_stack(target);
                } else {
                    // In a stripped file, this is how a jump to a function's cold part looks.
                    self.continue_at(target);
                }
            }
            Transfer::FarReturn if in_kernel && self.is_in(site) => self.continue_at(target),
            _ if self.unwind_to(site, target.ip, 0) => self.continue_at(target),
            Transfer::FarReturn if in_kernel => {
                self.search(target.ip, Frame::is_kernel_entry)
                    .into_iter()
                    .for_each(|entry| self.truncate(entry));
                self.continue_at(target);
            }
            _ if in_kernel => {
                // perf stops the trace of a task, and starts it again, in callees of the scheduler.
                let scheduler =
                    self.search(target.ip, |frame| frame.role() == StackRole::Schedules);
                scheduler.into_iter().for_each(|index| self.truncate(index + 1));
                self.enter(target);
            }
            _ if site.is_start || site.function.is_none() => self.enter_callback(target),
            _ => self.switch_stack(target),
        }
    }

    /// Enters a function that undecoded code has called, as the kernel calls a signal handler.
    fn enter_callback(&mut self, target: &Target<'_>) {
        if let [.., last, entry] = &self.frames[..]
            && entry.is_kernel_entry()
            && last.returns_to.is_none()
            && (last.kind == Kind::Returned
                || entry.kind == Kind::KernelEntry(Some(Transfer::Return)))
        {
            self.truncate(self.frames.len() - 2);
        }
        self.enter(target);
    }

    /// Unwinds to the innermost frame of the site's function that is at least `depth` below the
    /// top, and says whether there was one. A function's first instruction never matches.
    fn unwind_to(&mut self, site: Site, ip: u64, depth: usize) -> bool {
        if site.is_start || site.function.is_none() {
            return false;
        }
        let (mut skipped, mut callee) = (0, StackRole::Plain);
        let found = self.search(ip, |frame| {
            let is_done =
                std::mem::replace(&mut callee, frame.role()) == StackRole::ResumesUnwinding;
            skipped += 1;
            skipped > depth && !is_done && frame.function() == site.function
        });
        found.inspect(|index| self.truncate(index + 1)).is_some()
    }

    /// The index of the innermost matching frame. The search stays on `ip`'s side of the boundary
    /// between kernel and user frames.
    fn search(&mut self, ip: u64, mut predicate: impl FnMut(&Frame) -> bool) -> Option<usize> {
        let in_kernel = is_kernel_address(ip);
        for (index, frame) in self.frames.iter().enumerate().rev() {
            if frame.in_kernel != in_kernel {
                break;
            }
            if predicate(frame) {
                return Some(index);
            }
            self.search_budget = self.search_budget.checked_sub(1)?;
        }
        None
    }

    /// Swaps this stack with the suspended one that has `key`, if there is one.
    fn resume(&mut self, key: Key, target: &mut Target<'_>) -> Option<()> {
        let frames = target.suspended.take(target.pid, key)?;
        target.suspended.add(target.pid, std::mem::replace(&mut self.frames, frames));
        self.unchanged = 0;
        Some(())
    }

    /// Suspends this stack, and continues on an unknown one.
    fn switch_stack(&mut self, target: &mut Target<'_>) {
        self.truncate(self.user_frames());
        target.suspended.add(target.pid, std::mem::take(&mut self.frames));
        self.unchanged = 0;
        self.enter(target);
    }

    fn is_in(&self, site: Site) -> bool {
        let is_own = |top: &Frame| [top.function(), top.jumped_from].contains(&site.function);
        site.function.is_some() && self.frames.last().is_some_and(is_own)
    }

    /// Pushes a frame whose caller is unknown.
    fn enter(&mut self, target: &Target<'_>) {
        self.push(Kind::Call, target.site, target.ip, None);
    }

    /// Moves the top frame to the target, which after a tail call is in another function.
    fn continue_at(&mut self, target: &Target<'_>) {
        let Some(site) = target.site else { return };
        let in_kernel = is_kernel_address(target.ip);
        let Some((top, callers)) = self
            .frames
            .split_last_mut()
            .filter(|(top, _)| !top.is_kernel_entry() && top.in_kernel == in_kernel)
        else {
            return self.enter(target);
        };
        let (old_label, caller) = (top.label(), callers.last_mut());
        match top.site.replace(site) {
            Some(old) if old.function == site.function => {}
            Some(old) => {
                (top.jumped_from, top.kind) =
                    (old.function, if top.kind == Kind::Local { Kind::Call } else { top.kind })
            }
            None if !site.is_start
                && site.function.is_some()
                && caller.as_ref().is_some_and(|it| it.function() == site.function) =>
            {
                top.kind = Kind::Local
            }
            None => {}
        }
        if let Some(caller) = caller.filter(|_| site.role == StackRole::SavesContext) {
            caller.longjmp_target = top.returns_to;
        }
        if top.label() != old_label {
            self.unchanged = self.unchanged.min(callers.len());
        }
    }

    fn user_frames(&self) -> usize {
        self.frames.partition_point(|frame| !frame.in_kernel)
    }

    fn push(&mut self, kind: Kind, site: Option<Site>, ip: u64, returns_to: Option<u64>) {
        if self.frames.len() == MAX_FRAMES {
            self.frames.drain(MAX_FRAMES / 4..MAX_FRAMES / 2);
            self.unchanged = self.unchanged.min(MAX_FRAMES / 4);
        }
        let in_kernel = is_kernel_address(ip);
        self.frames.push(Frame {
            kind,
            site,
            jumped_from: None,
            in_kernel,
            entries: self.entries().saturating_add(matches!(kind, Kind::KernelEntry(_)).into()),
            is_interrupt: false,
            returns_to,
            longjmp_target: None,
        });
    }

    fn pop(&mut self) {
        self.truncate(self.frames.len().saturating_sub(1));
    }

    fn truncate(&mut self, len: usize) {
        self.frames.truncate(len);
        self.unchanged = self.unchanged.min(len);
    }
}
