//! A virtio device as a modern PCI function with MSI-X (virtio 1.2, 4.1).

mod common;
mod layout;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use event_manager::EventSet;
use parking_lot::{Mutex, MutexGuard};
use vm_memory::GuestMemory;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use self::common::{Common, Effect};
pub use self::layout::BAR_SIZE;
use self::layout::{
    COMMON, DEVICE_CONFIG, ISR, Landmarks, MSIX_PENDING, MSIX_TABLE, NOTIFY, NOTIFY_STRIDE,
};
use crate::device::{Description, Device};
use crate::pci::config::ConfigSpace;
use crate::pci::msix::Msix;
use crate::pci::read_bytes;
use crate::queue::{Fault, Queue, REQUESTS_PER_TURN};
use crate::{Error, MsiSink};

/// The bit of the ISR register that stands for a change of configuration or status.
const ISR_CONFIG: u8 = 1 << 1;

/// The base of a BAR that does not decode: no access starts there.
const NOWHERE: u64 = u64::MAX;

pub struct Function<M> {
    /// A copy of the BAR, so that finding a function waits for no other's lock.
    base: AtomicU64,
    base_at_reset: u32,
    /// Has the event loop serve the queues.
    doorbell: EventFd,
    /// Only the event loop does that.
    pub is_apart: bool,
    state: Mutex<State<M>>,
}

struct State<M> {
    memory: M,
    device: Box<dyn Device<M>>,
    description: Description,
    config: ConfigSpace,
    landmarks: Landmarks,
    msix: Msix,
    common: Common,
    isr: u8,
    has_warned: bool,
}

impl<M: GuestMemory> Function<M> {
    pub fn new(
        device: Box<dyn Device<M>>,
        memory: M,
        bar: u32,
        msi: Arc<dyn MsiSink>,
    ) -> Result<Self, Error> {
        let doorbell = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)
            .map_err(|source| Error::Host { action: "create a device's eventfd", source })?;
        let description = device.describe();
        let (config, landmarks) = layout::config_space(&description, bar);
        let state = State {
            msix: Msix::new(layout::vectors(&description), msi),
            common: Common::new(&description),
            memory,
            device,
            description,
            config,
            landmarks,
            isr: 0,
            has_warned: false,
        };
        Ok(Self {
            base: AtomicU64::new(bar.into()),
            base_at_reset: bar,
            doorbell,
            is_apart: false,
            state: Mutex::new(state),
        })
    }

    pub fn set_apart_if_storage(&mut self) {
        let is_storage = self.lock().device.is_storage();
        self.is_apart = is_storage;
    }

    /// The offset of `address` in the BAR.
    pub fn decode(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.base.load(Relaxed))?;
        (offset < BAR_SIZE.into()).then_some(offset as usize)
    }

    /// The addresses that notify the queues, once the driver has the device, and what they may ring.
    pub fn doorbell(&self) -> (Vec<u64>, &EventFd) {
        let state = self.lock();
        let base = state.config.bar().filter(|_| state.config.command().bus_master());
        let queues = |base| {
            let first = u64::from(base) + NOTIFY as u64;
            (first..).step_by(NOTIFY_STRIDE as usize).take(state.description.queue_sizes.len())
        };
        (base.into_iter().flat_map(queues).collect(), &self.doorbell)
    }

    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let state = &mut *self.lock();
        if let Some((target, len)) = state.landmarks.window_target(&state.config, offset) {
            let mut bytes = [0; 4];
            state.read_bar(target, &mut bytes[..len]);
            state.config.set(state.landmarks.window_data(), bytes);
        }
        state.config.read(offset, data);
    }

    pub fn write_config(&self, offset: usize, data: &[u8]) {
        let state = &mut *self.lock();
        let was_master = state.config.command().bus_master();
        state.config.write(offset, data);
        self.base.store(state.config.bar().map_or(NOWHERE, u64::from), Relaxed);

        // A message is a write to memory, so it too waits for bus mastering.
        let is_master = state.config.command().bus_master();
        let control = state.landmarks.msix_control(&state.config);
        state
            .msix
            .set_control(control.with_function_masked(control.function_masked() || !is_master));
        if is_master && !was_master {
            self.prompt(state);
        }
        if let Some((target, len)) = state.landmarks.window_target(&state.config, offset) {
            let bytes: [u8; 4] = state.config.get(state.landmarks.window_data());
            self.write_locked(state, target, &bytes[..len]);
        }
    }

    pub fn read_bar(&self, offset: usize, data: &mut [u8]) {
        self.lock().read_bar(offset, data);
    }

    pub fn write_bar(&self, offset: usize, data: &[u8]) {
        match offset {
            // The lock may be held for as long as the host's disk takes.
            NOTIFY..MSIX_TABLE if self.is_apart => self.ring(),
            _ => self.write_locked(&mut self.lock(), offset, data),
        }
    }

    /// What the event loop is to watch: the doorbell, then the device's own descriptors.
    pub fn sources(&self) -> Vec<(RawFd, EventSet)> {
        let edges = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
        let mut sources = vec![(self.doorbell.as_raw_fd(), EventSet::IN)];
        sources.extend(self.lock().device.sources().iter().map(|fd| (fd.as_raw_fd(), edges)));
        sources
    }

    /// Acts on an event from one of [`Self::sources`].
    pub fn wake(&self, source: usize) {
        let state = &mut *self.lock();
        match source.checked_sub(1) {
            None => _ = self.doorbell.read(),
            Some(index) => state.device.source_changed(index),
        }
        self.serve(state);
    }

    pub fn reset(&self) {
        let state = &mut *self.lock();
        state.reset();
        state.msix.reset();
        state.config = layout::config_space(&state.description, self.base_at_reset).0;
        self.base.store(self.base_at_reset.into(), Relaxed);
    }

    pub fn drain(&self) {
        let state = &mut *self.lock();
        state.allow_whole_queues();
        state.device.drain(&state.memory, &mut state.common.queues);
    }

    fn write_locked(&self, state: &mut State<M>, offset: usize, data: &[u8]) {
        match offset {
            COMMON..ISR => match state.common.write(offset - COMMON, data, &state.msix) {
                Effect::None => {}
                Effect::Reset => state.reset(),
                Effect::Start => self.prompt(state),
            },
            NOTIFY..MSIX_TABLE => self.prompt(state),
            MSIX_TABLE..MSIX_PENDING => state.msix.write_table(offset - MSIX_TABLE, data),
            _ => {}
        }
    }

    /// Acts on a vCPU's word that there may be work.
    fn prompt(&self, state: &mut State<M>) {
        if self.is_apart { self.ring() } else { self.serve(state) }
    }

    fn ring(&self) {
        // This fails only if the doorbell is ringing already.
        _ = self.doorbell.write(1);
    }

    /// Gives every queue one turn, and leaves what remains to the event loop.
    fn serve(&self, state: &mut State<M>) {
        if !state.common.status.is_live() || !state.config.command().bus_master() {
            return;
        }
        let Common { queues, queue_vectors, .. } = &mut state.common;
        queues.iter_mut().for_each(|queue| queue.allow(REQUESTS_PER_TURN));
        let outcome = state.device.serve(&state.memory, queues);
        for (queue, &vector) in queues.iter_mut().zip(&*queue_vectors) {
            if queue.take_interrupt(&state.memory) {
                state.msix.signal(vector);
            }
        }
        match outcome {
            Err(fault) => state.give_up(&fault),
            Ok(()) if queues.iter().any(Queue::is_exhausted) => self.ring(),
            Ok(()) => {}
        }
    }

    fn lock(&self) -> MutexGuard<'_, State<M>> {
        self.state.lock()
    }
}

impl<M: GuestMemory> State<M> {
    fn read_bar(&mut self, offset: usize, data: &mut [u8]) {
        match offset {
            COMMON..ISR => self.common.read(offset - COMMON, data),
            ISR => read_bytes(&[std::mem::take(&mut self.isr)], 0, data),
            DEVICE_CONFIG..NOTIFY => {
                read_bytes(&self.description.config, offset - DEVICE_CONFIG, data);
            }
            MSIX_TABLE..MSIX_PENDING => self.msix.read_table(offset - MSIX_TABLE, data),
            MSIX_PENDING.. => self.msix.read_pending(offset - MSIX_PENDING, data),
            _ => data.fill(0),
        }
    }

    fn reset(&mut self) {
        self.allow_whole_queues();
        self.device.reset(&self.memory, &mut self.common.queues);
        self.common = Common::new(&self.description);
        self.msix.clear_pending();
        self.isr = 0;
    }

    /// For a device's last look at its queues. Those of a driver that broke the rules stay shut.
    fn allow_whole_queues(&mut self) {
        let is_live = self.common.status.is_live();
        for (queue, &size) in self.common.queues.iter_mut().zip(&self.description.queue_sizes) {
            queue.allow(if is_live { size.into() } else { 0 });
        }
    }

    fn give_up(&mut self, fault: &Fault) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("the guest's driver broke a virtio device, and must reset it: {fault}");
        }
        self.common.status.set_needs_reset(true);
        self.isr |= ISR_CONFIG;
        self.msix.signal(self.common.config_vector);
    }
}
