//! Decides which accelerator the VM runs on, and gathers its vCPUs for a hand-over or a reset.
//!
//! The VM leaves KVM when a vCPU needs the software CPU, and returns after a quiet spell. All
//! vCPUs move at once, since code that one wrote under KVM would not invalidate another's
//! translations.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use bitfield_struct::bitfield;
use parking_lot::{Condvar, Mutex};
use rustix::process::Pid;

use super::kvm;
use crate::switch::Switch;

/// Longer than the gaps in a per-thread event, and than it takes to translate the kernel again.
const QUIET_SPELL: Duration = Duration::from_secs(1);

/// How soon a vCPU that waits for the others notices that the machine is off.
const PATIENCE: Duration = Duration::from_millis(50);

/// Why a vCPU needs the software CPU.
#[bitfield(u8)]
#[derive(PartialEq, Eq)]
pub struct Holds {
    pub guest_trace: bool,
    /// KVM cannot pass RDPMC on.
    pub guest_counters: bool,
    pub host_tracing: bool,
    pub injection: bool,
    #[bits(4)]
    __: u8,
}

impl Holds {
    pub fn names(self) -> Vec<&'static str> {
        let named = [
            (self.guest_trace(), "guest_trace"),
            (self.guest_counters(), "guest_counters"),
            (self.host_tracing(), "host_tracing"),
            (self.injection(), "injection"),
        ];
        named.into_iter().filter(|it| it.0).map(|it| it.1).collect()
    }
}

pub struct Placement {
    cpus: u8,
    switch: Switch,
    threads: Mutex<BTreeMap<u8, (Thread, Pid)>>,
    on_kvm: AtomicBool,
    /// Every vCPU is to stop, and to [`meet`](Self::meet) the others.
    called: AtomicBool,
    /// A reset has been asked for, and the present meeting is for one.
    reset_wanted: AtomicBool,
    resets: AtomicBool,
    /// How many vCPUs have arrived, and how many meetings are over.
    meeting: Mutex<(u8, u64)>,
    met: Condvar,
    /// Each vCPU's [`Holds`].
    holds: Vec<AtomicU8>,
    /// One has needed it since the watcher last looked.
    needed: AtomicBool,
    stays: Mutex<Stays>,
    pub handovers: AtomicU64,
    pub handover_ns: AtomicU64,
    pub kvm_exits: AtomicU64,
}

/// How long the VM has been on each accelerator.
#[derive(Clone, Copy)]
struct Stays {
    /// When it came to the present one.
    since: Instant,
    /// Before that: on the software CPU, and on KVM.
    earlier: [Duration; 2],
}

impl Stays {
    fn until_now(mut self, on_kvm: bool) -> Self {
        let now = Instant::now();
        self.earlier[usize::from(on_kvm)] += now - self.since;
        Self { since: now, ..self }
    }
}

impl Placement {
    /// The VM starts out as the software CPU's, even if it is to run its first instruction on KVM.
    pub fn new(cpus: u8, switch: Switch, uses_kvm: bool) -> Self {
        Self {
            cpus,
            switch,
            threads: Mutex::default(),
            on_kvm: false.into(),
            called: uses_kvm.into(),
            reset_wanted: false.into(),
            resets: false.into(),
            meeting: Mutex::default(),
            met: Condvar::new(),
            holds: (0..cpus).map(|_| 0.into()).collect(),
            needed: false.into(),
            stays: Stays { since: Instant::now(), earlier: Default::default() }.into(),
            handovers: 0.into(),
            handover_ns: 0.into(),
            kvm_exits: 0.into(),
        }
    }

    /// Makes the calling thread one of those that [`kick`](Self::kick) reaches.
    pub fn enrol(&self, vcpu: u8) {
        self.threads.lock().insert(vcpu, (thread::current(), rustix::thread::gettid()));
    }

    /// Has every vCPU look at the switch and at [`is_called`](Self::is_called).
    pub fn kick(&self) {
        (0..self.cpus).for_each(|vcpu| self.kick_one(vcpu));
    }

    pub fn kick_one(&self, vcpu: u8) {
        if let Some((thread, id)) = self.threads.lock().get(&vcpu) {
            thread.unpark();
            if self.on_kvm() {
                kvm::kick(*id);
            }
        }
    }

    pub fn on_kvm(&self) -> bool {
        self.on_kvm.load(SeqCst)
    }

    #[inline]
    pub fn is_called(&self) -> bool {
        self.called.load(Relaxed)
    }

    /// Starts a hand-over, unless one is under way.
    pub fn call(&self) {
        if !self.called.swap(true, SeqCst) {
            self.kick();
        }
    }

    /// Has the machine start again. Only for a vCPU's own thread, which no meeting can have missed.
    pub fn call_for_reset(&self) {
        self.reset_wanted.store(true, SeqCst);
        self.call();
    }

    /// Waits for every vCPU to answer a call, and says whether that is for a reset.
    pub fn convene(&self) -> Option<bool> {
        self.meet(|| self.resets.store(self.reset_wanted.swap(false, SeqCst), SeqCst))?;
        Some(self.resets.load(SeqCst))
    }

    /// Says that a vCPU has begun or ceased to need the software CPU.
    pub fn hold(&self, vcpu: u8, holds: Holds) {
        self.holds[usize::from(vcpu)].store(holds.into(), SeqCst);
        self.needed.store(true, SeqCst);
    }

    /// Those of all vCPUs.
    pub fn holds(&self) -> Holds {
        self.holds.iter().fold(0, |all, it| all | it.load(SeqCst)).into()
    }

    /// Whether the stopped VM may move: a trace may have begun since the call.
    pub fn may_move(&self) -> bool {
        self.holds() == Holds::new()
    }

    /// Ends a call. Only for the last vCPU to arrive at a meeting.
    pub fn dismiss(&self, moved: bool) {
        let mut stays = self.stays.lock();
        *stays = stays.until_now(self.on_kvm.fetch_xor(moved, SeqCst));
        self.needed.store(true, SeqCst);
        self.called.store(false, SeqCst);
    }

    /// The time spent so far on the software CPU, and on KVM.
    pub fn times(&self) -> [Duration; 2] {
        self.stays.lock().until_now(self.on_kvm()).earlier
    }

    /// Waits for every vCPU, and has the last run `last` before any goes on. Gives `None` if the
    /// machine is switched off first.
    pub fn meet(&self, last: impl FnOnce()) -> Option<()> {
        let mut meeting = self.meeting.lock();
        let (arrived, over) = (meeting.0 + 1, meeting.1);
        if arrived == self.cpus {
            last();
            *meeting = (0, over + 1);
            self.met.notify_all();
        } else {
            meeting.0 = arrived;
        }
        while meeting.1 == over && !self.switch.is_off() {
            self.met.wait_for(&mut meeting, PATIENCE);
        }
        (!self.switch.is_off()).then_some(())
    }

    /// Sends the VM back to KVM whenever it has not needed the software CPU for a quiet spell.
    pub fn watch(&self) {
        while !self.switch.is_off() {
            thread::sleep(QUIET_SPELL);
            let meeting = self.meeting.lock();
            if !self.on_kvm() && !self.needed.swap(false, SeqCst) && self.may_move() {
                self.call();
            }
            drop(meeting);
        }
    }

    /// Calls `count` hand-overs, for testing them. The guest gets up to 65 ms between two, however
    /// long a busy host takes over each.
    pub fn force_handovers(&self, count: u64) {
        let mut rng = fastrand::Rng::with_seed(count);
        while self.handovers.load(SeqCst) < count && !self.switch.is_off() {
            thread::sleep(Duration::from_micros(rng.u16(..).into()));
            self.call();
            let mut meeting = self.meeting.lock();
            while self.is_called() && !self.switch.is_off() {
                self.met.wait_for(&mut meeting, PATIENCE);
            }
        }
    }
}
