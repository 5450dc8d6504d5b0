//! Routes devices' MSIs to the local APICs of the current accelerator.

use std::sync::Arc;

use apic::{ApicBus, Msi};
use parking_lot::{RwLock, RwLockWriteGuard};
use virtio::MsiSink;

use super::kvm::KvmVm;

/// Clones share the route.
#[derive(Clone)]
pub struct Interrupts {
    apics: ApicBus,
    /// Present while KVM has the APICs.
    kvm: Arc<RwLock<Option<Arc<KvmVm>>>>,
}

impl Interrupts {
    pub fn new(apics: ApicBus) -> Self {
        Self { apics, kvm: Arc::default() }
    }

    pub fn send_msi(&self, msi: Msi) {
        match &*self.kvm.read() {
            Some(kvm) => kvm.send_msi(msi),
            None => self.apics.send_msi(msi),
        }
    }

    /// Makes senders wait, so that nothing reaches an APIC whose state has been read already.
    pub fn lock_route(&self) -> RwLockWriteGuard<'_, Option<Arc<KvmVm>>> {
        self.kvm.write()
    }
}

impl MsiSink for Interrupts {
    fn send(&self, address: u64, data: u32) {
        self.send_msi(Msi { address, data });
    }
}
