//! The virtio-pci transport: a virtio device as a modern PCI function with MSI-X (virtio 1.2, 4.1).

mod common_cfg;
mod layout;
mod saved;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use event_manager::EventSet;
use parking_lot::{Mutex, MutexGuard};
use vm_memory::GuestMemory;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use self::common_cfg::{CommonCfg, WriteEffect};
pub use self::layout::BAR_SIZE;
use self::layout::{
    COMMON, CapabilityOffsets, DEVICE_CONFIG, ISR, MSIX_PENDING, MSIX_TABLE, NOTIFY, NOTIFY_STRIDE,
};
use crate::device::{DeviceInfo, VirtioDevice};
use crate::pci::config::ConfigSpace;
use crate::pci::msix::Msix;
use crate::pci::read_bytes;
use crate::queue::{QUEUE_BUDGET, Queue, QueueError};
use crate::{Error, MsiSink};

/// The bit of the ISR register that stands for a change of configuration or status.
const ISR_CONFIG: u8 = 1 << 1;

/// Stands for the address of a BAR that is disabled. No access matches it.
const UNMAPPED: u64 = u64::MAX;

pub struct VirtioPciDevice<M> {
    /// A copy of the BAR's address, so that decoding an access takes no lock.
    base: AtomicU64,
    base_at_reset: u32,
    /// Signalled to make the event loop process the queues.
    notify_fd: EventFd,
    /// Requests that need a call to the host are handled on the I/O thread, never on a vCPU's.
    pub uses_iothread: bool,
    state: Mutex<State<M>>,
}

struct State<M> {
    memory: M,
    device: Box<dyn VirtioDevice<M>>,
    info: DeviceInfo,
    config: ConfigSpace,
    capabilities: CapabilityOffsets,
    msix: Msix,
    common: CommonCfg,
    isr: u8,
    has_warned: bool,
}

impl<M: GuestMemory> VirtioPciDevice<M> {
    pub(crate) fn new(
        device: Box<dyn VirtioDevice<M>>,
        memory: M,
        bar: u32,
        msi: Arc<dyn MsiSink>,
    ) -> Result<Self, Error> {
        let notify_fd = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)
            .map_err(|source| Error::Host { action: "create a device's eventfd", source })?;
        let info = device.info();
        let (config, capabilities) = layout::config_space(&info, bar);
        let state = State {
            msix: Msix::new(layout::vectors(&info), msi),
            common: CommonCfg::new(&info),
            memory,
            device,
            info,
            config,
            capabilities,
            isr: 0,
            has_warned: false,
        };
        Ok(Self {
            base: AtomicU64::new(bar.into()),
            base_at_reset: bar,
            notify_fd,
            uses_iothread: false,
            state: Mutex::new(state),
        })
    }

    pub fn use_iothread_if_storage(&mut self) {
        let is_storage = self.lock().device.is_storage();
        self.uses_iothread = is_storage;
    }

    /// The offset of `address` in the BAR.
    pub fn decode(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.base.load(Relaxed))?;
        (offset < BAR_SIZE.into()).then_some(offset as usize)
    }

    /// The queue notification addresses and the eventfd for them. There are no addresses until the
    /// driver enables memory decoding and bus mastering.
    pub fn ioeventfd(&self) -> (Vec<u64>, &EventFd) {
        let state = self.lock();
        let base = state.config.bar().filter(|_| state.config.command().bus_master());
        let queues = |base| {
            let first = u64::from(base) + NOTIFY as u64;
            (first..).step_by(NOTIFY_STRIDE as usize).take(state.info.queue_sizes.len())
        };
        (base.into_iter().flat_map(queues).collect(), &self.notify_fd)
    }

    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let state = &mut *self.lock();
        if let Some((target, len)) = state.capabilities.pci_cfg_target(&state.config, offset) {
            let mut bytes = [0; 4];
            state.read_bar(target, &mut bytes[..len]);
            state.config.set(state.capabilities.pci_cfg_data(), bytes);
        }
        state.config.read(offset, data);
    }

    pub fn write_config(&self, offset: usize, data: &[u8]) {
        let state = &mut *self.lock();
        let was_master = state.config.command().bus_master();
        state.config.write(offset, data);
        self.apply_config(state);
        if state.config.command().bus_master() && !was_master {
            self.notify(state);
        }
        if let Some((target, len)) = state.capabilities.pci_cfg_target(&state.config, offset) {
            let bytes: [u8; 4] = state.config.get(state.capabilities.pci_cfg_data());
            self.write_locked(state, target, &bytes[..len]);
        }
    }

    /// Follows a change to the configuration space.
    fn apply_config(&self, state: &mut State<M>) {
        self.base.store(state.config.bar().map_or(UNMAPPED, u64::from), Relaxed);
        // An MSI is a memory write, so it stays pending while bus mastering is off.
        let is_master = state.config.command().bus_master();
        let control = state.capabilities.msix_control(&state.config);
        state
            .msix
            .set_control(control.with_function_masked(control.function_masked() || !is_master));
    }

    pub fn read_bar(&self, offset: usize, data: &mut [u8]) {
        self.lock().read_bar(offset, data);
    }

    pub fn write_bar(&self, offset: usize, data: &[u8]) {
        match offset {
            NOTIFY..MSIX_TABLE if self.uses_iothread => {
                // Never wait for the lock: the I/O thread holds it while it blocks on the host's disk.
                let is_done = self.state.try_lock().is_some_and(|mut state| {
                    state.process(|device, memory, queues| {
                        device.process_without_host(memory, queues)
                    })
                });
                if !is_done {
                    self.kick();
                }
            }
            _ => self.write_locked(&mut self.lock(), offset, data),
        }
    }

    /// The descriptors for the event loop to watch: the notification eventfd, then the device's
    /// own.
    pub fn event_fds(&self) -> Vec<(RawFd, EventSet)> {
        let edges = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
        let mut event_fds = vec![(self.notify_fd.as_raw_fd(), EventSet::IN)];
        event_fds.extend(self.lock().device.event_fds().iter().map(|fd| (fd.as_raw_fd(), edges)));
        event_fds
    }

    /// Handles an event on the descriptor at `index` of [`Self::event_fds`].
    pub fn handle_event(&self, index: usize) {
        let state = &mut *self.lock();
        match index.checked_sub(1) {
            None => _ = self.notify_fd.read(),
            Some(index) => state.device.handle_fd_event(index),
        }
        self.process_queues(state);
    }

    pub fn reset(&self) {
        let state = &mut *self.lock();
        state.reset();
        state.msix.reset();
        state.config = layout::config_space(&state.info, self.base_at_reset).0;
        self.base.store(self.base_at_reset.into(), Relaxed);
    }

    pub fn drain(&self) {
        let state = &mut *self.lock();
        state.lift_budgets();
        state.device.drain(&state.memory, &mut state.common.queues);
    }

    fn write_locked(&self, state: &mut State<M>, offset: usize, data: &[u8]) {
        match offset {
            COMMON..ISR => match state.common.write(offset - COMMON, data, &state.msix) {
                WriteEffect::None => {}
                WriteEffect::Reset => state.reset(),
                WriteEffect::Start => self.notify(state),
            },
            NOTIFY..MSIX_TABLE => self.notify(state),
            MSIX_TABLE..MSIX_PENDING => state.msix.write_table(offset - MSIX_TABLE, data),
            _ => {}
        }
    }

    /// Handles a notification from a vCPU: here, or by waking the I/O thread.
    fn notify(&self, state: &mut State<M>) {
        if self.uses_iothread { self.kick() } else { self.process_queues(state) }
    }

    fn kick(&self) {
        // This fails only if the counter is saturated, and then the event loop wakes anyway.
        _ = self.notify_fd.write(1);
    }

    /// Processes one budget of requests on every queue, and leaves the rest to the event loop.
    fn process_queues(&self, state: &mut State<M>) {
        if !state
            .process(|device, memory, queues| device.process_queues(memory, queues).map(|()| true))
        {
            self.kick();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<M>> {
        self.state.lock()
    }
}

impl<M: GuestMemory> State<M> {
    /// Gives `work` one budget of requests on every queue, and interrupts for those that it completes.
    /// Both return whether nothing is left for the event loop.
    fn process(
        &mut self,
        work: impl FnOnce(&mut dyn VirtioDevice<M>, &M, &mut [Queue]) -> Result<bool, QueueError>,
    ) -> bool {
        if !self.common.status.is_active() || !self.config.command().bus_master() {
            return true;
        }
        let CommonCfg { queues, queue_vectors, .. } = &mut self.common;
        queues.iter_mut().for_each(|queue| queue.set_budget(QUEUE_BUDGET));
        let outcome = work(&mut *self.device, &self.memory, queues);
        for (queue, &vector) in queues.iter_mut().zip(&*queue_vectors) {
            if queue.take_interrupt(&self.memory) {
                self.msix.signal(vector);
            }
        }
        match outcome {
            Ok(is_done) => is_done && !queues.iter().any(Queue::is_exhausted),
            Err(error) => {
                self.set_needs_reset(&error);
                true
            }
        }
    }

    fn read_bar(&mut self, offset: usize, data: &mut [u8]) {
        match offset {
            COMMON..ISR => self.common.read(offset - COMMON, data),
            ISR => read_bytes(&[std::mem::take(&mut self.isr)], 0, data),
            DEVICE_CONFIG..NOTIFY => {
                read_bytes(&self.info.config, offset - DEVICE_CONFIG, data);
            }
            MSIX_TABLE..MSIX_PENDING => self.msix.read_table(offset - MSIX_TABLE, data),
            MSIX_PENDING.. => self.msix.read_pending(offset - MSIX_PENDING, data),
            _ => data.fill(0),
        }
    }

    fn reset(&mut self) {
        self.lift_budgets();
        self.device.reset(&self.memory, &mut self.common.queues);
        self.common = CommonCfg::new(&self.info);
        self.msix.clear_pending();
        self.isr = 0;
    }

    /// Lets the device empty its queues before a reset or a drain, unless the driver has broken
    /// them.
    fn lift_budgets(&mut self) {
        let is_active = self.common.status.is_active();
        for (queue, &size) in self.common.queues.iter_mut().zip(&self.info.queue_sizes) {
            queue.set_budget(if is_active { size.into() } else { 0 });
        }
    }

    /// Sets `DEVICE_NEEDS_RESET` and sends a configuration change interrupt.
    fn set_needs_reset(&mut self, error: &QueueError) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("the guest's driver broke a virtio device, and must reset it: {error}");
        }
        self.common.status.set_needs_reset(true);
        self.isr |= ISR_CONFIG;
        self.msix.signal(self.common.config_vector);
    }
}
