//! Carries interrupts from any thread to the local APICs.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use bitfield_struct::bitfield;

use crate::spec::{Msi, MsiAddress, MsiData, delivery};

/// Connects a machine's local APICs to all that interrupts them. Clones share it.
#[derive(Clone, Debug)]
pub struct ApicBus {
    posted: Arc<[PostedInterrupts]>,
}

/// Which local APICs a message is for.
#[derive(Clone, Copy)]
pub(crate) enum Destination {
    Physical(u32),
    Logical(u32),
    AllBut(u8),
    All,
}

impl ApicBus {
    /// A bus for local APICs with the IDs `0..count`.
    pub fn new(count: u8) -> Self {
        Self { posted: (0..count).map(|_| PostedInterrupts::default()).collect() }
    }

    /// Delivers a device's interrupt, and unparks the thread that takes it.
    pub fn send_msi(&self, msi: Msi) {
        let (address, data) = (MsiAddress::from(msi.address), MsiData::from(msi.data));
        if address.window() != MsiAddress::WINDOW {
            return;
        }
        let destination = match address.destination() {
            u8::MAX => Destination::All,
            mask if address.logical() => Destination::Logical(mask.into()),
            id => Destination::Physical(id.into()),
        };
        if data.delivery() != delivery::STARTUP {
            self.send(destination, data.delivery(), data.vector());
        }
    }

    /// Whether any local APIC has been posted something that it has not accepted yet.
    pub fn has_posted(&self) -> bool {
        self.posted.iter().any(PostedInterrupts::is_outstanding)
    }

    pub(crate) fn send(&self, destination: Destination, mode: u8, vector: u8) {
        let targets = (0..=u8::MAX).zip(self.posted.iter());
        let targets = targets.filter(|&(id, posted)| match destination {
            Destination::Physical(wanted) => wanted == id.into(),
            Destination::Logical(mask) => posted.matches_logical(mask),
            Destination::AllBut(sender) => sender != id,
            Destination::All => true,
        });
        let limit = if mode == delivery::LOWEST_PRIORITY { 1 } else { usize::MAX };
        targets.take(limit).for_each(|(_, posted)| posted.post(mode, vector));
    }

    pub(crate) fn posted(&self, id: u8) -> &PostedInterrupts {
        &self.posted[usize::from(id)]
    }
}

/// What other threads have posted to one local APIC, as in a posted-interrupt descriptor, and its logical
/// ID. Each has cache lines of its own.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct PostedInterrupts {
    /// Set after anything is posted, so that the owner polls only this.
    outstanding: AtomicBool,
    nmi: AtomicBool,
    vectors: [AtomicU64; 4],
    /// An [`InitSipi`].
    init_sipi: AtomicU16,
    /// A logical destination names this APIC if it shares a bit with `members`, and its other bits
    /// under `cluster_mask` equal `cluster`.
    members: AtomicU32,
    cluster: AtomicU32,
    cluster_mask: AtomicU32,
    owner: OnceLock<Thread>,
}

/// What was posted to a [`PostedInterrupts`].
pub(crate) struct Pending {
    pub vectors: [u64; 4],
    pub nmi: bool,
    pub init_sipi: InitSipi,
}

/// The last INIT and the first start-up IPI after it. One word, since their order matters.
#[bitfield(u16)]
pub(crate) struct InitSipi {
    pub page: u8,
    pub startup: bool,
    pub init: bool,
    #[bits(6)]
    __: u8,
}

impl PostedInterrupts {
    pub fn set_owner(&self, thread: Thread) {
        self.owner.get_or_init(|| thread);
    }

    pub fn set_logical_id(&self, id: u32, cluster_mask: u32) {
        self.members.store(id & !cluster_mask, Relaxed);
        self.cluster.store(id & cluster_mask, Relaxed);
        self.cluster_mask.store(cluster_mask, Relaxed);
    }

    #[inline]
    pub fn is_outstanding(&self) -> bool {
        self.outstanding.load(Relaxed)
    }

    pub fn take(&self) -> Pending {
        self.outstanding.store(false, SeqCst);
        let take = |word: &AtomicU64| if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) };
        Pending {
            vectors: self.vectors.each_ref().map(take),
            nmi: self.nmi.swap(false, SeqCst),
            init_sipi: self.init_sipi.swap(0, SeqCst).into(),
        }
    }

    fn matches_logical(&self, destination: u32) -> bool {
        destination & self.members.load(Relaxed) != 0
            && destination & self.cluster_mask.load(Relaxed) == self.cluster.load(Relaxed)
    }

    fn post(&self, mode: u8, vector: u8) {
        match mode {
            delivery::FIXED | delivery::LOWEST_PRIORITY => {
                self.vectors[usize::from(vector / 64)].fetch_or(1 << (vector % 64), SeqCst);
            }
            delivery::NMI => self.nmi.store(true, SeqCst),
            delivery::INIT => self.init_sipi.store(InitSipi::new().with_init(true).into(), SeqCst),
            delivery::STARTUP => {
                let start = |old: InitSipi| old.with_startup(true).with_page(vector).into();
                let first = |old| Some(InitSipi::from(old)).filter(|old| !old.startup()).map(start);
                _ = self.init_sipi.fetch_update(SeqCst, SeqCst, first);
            }
            // The machine has no SMM and no PIC.
            _ => return,
        }
        self.outstanding.store(true, SeqCst);
        if let Some(owner) = self.owner.get() {
            owner.unpark();
        }
    }
}
