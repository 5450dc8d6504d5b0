//! Builds a VM and starts its threads: one for each vCPU, one for events and one for storage.

mod accel;
mod clock;
mod device_gate;
mod handle;
mod handover;
mod hang_detector;
mod interrupts;
mod kvm;
mod pause;
mod pending_inputs;
mod prefault;
mod save;
mod shared;
mod threads;
mod vcpu;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use apic::ApicBus;
use event_manager::EventManager;
use memory::{GuestRam, Ram};
use pt::encoder::EncoderThreads;
use recording::{Phase, ReadDisk, VmInfo};
use virtio::PciBus;
use x86::Speculation;
use x86::cpuid::{Clock, Leaf};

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
pub use self::vcpu::{Icount, ReplayInput};
use crate::boot::{self, Boot};
use crate::config::{AccelConfig, MachineConfig};
use crate::devices::console::{Console, ConsoleOutput};
use crate::devices::power::{Power, Restart};
use crate::devices::{Devices, PciConfigHook, vmgenid};
use crate::error::Error;
use crate::host::kick::{VcpuKicker, event_loop_error};
use crate::inject::{FaultInjection, InjectConfig};
use crate::layout;
use crate::replay::FirstState;
use crate::sandbox::{Role, Sandbox};
use crate::shutdown::{Outcome, ShutdownRequest};
use crate::snapshot::SavedVm;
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
    pub disks: Vec<ReadDisk>,
    pub shutdown: ShutdownRequest,
    outcome: Receiver<Outcome>,
    calibration: Calibration,
}

/// Where a guest comes from.
pub enum Start {
    Boot(Boot),
    /// A snapshot whose RAM has been loaded, and what a reset loads.
    Restore(Box<SavedVm>, Option<Boot>),
    /// A replay log, which fills RAM itself, with its kernel's offset.
    Replay(FirstState, u64),
}

/// What a VM is started with.
pub struct Launch {
    pub start: Start,
    /// Present if the machine's configuration has icount.
    pub icount: Option<Icount>,
    pub console: Console,
    /// What the host traces from the start, and whether the guest's command is still to come.
    pub traces: Vec<TraceRequest>,
    pub phase: Phase,
    pub inject: InjectConfig,
    pub sandbox: Sandbox,
}

impl VmBuilder {
    /// If it is `verbose`, it says why a faster accelerator or trace source is not used.
    pub fn new(mut config: MachineConfig, verbose: bool) -> Result<Self, Error> {
        if config.icount && config.model.vmx.is_some() {
            return Err(Error::Usage(
                "--replay-log, --gdb and --inject countdown do not work with vmx=on",
            ));
        }
        if std::env::var_os(FORCE_SPEC_CTRL).is_some() {
            let all = Leaf { edx: u32::MAX, ..Leaf::default() };
            let flaws = config.model.speculation.arch_capabilities();
            config.model.speculation = Speculation::of(|_, _| all, flaws);
        }
        let calibration = Calibration::start();
        let ram = Ram::new(&layout::ram(config.memory))?;
        let accel = Accelerators::open(&mut config, &ram, verbose)?;
        let apics = ApicBus::new(config.cpus);
        let interrupts = Interrupts::new(apics.clone(), config.icount);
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
            disks: Vec::new(),
            shutdown,
            outcome,
            calibration,
        })
    }

    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    pub fn uses_kvm(&self) -> bool {
        self.accel.kvm.is_some()
    }

    /// The rate of this host's TSC. It takes a moment to measure.
    pub fn host_clock(&self) -> Clock {
        self.calibration.finish()
    }

    /// Adds the console whose last port is the session's.
    pub fn add_console(&mut self, mut console: virtio::Console) -> Result<(), Error> {
        if let Some(pending) = self.interrupts.pending.clone() {
            console.on_output(move |address, len| pending.add_output(address.0, len));
        }
        Ok(self.pci.add_console(console)?)
    }

    /// Loads the guest and starts the first vCPU. The others wait for that to start them.
    pub fn start(self, launch: Launch) -> Result<RunningVm, Error> {
        let Self { config, ram, accel, apics, interrupts, mut pci, shares, shutdown, .. } = self;
        let Launch { start, icount, sandbox, .. } = launch;

        let (mut clock, mut saved_devices, mut kernel_path) =
            (config.saved_clock, None, PathBuf::new());
        let mut needs_new_id = false;
        let has_firmware =
            config.has_firmware || matches!(&start, Start::Boot(it) if it.kernel.is_firmware());
        let (first, kernel_offset, reload) = match start {
            Start::Boot(mut boot) => {
                // The later the TSC's rate is measured, the more exact it is. An AMD guest is told it at boot.
                clock = config.model.amd_signature.map(|_| self.calibration.finish());
                let is_on_amds_kvm =
                    accel.kvm.is_some() && x86::cpuid::host_amd_signature().is_some();
                boot.command_line.insert_str(0, &boot::vendor_parameters(clock, is_on_amds_kvm));
                let entry = boot.load(ram.memory())?;
                kernel_path = boot.kernel.path().into();
                (
                    FirstState::Boot(entry.state.into()),
                    entry.kernel_offset,
                    config.restarts.then_some(boot),
                )
            }
            Start::Restore(saved, reload) => {
                let SavedVm { machine, guest, vcpus, devices, .. } = *saved;
                // A command's init reseeds by itself.
                needs_new_id = guest.console != ConsoleOutput::None;
                (clock, saved_devices) =
                    (Clock::from_crystal(machine.clock.0, machine.clock.1), Some(devices));
                (FirstState::Restored(vcpus), machine.kernel_offset, reload)
            }
            Start::Replay(first, kernel_offset) => (first, kernel_offset, None),
        };
        let counts_instructions = config.accel == AccelConfig::Soft { counts_instructions: true };
        let instructions =
            (counts_instructions || config.icount).then(|| InstructionClock::new(config.cpus));
        let cpus = Cpus {
            count: config.cpus,
            model: config.model,
            clock: clock.unwrap_or_else(|| self.calibration.finish()),
            tsc: TscOrigin::new(instructions, first.tsc()),
            counts_instructions,
            has_firmware,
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
        // A replay must see trace reach memory at the same instructions on any host.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spare_cores =
            if icount.is_some() { 0 } else { cores.saturating_sub(cpus.count.into()) };
        let (encoder_threads, encode) = EncoderThreads::new();
        let encoder_threads = (spare_cores > 0).then_some(encoder_threads);
        let (info, trace_wakeups) = describe_for_tracing(
            &ram,
            &cpus,
            shares,
            self.disks,
            encoder_threads.clone(),
            sandbox.clone(),
        );
        let traces = Arc::new(TraceManager::new(info, kicker, uses_kvm));
        launch
            .traces
            .into_iter()
            .try_for_each(|request| traces.start_with_vm(request, launch.phase))?;
        let injection = FaultInjection::new(launch.inject, ram.memory(), &kernel_path, &shutdown);

        pci.move_storage_to_iothread();
        let pci = Arc::new(pci);
        let restart = config.restarts.then(|| restart(control.accel_switch.clone()));
        let guest_shutdown = icount.as_ref().and_then(Icount::guest_shutdown).unwrap_or(shutdown);
        let power = Power::new(ram.memory().clone(), guest_shutdown, restart);
        let (msis, on_pci_config) = (Arc::new(interrupts.clone()), pci_config_hook(&accel));
        let devices = Devices::new(msis, pci.clone(), on_pci_config, launch.console, power);
        let (prefault, prefaulter) = Prefault::new(ram.memory());
        saved_devices.iter().try_for_each(|saved| devices.restore(saved))?;
        if needs_new_id && !vmgenid::renew(ram.memory())? {
            util::text::report(
                "warning: the guest's kernel lacks CONFIG_VMGENID, so until it reseeds by itself, \
                 its random numbers may equal those of other guests from this snapshot",
            );
        }
        let (kernel_offset, gate) = (kernel_offset.into(), Arc::default());
        let platform = Platform {
            ram,
            prefault,
            apics,
            interrupts,
            devices,
            reload,
            kernel_offset,
            gate,
            encoder_threads,
        };

        let vm = Arc::new(VmShared { cpus, platform, accel, control, traces, injection });
        let threads = Threads { vm: &vm, sandbox };
        threads.start_prefaulter(prefaulter)?;
        threads.start_encoders(spare_cores.min(vm.cpus.count.into()), encode)?;
        threads.start_trace_supervisor(trace_wakeups)?;
        let vcpus_stopped = threads.start_vcpus(first, icount)?;
        threads.start_devices(events, pci, storage_role)?;
        if needs_new_id {
            vm.platform.devices.announce_generation();
        }
        threads.start_accel_switch()?;
        Ok(RunningVm { handle: VmHandle(vm), outcome: self.outcome, vcpus_stopped })
    }
}

/// The receiver gets a message whenever a trace session needs polling.
fn describe_for_tracing(
    ram: &Ram,
    cpus: &Cpus,
    shares: Vec<PathBuf>,
    disks: Vec<ReadDisk>,
    encoder_threads: Option<EncoderThreads>,
    sandbox: Sandbox,
) -> (VmInfo, Receiver<()>) {
    let (wake, wakeups) = mpsc::sync_channel(1);
    let info = VmInfo {
        ram: Arc::new(ram.memory().clone()),
        cpus: cpus.count,
        clock: cpus.trace_clock(),
        tsc_hz: cpus.clock.tsc_hz(),
        has_instruction_clock: cpus.counts_instructions,
        shares,
        disks,
        ledger: Default::default(),
        kernel: Default::default(),
        encoder_threads,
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
