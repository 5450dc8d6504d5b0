//! The running machine: a thread for each vCPU, one for events, one for storage, and the caller's to watch them.

mod bell;
mod board;
mod dormancy;
mod driver;
mod host_source;
mod instruction_clock;
mod interrupts;
mod kvm;
mod msrs;
mod observations;
mod observing;
mod on_kvm;
mod pause;
mod placement;
mod prefault;
mod profile;
mod running;
mod tracing;
mod trial;
mod triggers;
mod tsc;
mod vcpu;

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use apic::ApicBus;
use cpu::Cpu;
use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use flow::ledger::Ledger;
use memory::{GuestRam, Ram};
use recording::Phase;
use virtio::{PciBus, Storage};
use x86::cpuid::Leaf;
use x86::{Speculation, VcpuState};

use crate::boot::{self, Boot};
use crate::devices::console::Console;
use crate::devices::power::{Power, Restart};
use crate::devices::{BusWatcher, Devices};
use crate::error::Error;
use crate::host::{self, HostPt};
use crate::layout;
use crate::sandbox::{Role, Sandbox};
use crate::switch::{Outcome, Switch};
use board::{Board, trace_clock};
use dormancy::Dormancy;
use driver::Driver;
use instruction_clock::InstructionClock;
use interrupts::Interrupts;
use kvm::{KvmVcpu, KvmVm};
pub use kvm::{probe_host_pt, probe_kvm};
pub use observations::{Kind, Observation, Observations, Order};
use placement::Placement;
use prefault::Prefault;
pub use profile::{PROFILES, Processor, describe_profiles};
pub use running::{Remote, Running};
use trial::Trial;
pub use trial::{Ambush, Injection, Spot, TrialPlan};
pub use triggers::{Tracepoint, Trigger};
use tsc::{Calibration, GuestTsc};

/// As many as CPUID can describe in one package.
pub const MAX_CPUS: u8 = 64;

/// The variable that asks for a number of hand-overs at random moments, in order to test them.
const FORCE_HANDOVERS: &str = "PTVMM_FORCE_HANDOVERS";

/// The variable that has the software CPU claim Intel's controls of speculation, none of which acts
/// there, so that a KVM inside it can be tested with them.
const FORCE_SPEC_CTRL: &str = "PTVMM_FORCE_SPEC_CTRL";

type Subscriber = Box<dyn MutEventSubscriber + Send>;

/// A machine that has not started yet.
pub struct Machine {
    ram: Ram,
    cpus: u8,
    processor: Processor,
    counts_instructions: bool,
    apics: ApicBus,
    interrupts: Interrupts,
    kvm: Option<Arc<KvmVm>>,
    host_pt: Option<HostPt>,
    pci: PciBus<GuestRam>,
    events: EventManager<Subscriber>,
    calibration: Calibration,
    /// What the host observes from the start, and whether that waits for a command.
    pub orders: Vec<Order>,
    pub has_command: bool,
    /// The host's directories that the guest sees.
    pub shares: Vec<PathBuf>,
    pub sandbox: Sandbox,
    pub trial: TrialPlan,
    /// A reset starts the guest again, and does not end the run.
    pub restarts: bool,
    /// The host's PT also serves recordings, in which it gives neither switches nor code exactly.
    pub records_with_host_pt: bool,
    switch: Switch,
    outcome: Receiver<Outcome>,
}

impl Machine {
    pub fn new(memory_size: u64, cpus: u8, mut processor: Processor) -> Result<Self, Error> {
        if std::env::var_os(FORCE_SPEC_CTRL).is_some() {
            let all = Leaf { edx: u32::MAX, ..Leaf::default() };
            let flaws = processor.speculation.arch_capabilities();
            processor.speculation = Speculation::of(|_, _| all, flaws);
        }
        let calibration = Calibration::start();
        let ram = Ram::new(&layout::ram(memory_size))?;
        let apics = ApicBus::new(cpus);
        let interrupts = Interrupts::new(apics.clone());
        let pci =
            PciBus::new(ram.memory().clone(), layout::PCI_WINDOW, Arc::new(interrupts.clone()));
        let events = EventManager::new().map_err(event_loop_error)?;
        let (switch, outcome) = Switch::new();
        Ok(Self {
            ram,
            cpus,
            processor,
            counts_instructions: false,
            apics,
            interrupts,
            kvm: None,
            host_pt: None,
            pci,
            events,
            calibration,
            orders: Vec::new(),
            has_command: false,
            shares: Vec::new(),
            sandbox: Sandbox::default(),
            trial: TrialPlan::default(),
            restarts: false,
            records_with_host_pt: false,
            switch,
            outcome,
        })
    }

    pub fn pci(&mut self) -> &mut PciBus<GuestRam> {
        &mut self.pci
    }

    pub fn has_vmx(&self) -> bool {
        self.processor.vmx.is_some()
    }

    pub fn switch(&self) -> Switch {
        self.switch.clone()
    }

    /// Has the guest run on KVM whenever nothing needs the software CPU.
    pub fn use_kvm(&mut self) -> Result<(), Error> {
        let kvm = host::open_kvm()?;
        probe_kvm(&kvm)?;
        let (features, speculation) = kvm::supported(&kvm)?;
        self.kvm = Some(Arc::new(KvmVm::new(&kvm, self.ram.memory())?));
        self.processor = self.processor.on_kvm();
        (self.processor.features, self.processor.speculation) = (features, speculation);
        Ok(())
    }

    /// Has the host's PT trace the guest while that runs on KVM, which must be in use.
    pub fn use_host_pt(&mut self) -> Result<(), Error> {
        let host = probe_host_pt(&host::open_kvm()?).map_err(Error::NoHostPt)?;
        let linear = host.format.linear_addresses;
        self.processor.pt = self.processor.pt.map(|pt| pt.with_linear_addresses(linear));
        self.host_pt = Some(host);
        Ok(())
    }

    /// Has the guest's time follow its instructions. Only for a machine that does not use KVM.
    pub fn use_instruction_clock(&mut self) {
        self.counts_instructions = true;
    }

    /// Loads the guest and starts the first vCPU. The others wait for that to start them.
    pub fn start(mut self, mut boot: Boot, console: Console) -> Result<Running, Error> {
        // The later it is measured, the more exact it is.
        let early_clock = self.processor.amd_signature.map(|_| self.calibration.finish());
        let is_on_amds_kvm = self.kvm.is_some() && x86::cpuid::host_amd_signature().is_some();
        boot.command_line.insert_str(0, &boot::vendor_parameters(early_clock, is_on_amds_kvm));
        let state = boot.load(self.ram.memory())?;
        let clock = early_clock.unwrap_or_else(|| self.calibration.finish());
        let Self { ram, cpus, apics, interrupts, kvm, mut events, switch, outcome, .. } = self;
        self.pci.set_storage_apart();
        let (pci, ledger) = (Arc::new(self.pci), Ledger::default());
        events.add_subscriber(Box::new(pci.clone()));
        let placement = Arc::new(Placement::new(cpus, switch.clone(), kvm.is_some()));
        let storage_role = if self.shares.is_empty() { Role::Disks } else { Role::Shares };
        let sandbox = self.sandbox.clone();
        let observed = recording::Machine {
            ram: Arc::new(ram.memory().clone()),
            cpus,
            clock: trace_clock(clock),
            tsc_hz: clock.tsc_hz(),
            shares: self.shares,
            ledger: ledger.clone(),
            kernel: Default::default(),
            confine: Arc::new(move |directory| sandbox.confine(Role::Recording, directory)),
            warn: crate::text::warn_once,
        };
        let observations = Arc::new(Observations::new(observed, placement.clone(), kvm.is_some()));
        let phase = if self.has_command { Phase::Before } else { Phase::During };
        self.orders.into_iter().try_for_each(|order| observations.add_vital(order, phase))?;
        let power = Power::new(
            ram.memory().clone(),
            switch.clone(),
            self.restarts.then(|| restart(placement.clone())),
        );
        let sink = Arc::new(interrupts.clone());
        let devices = Devices::new(sink, pci.clone(), bus_watcher(kvm.clone()), console, power);
        let (prefault, mut prefaulter) = Prefault::new(ram.memory());
        let board = Board {
            prefault,
            devices: devices.into(),
            dormancy: Arc::new(Dormancy::new(cpus, apics.clone())),
            trial: Trial::new(self.trial, ram.memory(), boot.kernel.path(), &switch).into(),
            reload: self.restarts.then(|| boot.into()),
            placement,
            tsc: GuestTsc::new(self.counts_instructions.then(|| InstructionClock::new(cpus))),
            events: events.remote_endpoint(),
            processor: self.processor,
            ledger,
            host_pt: self.host_pt,
            records_with_host_pt: self.records_with_host_pt,
            observations,
            pause: Arc::default(),
            sandbox: self.sandbox,
            clock,
            ram,
            kvm,
            cpus,
            apics,
            interrupts,
            switch,
        };
        let mut storage = EventManager::<Subscriber>::new().map_err(event_loop_error)?;
        storage.add_subscriber(Box::new(Storage(pci)));
        for (name, role, mut events) in
            [("events", Role::Events, events), ("storage", storage_role, storage)]
        {
            board.spawn(name, role, move || {
                loop {
                    events.run().map_err(event_loop_error)?;
                }
            })?;
        }
        board.spawn("prefault", Role::Events, move || {
            prefaulter.run();
            Ok(())
        })?;
        let vcpus_stopped = start_vcpus(&board, &state)?;
        if board.kvm.is_some() {
            let placement = board.placement.clone();
            board.spawn("placement", Role::Events, move || {
                if let Some(count) =
                    std::env::var(FORCE_HANDOVERS).ok().and_then(|it| it.parse().ok())
                {
                    placement.force_handovers(count);
                }
                placement.watch();
                Ok(())
            })?;
        }
        Ok(Running { remote: Remote { board }, outcome, vcpus_stopped })
    }
}

/// The result hears when the last vCPU has stopped, and the guest's output has been passed on.
fn start_vcpus(board: &Board, state: &VcpuState) -> Result<Receiver<()>, Error> {
    // All exist before any runs, so that a host without the memory for them fails at once.
    let mut engines = Vec::new();
    for id in 0..board.cpus {
        let kvm = board.kvm.as_ref().map(|vm| KvmVcpu::new(vm, id, &board.cpuid(id)));
        let mut soft = Cpu::new(&board.ram, state.clone())?;
        board.processor.vmx.into_iter().for_each(|offer| soft.enable_vmx(offer));
        engines.push((id, soft, kvm.transpose()?));
    }
    let (stopped, all_stopped) = mpsc::channel();
    let still_running = Arc::new(AtomicUsize::new(engines.len()));
    for (id, soft, kvm) in engines {
        let (own, stopped, still_running) = (board.clone(), stopped.clone(), still_running.clone());
        board.spawn("vcpu", Role::Vcpu, move || {
            Driver::new(id, own.clone(), soft, kvm).run()?;
            if still_running.fetch_sub(1, Ordering::SeqCst) == 1 {
                own.devices.flush();
                _ = stopped.send(());
            }
            Ok(())
        })?;
    }
    Ok(all_stopped)
}

/// Starts a thread whose error or panic ends the run.
pub fn spawn(
    name: &'static str,
    switch: &Switch,
    work: impl FnOnce() -> Result<(), Error> + Send + 'static,
) -> Result<(), Error> {
    let switch = switch.clone();
    let guarded = move || {
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        if let Err(error) = result.unwrap_or(Err(Error::Panic(name))) {
            switch.end(Outcome::Failed(error));
        }
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(guarded)
        .map(drop)
        .map_err(Error::host("start a thread"))
}

fn restart(placement: Arc<Placement>) -> Restart {
    Box::new(move || placement.call_for_reset())
}

fn bus_watcher(kvm: Option<Arc<KvmVm>>) -> BusWatcher {
    Box::new(move |bus| kvm.iter().for_each(|kvm| kvm.bind_doorbells(bus)))
}

fn event_loop_error(error: event_manager::Error) -> Error {
    Error::host("wait for events")(io::Error::other(error))
}
