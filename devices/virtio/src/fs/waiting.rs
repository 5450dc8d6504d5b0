//! The requests that cannot be answered at once. All are about locks.
//!
//! A lock guards data, so the guest's dirty pages go to the host before it gives up an exclusive one,
//! and its open files are brought up to date before it learns that it has got one. A lock that is
//! taken is tried again on a timer, since the host cannot say when one comes free without a thread
//! to wait for each.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use fuse::agent::{Message, answer, task};
use fuse::{IoctlOut, OutHeader};
use rustix::io::{Errno, Result};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use vm_memory::GuestMemory;
use zerocopy::IntoBytes;

use super::agent::Agent;
use super::descriptors::Handle;
use super::host;
use super::locks::{Family, Request};
use super::nodes::NodeId;
use super::ranges::Kind;
use super::share::Share;
use crate::queue::{Deferred, Fault, Queue};

/// Waiters must leave room in the queue for the requests that let them go on.
const MAX_BLOCKED: usize = 256;
const MAX_WAITING: usize = 448;

const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// Without an agent not even SIGKILL ends a wait, so this does.
const MAX_WAIT_WITHOUT_AGENT: Duration = Duration::from_secs(30);
/// As in Linux, a longer circle of waiters goes unnoticed.
const MAX_DEADLOCK_STEPS: usize = 10;

/// What the guest has asked for.
#[derive(Clone, Copy)]
pub enum Job {
    Lock {
        request: Request,
        may_block: bool,
    },
    /// A process closes a descriptor, which ends its POSIX locks on the file.
    Flush {
        node: NodeId,
        owner: u64,
    },
    /// An open file ends, and with it flock's and OFD locks.
    Release {
        node: NodeId,
        handle: Handle,
    },
}

#[derive(Clone, Copy)]
enum Stage {
    New,
    Syncing(u64),
    Blocked { since: Instant, checked: Instant },
    Updating,
    Failed(Errno),
}

/// A request that has to wait, and the number by which the guest knows it.
pub enum Later {
    Waiter(Waiter),
    AgentCall { unique: u64 },
}

pub struct Waiter {
    unique: u64,
    thread: u32,
    job: Job,
    stage: Stage,
}

/// A queue's index, and a request from it.
type Origin = (usize, Deferred);

pub struct Waiting {
    pub agent: Option<Agent>,
    agent_call: Option<(u64, Origin)>,
    /// The waiter that the agent was last asked about.
    checked: u64,
    is_check_due: bool,
    waiters: Vec<(Waiter, Origin)>,
    /// Whether a blocked request may have a chance now.
    is_retry_due: bool,
    timer: OwnedFd,
    is_timer_set: bool,
}

impl Waiting {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            agent: None,
            agent_call: None,
            checked: 0,
            is_check_due: false,
            waiters: Vec::new(),
            is_retry_due: false,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            is_timer_set: false,
        })
    }

    pub fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    pub fn note_timer(&mut self) {
        (self.is_retry_due, self.is_check_due, self.is_timer_set) = (true, true, false);
    }

    /// Forgets the driver's requests.
    pub fn reset(&mut self) {
        self.agent.iter_mut().for_each(|agent| *agent = Agent::default());
        self.agent_call = None;
        self.waiters.clear();
    }

    /// Does the job, unless that has to wait.
    pub fn start(
        &mut self,
        share: &mut Share,
        job: Job,
        unique: u64,
        thread: u32,
    ) -> Result<Option<Later>> {
        let mut waiter = Waiter { unique, thread, job, stage: Stage::New };
        let is_done = self.step(share, &mut waiter)?;
        Ok((!is_done).then_some(Later::Waiter(waiter)))
    }

    /// Takes the agent's answer. Its call then waits for the next task.
    pub fn hear_agent(&mut self, message: Message, unique: u64, thread: u32) -> Result<Later> {
        let agent = self.agent.as_mut().ok_or(Errno::NOTTY)?;
        if self.agent_call.is_some() {
            return Err(Errno::BUSY);
        }
        let task = agent.end_task(thread).unwrap_or_default();
        for (waiter, _) in &mut self.waiters {
            match (waiter.stage, waiter.job, task.kind, message.kind) {
                (Stage::Blocked { .. }, _, task::CHECK_SIGNAL, answer::YES)
                    if waiter.unique == self.checked =>
                {
                    waiter.stage = Stage::Failed(Errno::INTR);
                    self.is_check_due = true;
                }
                (Stage::Updating, Job::Lock { request, .. }, _, answer::NO)
                    if request.node == task.node =>
                {
                    waiter.stage = Stage::Failed(Errno::STALE);
                }
                _ => {}
            }
        }
        Ok(Later::AgentCall { unique })
    }

    pub fn add(&mut self, later: Later, origin: Origin) {
        match later {
            Later::Waiter(waiter) => self.waiters.push((waiter, origin)),
            Later::AgentCall { unique } => self.agent_call = Some((unique, origin)),
        }
    }

    /// Answers the requests that need wait no longer.
    pub fn serve<M: GuestMemory>(
        &mut self,
        share: &mut Share,
        memory: &M,
        queues: &mut [Queue],
    ) -> std::result::Result<(), Fault> {
        let mut reply = |(queue, request): Origin, unique, outcome: Result<()>, body: &[u8]| {
            let error = outcome.map_or_else(|error| -error.raw_os_error(), |()| 0);
            let len = (size_of::<OutHeader>() + body.len()) as u32;
            let answer = [OutHeader { len, error, unique }.as_bytes(), body].concat();
            queues[queue].answer(memory, request, &answer)
        };
        while !self.waiters.is_empty() {
            let is_retry_due = std::mem::take(&mut self.is_retry_due);
            let mut index = 0;
            while let Some((waiter, _)) = self.waiters.get(index) {
                if !is_retry_due && matches!(waiter.stage, Stage::Blocked { .. }) {
                    index += 1;
                    continue;
                }
                let (mut waiter, origin) = self.waiters.remove(index);
                match self.step(share, &mut waiter) {
                    Ok(false) => {
                        self.waiters.insert(index, (waiter, origin));
                        index += 1;
                    }
                    outcome => reply(origin, waiter.unique, outcome.map(drop), &[])?,
                }
            }
            if !self.is_retry_due {
                break;
            }
        }
        if self.agent_call.is_some()
            && let Some(task) = self.next_task(share)
            && let Some((unique, origin)) = self.agent_call.take()
        {
            reply(
                origin,
                unique,
                Ok(()),
                &[IoctlOut::default().as_bytes(), task.as_bytes()].concat(),
            )?;
        }
        // The agent may have had nothing left to update.
        let is_updated = self.agent.as_ref().is_some_and(Agent::has_updated_all);
        if is_updated && self.waiters.iter().any(|it| matches!(it.0.stage, Stage::Updating)) {
            return self.serve(share, memory, queues);
        }
        if !self.is_timer_set && self.blocked().next().is_some() {
            let once = Itimerspec { it_value: RETRY_INTERVAL, it_interval: Timespec::default() };
            self.is_timer_set =
                time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_ok();
        }
        Ok(())
    }

    fn next_task(&mut self, share: &mut Share) -> Option<Message> {
        self.agent.as_mut()?.begin_task(share, || {
            let blocked = self.waiters.iter_mut().filter_map(|(it, _)| match &mut it.stage {
                Stage::Blocked { checked, .. } => Some((checked, it.unique, it.thread)),
                _ => None,
            });
            let (checked, unique, thread) = blocked.min_by_key(|it| *it.0)?;
            // One for each tick of the timer, so that many waiters do not keep the guest busy.
            (self.is_check_due && checked.elapsed() >= SIGNAL_INTERVAL).then(|| {
                (*checked, self.checked, self.is_check_due) = (Instant::now(), unique, false);
                thread
            })
        })
    }

    /// Takes a job as far as it goes, and says whether it is done.
    fn step(&mut self, share: &mut Share, waiter: &mut Waiter) -> Result<bool> {
        let has_room = self.waiters.len() < MAX_WAITING;
        match (waiter.stage, &mut self.agent) {
            (Stage::Failed(error), _) => return Err(error),
            (Stage::Updating, Some(agent)) => return Ok(agent.has_updated_all()),
            (Stage::Syncing(number), Some(agent)) if !agent.has_synced(number) => return Ok(false),
            (Stage::New, Some(agent))
                if has_room
                    && requests(share, waiter.job).iter().any(|&it| share.ends_exclusion(it)) =>
            {
                waiter.stage = Stage::Syncing(agent.want_sync());
                return Ok(false);
            }
            _ => {}
        }
        if let Job::Lock { request, may_block } = waiter.job
            && request.kind.is_some()
        {
            return if has_room {
                self.lock(share, waiter, request, may_block)
            } else {
                Err(Errno::NOLCK)
            };
        }
        let unlocks = requests(share, waiter.job);
        self.is_retry_due |= unlocks.iter().any(|&it| share.is_locked(it));
        let unlocked = unlocks.into_iter().try_for_each(|it| share.set_lock(it).map(drop));
        match waiter.job {
            Job::Lock { .. } => {}
            Job::Flush { node, .. } => share.flush(node)?,
            Job::Release { node, handle } => share.release(node, handle),
        }
        unlocked.map(|()| true)
    }

    fn lock(
        &mut self,
        share: &mut Share,
        waiter: &mut Waiter,
        request: Request,
        may_block: bool,
    ) -> Result<bool> {
        let Request { node, family, kind, span, .. } = request;
        let is_blocked = matches!(waiter.stage, Stage::Blocked { .. });
        // A conversion may free others, even if it fails.
        self.is_retry_due |= !is_blocked;
        let follows_host = match share.set_lock(request) {
            Err(Errno::AGAIN) if may_block => return self.block(share, waiter, request),
            outcome => outcome?,
        };
        self.is_retry_due = true;
        if !follows_host {
            return Ok(true);
        }
        let status = host::status(share.file(node)?)?;
        let has_new_pages = (family, kind) == (Family::Fcntl, Some(Kind::Exclusive))
            && share.shared_pages.add(node, span, status.stx_size);
        let view = &mut share.nodes.get_mut(node)?.view;
        let Some(agent) = &mut self.agent else {
            // The guest would go on with what it has cached of the old contents.
            if family == Family::Fcntl && status.stx_size != 0 && view.differs_from(&status) {
                share.set_lock(Request::unlock(node, family, request.owner))?;
                return Err(Errno::STALE);
            }
            return Ok(true);
        };
        let has_no_pages = status.stx_size == 0 && view.size() == 0;
        if !has_no_pages
            && (!view.keeps_pages(&status) || view.differs_from(&status) || has_new_pages)
        {
            agent.want_update(node);
        }
        for other in share.descriptors.open_nodes() {
            // Appending needs no size, and a new one could cut off what is being appended.
            if other != node && !share.descriptors.only_appends(other) && share.has_changed(other) {
                agent.want_update(other);
            }
        }
        waiter.stage = Stage::Updating;
        Ok(agent.has_updated_all())
    }

    fn block(&self, share: &Share, waiter: &mut Waiter, request: Request) -> Result<bool> {
        match waiter.stage {
            Stage::Blocked { since, .. } => {
                if self.agent.is_none() && since.elapsed() >= MAX_WAIT_WITHOUT_AGENT {
                    return Err(Errno::NOLCK);
                }
            }
            _ if self.blocked().count() >= MAX_BLOCKED => return Err(Errno::NOLCK),
            _ if self.would_deadlock(share, request) => return Err(Errno::DEADLK),
            _ => waiter.stage = Stage::Blocked { since: Instant::now(), checked: Instant::now() },
        }
        Ok(false)
    }

    fn would_deadlock(&self, share: &Share, request: Request) -> bool {
        let holder = |it: Request| share.rival(it).filter(|_| it.family == Family::Fcntl);
        let awaited_by = |owner: &u64| {
            self.blocked().filter(|it| it.owner == *owner).find_map(holder).map(|held| held.owner)
        };
        std::iter::successors(holder(request).map(|held| held.owner), awaited_by)
            .take(MAX_DEADLOCK_STEPS)
            .any(|owner| owner == request.owner)
    }

    fn blocked(&self) -> impl Iterator<Item = Request> {
        self.waiters.iter().filter_map(|(waiter, _)| match (waiter.stage, waiter.job) {
            (Stage::Blocked { .. }, Job::Lock { request, .. }) => Some(request),
            _ => None,
        })
    }
}

/// The changes to locks that a job makes.
fn requests(share: &Share, job: Job) -> Vec<Request> {
    match job {
        Job::Lock { request, .. } => vec![request],
        Job::Flush { node, owner } => vec![Request::unlock(node, Family::Fcntl, owner)],
        Job::Release { node, handle } => share.unlocks_of(node, handle.into()),
    }
}
