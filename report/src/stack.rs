//! One thread's call stack, as its branches imply it.
//!
//! A trace has no stack pointer. So each frame keeps the address to which it will return, and a
//! transfer that is no call is matched against those, or else against the frames' functions.

use introspect::is_kernel_address;

use super::functions::{Role, Site};
use super::suspended::{Key, Suspended};

/// A deeper stack loses its middle.
const MAX_FRAMES: usize = 1 << 18;

/// Each transfer pays for a search of so many frames, now or later, which keeps the time linear.
const SEARCH_CREDIT: usize = 32;

/// The length of the instructions that make system calls, to which one that is restarted returns.
const SYSCALL_LEN: u64 = 2;

/// How a place is come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// Also by no branch at all.
    Jump,
    IndirectJump,
    /// With the address to which it will return.
    Call(u64),
    Return,
    /// Through the gate that was opened last.
    Entry,
    FarReturn,
    /// From code that is not traced.
    Resumption,
    /// From code that could not be followed.
    Recovery,
    /// From where there is no trace.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Call,
    /// A call within a function, as a retpoline makes.
    Local,
    /// Its function has returned, though not to the frame below: a signal's handler, say.
    Returned,
    /// A system call or an interrupt. That may have come between a transfer and its target.
    Gate(Option<Transfer>),
}

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    kind: Kind,
    /// `None` until it runs an instruction.
    pub site: Option<Site>,
    /// The function that jumped to this one, whose cold part this may be.
    former: Option<u32>,
    in_kernel: bool,
    pub returns_to: Option<u64>,
    /// Where a `longjmp` would resume it.
    pub saved: Option<u64>,
}

impl Frame {
    /// The function to show for it.
    pub fn label(&self) -> Option<u32> {
        self.site.filter(|_| self.kind != Kind::Local).map(|site| site.label)
    }

    fn is_gate(&self) -> bool {
        matches!(self.kind, Kind::Gate(_))
    }

    pub fn function(&self) -> Option<u32> {
        self.site?.function
    }

    fn role(&self) -> Role {
        self.site.map_or(Role::Plain, |site| site.role)
    }
}

#[derive(Default)]
pub struct Stack {
    /// The user's come before the kernel's.
    frames: Vec<Frame>,
    /// How many are as they were at the last [`changes`](Self::changes).
    unchanged: usize,
    /// What must wait until its target's function is known.
    deferred: Option<Transfer>,
    credit: usize,
}

/// Where a transfer has led, and in which process.
pub struct Arrival<'a> {
    pub ip: u64,
    /// `None` if an interrupt came first.
    pub site: Option<Site>,
    pub pid: u32,
    pub suspended: &'a mut Suspended,
}

impl Stack {
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// How many frames have stayed as they were since the last call of this.
    pub fn changes(&mut self) -> usize {
        std::mem::replace(&mut self.unchanged, self.frames.len())
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// For an exec, through which the kernel's frames last.
    pub fn drop_user_frames(&mut self) {
        self.frames.drain(..self.user_frames());
        self.unchanged = 0;
    }

    /// A system call or an interrupt, which will return to `address`.
    pub fn open_gate(&mut self, address: u64) {
        let kind = Kind::Gate(self.deferred.take());
        self.push(kind, None, address, Some(address));
    }

    /// A transfer to a place that the trace does not show.
    pub fn leave(&mut self, transfer: Transfer) {
        match (transfer, self.frames.last()) {
            (Transfer::Call(next), _) => self.push(Kind::Call, None, next, Some(next)),
            (Transfer::Return, Some(top)) if !top.is_gate() => self.pop(),
            (Transfer::FarReturn, _) => self.truncate(self.user_frames()),
            _ => {}
        }
    }

    pub fn arrive(&mut self, transfer: Transfer, at: &mut Arrival<'_>) {
        let (ip, site) = (at.ip, at.site);
        self.credit += SEARCH_CREDIT;
        if !is_kernel_address(ip) && self.frames.last().is_some_and(|top| top.in_kernel) {
            self.truncate(self.user_frames());
        }
        match transfer {
            Transfer::Jump => self.go_on(at),
            Transfer::Call(next) => {
                self.push(Kind::Call, None, ip, Some(next));
                self.go_on(at);
            }
            Transfer::Entry => self.enter(at),
            Transfer::Unknown if self.frames.is_empty() => self.enter(at),
            Transfer::Unknown => self.switch(at),
            Transfer::IndirectJump if site.is_some_and(|it| it.is_start || self.is_in(it)) => {
                self.go_on(at)
            }
            _ => match (self.return_by_address(transfer, at), site) {
                (Some(Kind::Gate(Some(deferred))), _) => self.arrive(deferred, at),
                (Some(_), _) => self.go_on(at),
                (None, None) => self.deferred = Some(transfer),
                (None, Some(site)) => self.guess(transfer, site, at),
            },
        }
    }

    /// Unwinds to the frame that expects to go on at this address, here or in a suspended stack.
    /// Gives the kind of the frame that returns.
    fn return_by_address(&mut self, transfer: Transfer, at: &mut Arrival<'_>) -> Option<Kind> {
        let (ip, is_far) = (at.ip, !matches!(transfer, Transfer::Return | Transfer::IndirectJump));
        let returns = move |frame: &Frame| {
            frame.returns_to == Some(ip)
                || is_far
                    && frame.is_gate()
                    && frame.returns_to == Some(ip.wrapping_add(SYSCALL_LEN))
        };
        let expects = move |frame: &Frame| returns(frame) || frame.saved == Some(ip);
        let index = match self.search(ip, expects) {
            Some(index) => {
                // What a jump skips may be a coroutine, which its first jump did not show to be one.
                if transfer == Transfer::IndirectJump && returns(&self.frames[index]) {
                    let mut skipped = self.frames[index..].to_vec();
                    skipped[0].returns_to = None;
                    at.suspended.add(at.pid, skipped);
                }
                index
            }
            None => {
                self.resume(Key::Address(ip), at)?;
                self.frames.iter().rposition(expects)?
            }
        };
        let frame = self.frames[index];
        self.truncate(index + usize::from(!returns(&frame)));
        Some(if returns(&frame) { frame.kind } else { Kind::Call })
    }

    /// For a transfer that no frame expects.
    fn guess(&mut self, transfer: Transfer, site: Site, at: &mut Arrival<'_>) {
        let Some(&top) = self.frames.last() else { return self.enter(at) };
        let in_kernel = is_kernel_address(at.ip);
        match transfer {
            Transfer::Return if top.kind == Kind::Local => {
                self.pop();
                self.go_on(at);
            }
            Transfer::Return if self.unwind_to(site, at.ip, 1) => self.go_on(at),
            // Its caller is not known, or is the kernel, for which it has handled a signal.
            Transfer::Return if top.returns_to.is_none() && !top.is_gate() => {
                self.pop();
                self.push(Kind::Returned, Some(site), at.ip, None);
            }
            Transfer::Return if in_kernel => {
                self.pop();
                self.go_on(at);
            }
            Transfer::Return => self.switch(at),
            Transfer::IndirectJump => {
                let Some(function) = site.function.filter(|_| !in_kernel) else {
                    return self.go_on(at);
                };
                if self.unwind_to(site, at.ip, 1) {
                    self.go_on(at);
                } else if self.resume(Key::Function(function), at).is_some() {
                    self.unwind_to(site, at.ip, 0);
                    self.go_on(at);
                } else if site.is_named || top.site.is_some_and(|it| it.object != site.object) {
                    self.switch(at);
                } else {
                    // In a stripped file, this is how a jump to a function's cold part looks.
                    self.go_on(at);
                }
            }
            Transfer::FarReturn if in_kernel && self.is_in(site) => self.go_on(at),
            _ if self.unwind_to(site, at.ip, 0) => self.go_on(at),
            Transfer::FarReturn if in_kernel => {
                self.search(at.ip, Frame::is_gate).into_iter().for_each(|gate| self.truncate(gate));
                self.go_on(at);
            }
            _ if in_kernel => {
                // perf stops the trace of a task, and starts it again, in callees of the scheduler.
                let sleeper = self.search(at.ip, |frame| frame.role() == Role::Schedules);
                sleeper.into_iter().for_each(|index| self.truncate(index + 1));
                self.enter(at);
            }
            _ if site.is_start || site.function.is_none() => self.call_back(at),
            _ => self.switch(at),
        }
    }

    /// Code that is not followed has called this, as the kernel does a signal's handler.
    fn call_back(&mut self, at: &Arrival<'_>) {
        if let [.., last, gate] = &self.frames[..]
            && gate.is_gate()
            && last.returns_to.is_none()
            && (last.kind == Kind::Returned || gate.kind == Kind::Gate(Some(Transfer::Return)))
        {
            self.truncate(self.frames.len() - 2);
        }
        self.enter(at);
    }

    /// Makes the innermost frame of the site's function the top, if the site is within that and the
    /// frame is `depth` or more below the top.
    fn unwind_to(&mut self, site: Site, ip: u64, depth: usize) -> bool {
        if site.is_start || site.function.is_none() {
            return false;
        }
        let (mut skipped, mut callee) = (0, Role::Plain);
        let found = self.search(ip, |frame| {
            let is_done = std::mem::replace(&mut callee, frame.role()) == Role::ResumesUnwinding;
            skipped += 1;
            skipped > depth && !is_done && frame.function() == site.function
        });
        found.inspect(|index| self.truncate(index + 1)).is_some()
    }

    /// The innermost such frame. One of the kernel's is never looked for below the last of the user's.
    fn search(&mut self, ip: u64, mut fits: impl FnMut(&Frame) -> bool) -> Option<usize> {
        let in_kernel = is_kernel_address(ip);
        for (index, frame) in self.frames.iter().enumerate().rev() {
            if frame.in_kernel != in_kernel {
                break;
            }
            if fits(frame) {
                return Some(index);
            }
            self.credit = self.credit.checked_sub(1)?;
        }
        None
    }

    /// Changes places with a suspended stack, if one has this key.
    fn resume(&mut self, key: Key, at: &mut Arrival<'_>) -> Option<()> {
        let frames = at.suspended.take(at.pid, key)?;
        at.suspended.add(at.pid, std::mem::replace(&mut self.frames, frames));
        self.unchanged = 0;
        Some(())
    }

    /// Goes on with a stack that is not known, and may come back to this one.
    fn switch(&mut self, at: &mut Arrival<'_>) {
        self.truncate(self.user_frames());
        at.suspended.add(at.pid, std::mem::take(&mut self.frames));
        self.unchanged = 0;
        self.enter(at);
    }

    fn is_in(&self, site: Site) -> bool {
        let is_own = |top: &Frame| [top.function(), top.former].contains(&site.function);
        site.function.is_some() && self.frames.last().is_some_and(is_own)
    }

    /// Begins a frame whose caller is not known.
    fn enter(&mut self, at: &Arrival<'_>) {
        self.push(Kind::Call, at.site, at.ip, None);
    }

    /// The top frame runs at this place, which after a tail call is in another function.
    fn go_on(&mut self, at: &Arrival<'_>) {
        let Some(site) = at.site else { return };
        let in_kernel = is_kernel_address(at.ip);
        let Some((top, callers)) = self
            .frames
            .split_last_mut()
            .filter(|(top, _)| !top.is_gate() && top.in_kernel == in_kernel)
        else {
            return self.enter(at);
        };
        let (shown, caller) = (top.label(), callers.last_mut());
        match top.site.replace(site) {
            Some(old) if old.function == site.function => {}
            Some(old) => {
                (top.former, top.kind) =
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
        if let Some(caller) = caller.filter(|_| site.role == Role::SavesContext) {
            caller.saved = top.returns_to;
        }
        if top.label() != shown {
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
        self.frames.push(Frame { kind, site, former: None, in_kernel, returns_to, saved: None });
    }

    fn pop(&mut self) {
        self.truncate(self.frames.len().saturating_sub(1));
    }

    fn truncate(&mut self, len: usize) {
        self.frames.truncate(len);
        self.unchanged = self.unchanged.min(len);
    }
}
