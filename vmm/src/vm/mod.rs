//! Builds a VM and starts its threads: one for each vCPU, one for events and one for storage.

mod accel;
mod clock;
mod handle;
mod handover;
mod hang_detector;
mod interrupts;
mod kvm;
mod pause;
mod prefault;
mod shared;
mod threads;
mod vcpu;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use apic::ApicBus;
use event_manager::EventManager;
use memory::{GuestRam, Ram};
use recording::{Phase, VmInfo};
use virtio::PciBus;
use x86::Speculation;
use x86::cpuid::Leaf;

use self::accel::Accelerators;
use self::clock::{Calibration, InstructionClock, TscOrigin};
pub use self::handle::{RunningVm, VmHandle};
use self::handover::AccelSwitch;
use self::hang_detector::HangDetector;
use self::interrupts::Interrupts;
pub use self::kvm::{probe_host_pt, probe_kvm};
use self::prefault::Prefault;
use self::shared::{Cpus, Platform, RunControl, VmShared};
use self::threads::Threads;
use crate::boot::{self, Boot};
use crate::config::{AccelConfig, MachineConfig};
use crate::devices::console::Console;
use crate::devices::power::{Power, Restart};
use crate::devices::{Devices, PciConfigHook};
use crate::error::Error;
use crate::host::kick::{VcpuKicker, event_loop_error};
use crate::inject::{FaultInjection, InjectConfig};
use crate::layout;
use crate::sandbox::{Role, Sandbox};
use crate::shutdown::{Outcome, ShutdownRequest};
use crate::trace::{TraceManager, TraceRequest};

/// The variable that has the software CPU claim Intel's speculation controls, none of which acts
/// there, so that a KVM inside it can be tested with them.
const FORCE_SPEC_CTRL: &str = "PTVMM_FORCE_SPEC_CTRL";

/// A VM that has not started yet, and can still be given devices.
pub struct VmBuilder {
    config: MachineConfig,
    ram: Ram,
    accel: Accelerators,
    apics: ApicBus,
    interrupts: Interrupts,
    pub pci: PciBus<GuestRam>,
    /// The host's directories that the guest sees.
    pub shares: Vec<PathBuf>,
    pub shutdown: ShutdownRequest,
    outcome: Receiver<Outcome>,
    calibration: Calibration,
}

/// What a VM is started with.
pub struct Launch {
    pub boot: Boot,
    pub console: Console,
    /// What the host traces from the start, and whether that waits for the guest's command.
    pub traces: Vec<TraceRequest>,
    pub has_command: bool,
    pub inject: InjectConfig,
    pub sandbox: Sandbox,
}

impl VmBuilder {
    /// If it is `verbose`, it says why a faster accelerator or trace source is not used.
    pub fn new(mut config: MachineConfig, verbose: bool) -> Result<Self, Error> {
        if std::env::var_os(FORCE_SPEC_CTRL).is_some() {
            let all = Leaf { edx: u32::MAX, ..Leaf::default() };
            let flaws = config.model.speculation.arch_capabilities();
            config.model.speculation = Speculation::of(|_, _| all, flaws);
        }
        let calibration = Calibration::start();
        let ram = Ram::new(&layout::ram(config.memory))?;
        let accel = Accelerators::open(config.accel, &ram, &mut config.model, verbose)?;
        let apics = ApicBus::new(config.cpus);
        let interrupts = Interrupts::new(apics.clone());
        let pci =
            PciBus::new(ram.memory().clone(), layout::PCI_WINDOW, Arc::new(interrupts.clone()));
        let ((shutdown, outcome), shares) = (ShutdownRequest::new(), Vec::new());
        Ok(Self {
            config,
            ram,
            accel,
            apics,
            interrupts,
            pci,
            shares,
            shutdown,
            outcome,
            calibration,
        })
    }

    /// Loads the guest and starts the first vCPU. The others wait for that to start them.
    pub fn start(self, launch: Launch) -> Result<RunningVm, Error> {
        let Self { config, ram, accel, apics, interrupts, mut pci, shares, shutdown, .. } = self;
        let Launch { mut boot, sandbox, .. } = launch;

        // The later the TSC's rate is measured, the more exact it is. An AMD guest is told it at boot.
        let early_clock = config.model.amd_signature.map(|_| self.calibration.finish());
        let is_on_amds_kvm = accel.kvm.is_some() && x86::cpuid::host_amd_signature().is_some();
        boot.command_line.insert_str(0, &boot::vendor_parameters(early_clock, is_on_amds_kvm));
        let entry = boot.load(ram.memory())?;
        let counts = config.accel == AccelConfig::Soft { counts_instructions: true };
        let cpus = Cpus {
            count: config.cpus,
            model: config.model,
            clock: early_clock.unwrap_or_else(|| self.calibration.finish()),
            tsc: TscOrigin::new(counts.then(|| InstructionClock::new(config.cpus))),
        };

        let events = EventManager::new().map_err(event_loop_error)?;
        let kicker = Arc::new(VcpuKicker::new(events.remote_endpoint()));
        let uses_kvm = accel.kvm.is_some();
        let accel_switch = AccelSwitch::new(cpus.count, kicker.clone(), shutdown.clone(), uses_kvm);
        let control = RunControl {
            kicker: kicker.clone(),
            shutdown: shutdown.clone(),
            accel_switch: accel_switch.into(),
            pause: Default::default(),
            hang_detector: HangDetector::new(cpus.count, apics.clone()),
        };

        let storage_role = if shares.is_empty() { Role::Disks } else { Role::Shares };
        let (info, trace_wakeups) = describe_for_tracing(&ram, &cpus, shares, sandbox.clone());
        let traces = Arc::new(TraceManager::new(info, kicker, uses_kvm));
        let phase = if launch.has_command { Phase::Before } else { Phase::During };
        launch.traces.into_iter().try_for_each(|request| traces.start_with_vm(request, phase))?;
        let injection =
            FaultInjection::new(launch.inject, ram.memory(), boot.kernel.path(), &shutdown);

        pci.move_storage_to_iothread();
        let pci = Arc::new(pci);
        let restart = config.restarts.then(|| restart(control.accel_switch.clone()));
        let power = Power::new(ram.memory().clone(), shutdown, restart);
        let (msis, on_pci_config) = (Arc::new(interrupts.clone()), pci_config_hook(&accel));
        let devices = Devices::new(msis, pci.clone(), on_pci_config, launch.console, power);
        let (prefault, prefaulter) = Prefault::new(ram.memory());
        let reload = config.restarts.then_some(boot);
        let platform = Platform { ram, prefault, apics, interrupts, devices, reload };

        let vm = Arc::new(VmShared { cpus, platform, accel, control, traces, injection });
        let threads = Threads { vm: &vm, sandbox };
        threads.start_devices(events, pci, storage_role)?;
        threads.start_prefaulter(prefaulter)?;
        threads.start_trace_supervisor(trace_wakeups)?;
        let vcpus_stopped = threads.start_vcpus(&entry)?;
        threads.start_accel_switch()?;
        Ok(RunningVm { handle: VmHandle(vm), outcome: self.outcome, vcpus_stopped })
    }
}

/// The receiver gets a message whenever a trace session needs polling.
fn describe_for_tracing(
    ram: &Ram,
    cpus: &Cpus,
    shares: Vec<PathBuf>,
    sandbox: Sandbox,
) -> (VmInfo, Receiver<()>) {
    let (wake, wakeups) = mpsc::sync_channel(1);
    let info = VmInfo {
        ram: Arc::new(ram.memory().clone()),
        cpus: cpus.count,
        clock: cpus.trace_clock(),
        tsc_hz: cpus.clock.tsc_hz(),
        shares,
        ledger: Default::default(),
        kernel: Default::default(),
        confine: Arc::new(move |directory| sandbox.confine(Role::Recording, directory)),
        notify: Arc::new(move || _ = wake.try_send(())),
        warn: util::text::warn_once,
    };
    (info, wakeups)
}

fn restart(accel_switch: Arc<AccelSwitch>) -> Restart {
    Box::new(move || accel_switch.request_reset())
}

fn pci_config_hook(accel: &Accelerators) -> PciConfigHook {
    let kvm = accel.kvm.clone();
    Box::new(move |bus| kvm.iter().for_each(|kvm| kvm.update_ioeventfds(bus)))
}
