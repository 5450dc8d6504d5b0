//! Kicks a vCPU's thread out of the guest or out of a halt, so that it checks for requests.

#![allow(unsafe_code, reason = "rustix cannot signal one thread")]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber, RemoteEndpoint, SubscriberId};
use parking_lot::Mutex;
use rustix::process::Pid;

use crate::error::Error;

/// The signal that interrupts KVM_RUN. It is ignored by default, so it is harmless to any other
/// thread.
pub const KICK: c_int = libc::SIGURG;

pub type Subscriber = Box<dyn MutEventSubscriber + Send>;

pub fn event_loop_error(error: event_manager::Error) -> Error {
    Error::host("wait for events")(io::Error::other(error))
}

pub struct VcpuKicker {
    threads: Mutex<BTreeMap<u8, (Thread, Pid)>>,
    /// The vCPUs run on KVM, where only a signal reaches them. The software CPU polls.
    pub on_kvm: AtomicBool,
    events: RemoteEndpoint<Subscriber>,
}

impl VcpuKicker {
    pub fn new(events: RemoteEndpoint<Subscriber>) -> Self {
        Self { threads: Mutex::default(), on_kvm: false.into(), events }
    }

    /// Must be called on the vCPU's own thread.
    pub fn register(&self, vcpu: u8) {
        self.threads.lock().insert(vcpu, (thread::current(), rustix::thread::gettid()));
    }

    pub fn kick_all(&self) {
        self.threads.lock().values().for_each(|it| self.kick_thread(it));
    }

    fn kick(&self, vcpu: u8) {
        self.threads.lock().get(&vcpu).inspect(|it| self.kick_thread(it));
    }

    fn kick_thread(&self, (thread, id): &(Thread, Pid)) {
        thread.unpark();
        if self.on_kvm.load(SeqCst) {
            let id = id.as_raw_nonzero().get();
            // SAFETY: sending a signal touches no memory.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, KICK) };
        }
    }

    pub fn kick_when_readable(
        self: &Arc<Self>,
        vcpu: u8,
        file: BorrowedFd<'_>,
    ) -> Result<KickOnReadable, Error> {
        let file = file.try_clone_to_owned().map_err(Error::host("copy a file descriptor"))?;
        let subscriber = Box::new(KickSubscriber { file, vcpu, kicker: self.clone() });
        let added: event_manager::Result<SubscriberId> =
            self.events.call_blocking(|events| Ok(events.add_subscriber(subscriber)));
        added.map(|id| KickOnReadable { id, events: self.events.clone() }).map_err(event_loop_error)
    }
}

/// Kicks a vCPU out of KVM_RUN whenever a descriptor becomes readable, until it is dropped.
pub struct KickOnReadable {
    id: SubscriberId,
    events: RemoteEndpoint<Subscriber>,
}

impl Drop for KickOnReadable {
    fn drop(&mut self) {
        let id = self.id;
        _ = self.events.fire(move |events| _ = events.remove_subscriber(id));
    }
}

struct KickSubscriber {
    file: OwnedFd,
    vcpu: u8,
    kicker: Arc<VcpuKicker>,
}

impl MutEventSubscriber for KickSubscriber {
    fn init(&mut self, ops: &mut EventOps) {
        // If this fails, the vCPU still looks at the file after each exit.
        _ = ops.add(Events::new(&self.file, EventSet::IN | EventSet::EDGE_TRIGGERED));
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.kicker.kick(self.vcpu);
    }
}
