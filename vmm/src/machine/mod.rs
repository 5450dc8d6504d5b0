//! The running machine: a thread for each vCPU, one for events, and the caller's to watch them.

mod dormancy;
mod msrs;
mod switch;
mod tracing;
mod tsc;
mod vcpu;

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, Thread};
use std::time::Duration;

use apic::{ApicBus, Msi};
use cpu::{Cpu, GuestRam, Ram};
use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use virtio::{MsiSink, PciBus};
use x86::VcpuState;

use crate::devices::Devices;
use crate::devices::console::Console;
use crate::error::Error;
use crate::layout;
use dormancy::Dormancy;
pub use switch::{Crash, Outcome, Switch};
use tsc::Calibration;
use vcpu::{Board, Vcpu};

/// As many as CPUID can describe in one package.
pub const MAX_CPUS: u8 = 64;

/// How long a vCPU may take to stop. It takes longer only when it is stuck in a write to the host.
const GRACE: Duration = Duration::from_secs(1);

type Subscriber = Box<dyn MutEventSubscriber + Send>;

/// A machine that has not started yet.
pub struct Machine {
    ram: Ram,
    cpus: u8,
    apics: ApicBus,
    pci: PciBus<GuestRam>,
    events: EventManager<Subscriber>,
    calibration: Calibration,
    switch: Switch,
    outcome: Receiver<Outcome>,
}

impl Machine {
    pub fn new(memory_size: u64, cpus: u8) -> Result<Self, Error> {
        let calibration = Calibration::start();
        let ram = Ram::new(&layout::ram(memory_size))?;
        let apics = ApicBus::new(cpus);
        let pci =
            PciBus::new(ram.memory().clone(), layout::PCI_WINDOW, Arc::new(Msis(apics.clone())));
        let events = EventManager::new().map_err(event_loop_error)?;
        let (switch, outcome) = Switch::new();
        Ok(Self { ram, cpus, apics, pci, events, calibration, switch, outcome })
    }

    pub fn memory(&self) -> &GuestRam {
        self.ram.memory()
    }

    pub fn pci(&mut self) -> &mut PciBus<GuestRam> {
        &mut self.pci
    }

    pub fn switch(&self) -> Switch {
        self.switch.clone()
    }

    /// Starts the first vCPU in `state`. The others wait for it to start them.
    pub fn start(self, state: VcpuState, console: Console) -> Result<Running, Error> {
        let Self { ram, cpus, apics, pci, mut events, calibration, switch, outcome } = self;
        let pci = Arc::new(pci);
        events.add_subscriber(Box::new(pci.clone()));
        let devices = Arc::new(Devices::new(ram.memory(), &apics, pci, console, &switch));
        let board = Board {
            memory: ram.memory().clone(),
            devices: devices.clone(),
            dormancy: Arc::new(Dormancy::new(cpus, apics.clone())),
            cpus,
            apics,
            clock: calibration.finish(),
            tsc_origin: tsc::host(),
            switch: switch.clone(),
        };

        spawn("events", &switch, move || {
            loop {
                events.run().map_err(event_loop_error)?;
            }
        })?;
        // All exist before any runs, so that a host without the memory for them fails at once.
        let cpus: Vec<_> =
            (0..cpus).map(|_| Cpu::new(&ram, state.clone())).collect::<Result<_, _>>()?;
        let (stopped, vcpus_stopped) = mpsc::channel();
        let still_running = Arc::new(AtomicUsize::new(cpus.len()));
        let start = |(id, mut cpu)| {
            let (board, stopped, still_running) =
                (board.clone(), stopped.clone(), still_running.clone());
            spawn("vcpu", &switch, move || {
                Vcpu::new(id, board.clone()).run(&mut cpu);
                if still_running.fetch_sub(1, Ordering::SeqCst) == 1 {
                    board.devices.flush();
                    _ = stopped.send(());
                }
                Ok(())
            })
        };
        let vcpus = (0..).zip(cpus).map(start).collect::<Result<_, _>>()?;
        Ok(Running { devices, switch, outcome, vcpus, vcpus_stopped })
    }
}

/// A machine whose guest runs.
pub struct Running {
    pub devices: Arc<Devices>,
    switch: Switch,
    outcome: Receiver<Outcome>,
    vcpus: Vec<Thread>,
    vcpus_stopped: Receiver<()>,
}

impl Running {
    /// Waits for the end of the run, and stops the vCPUs.
    pub fn wait(self, timeout: Option<Duration>) -> Outcome {
        let outcome = self.outcome.recv_timeout(timeout.unwrap_or(Duration::MAX));
        self.switch.end(Outcome::Timeout);
        self.vcpus.iter().for_each(Thread::unpark);
        _ = self.vcpus_stopped.recv_timeout(GRACE);
        let outcomes = outcome.into_iter().chain(self.outcome.try_iter());
        let (failures, others): (Vec<_>, _) =
            outcomes.partition(|it| matches!(it, Outcome::Failed(_)));
        failures.into_iter().chain(others).next().unwrap_or(Outcome::Timeout)
    }
}

/// Takes the interrupts of PCI devices to the local APICs.
struct Msis(ApicBus);

impl MsiSink for Msis {
    fn send(&self, address: u64, data: u32) {
        self.0.send_msi(Msi { address, data });
    }
}

/// Starts a thread whose error or panic ends the run.
pub fn spawn(
    name: &'static str,
    switch: &Switch,
    work: impl FnOnce() -> Result<(), Error> + Send + 'static,
) -> Result<Thread, Error> {
    let switch = switch.clone();
    let guarded = move || {
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        if let Err(error) = result.unwrap_or(Err(Error::Panic(name))) {
            switch.end(Outcome::Failed(error));
        }
    };
    let handle = thread::Builder::new().name(name.into()).spawn(guarded);
    Ok(handle.map_err(Error::host("start a thread"))?.thread().clone())
}

fn event_loop_error(error: event_manager::Error) -> Error {
    Error::host("wait for events")(io::Error::other(error))
}
