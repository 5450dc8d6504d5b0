//! ioeventfds and irqfds, between KVM and the virtio devices.
//!
//! Both are optimizations. Without them a queue notification is an MMIO exit, and an MSI is an
//! ioctl.

use std::io;

use apic::Msi;
use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi, kvm_msi,
};
use kvm_ioctls::{IoEventAddress, NoDatamatch};
use memory::GuestRam;
use virtio::PciBus;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{KvmVm, PINS};

/// The most MSIs that get an irqfd. The guest controls how many distinct ones there are.
const MAX_ROUTES: usize = 64;

fn halves(address: u64) -> (u32, u32) {
    (address as u32, (address >> 32) as u32)
}

fn gsi(route: usize) -> u32 {
    PINS as u32 + route as u32
}

impl KvmVm {
    /// Registers each device's ioeventfd at the current addresses of its notification registers.
    pub fn update_ioeventfds(&self, pci: &PciBus<GuestRam>) {
        let mut bound = self.ioeventfds.lock();
        for (index, (addresses, eventfd)) in pci.ioeventfds().enumerate() {
            let old = bound.entry(index).or_default();
            if *old != addresses {
                for &address in &*old {
                    _ = self.fd.unregister_ioevent(
                        eventfd,
                        &IoEventAddress::Mmio(address),
                        NoDatamatch,
                    );
                }
                for &address in &addresses {
                    _ = self.fd.register_ioevent(
                        eventfd,
                        &IoEventAddress::Mmio(address),
                        NoDatamatch,
                    );
                }
                *old = addresses;
            }
        }
    }

    /// A message that reaches no APIC is lost, as on hardware.
    pub fn send_msi(&self, msi: Msi) {
        let mut routes = self.routes.lock();
        let known = routes.iter().position(|route| route.0 == msi);
        let route = known.or_else(|| self.add_route(&mut routes, msi).ok());
        if route.is_none_or(|route| routes[route].1.write(1).is_err()) {
            let (address_lo, address_hi) = halves(msi.address);
            _ = self.fd.signal_msi(kvm_msi {
                address_lo,
                address_hi,
                data: msi.data,
                ..Default::default()
            });
        }
    }

    /// Returns once every message has reached its APIC. KVM may leave an irqfd's to a worker
    /// thread, and waits for that when the irqfd is removed.
    pub fn flush_msis(&self) {
        let mut routes = self.routes.lock();
        for (route, (_, irqfd)) in routes.drain(..).enumerate() {
            _ = self.fd.unregister_irqfd(&irqfd, gsi(route));
        }
    }

    fn add_route(&self, routes: &mut Vec<(Msi, EventFd)>, msi: Msi) -> io::Result<usize> {
        let route = routes.len();
        if route == MAX_ROUTES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let entry = |(route, Msi { address, data })| {
            let (address_lo, address_hi) = halves(address);
            let mut entry = kvm_irq_routing_entry {
                gsi: gsi(route),
                type_: KVM_IRQ_ROUTING_MSI,
                ..Default::default()
            };
            entry.u.msi =
                kvm_irq_routing_msi { address_lo, address_hi, data, ..Default::default() };
            entry
        };
        let entries: Vec<_> =
            routes.iter().map(|route| route.0).chain([msi]).enumerate().map(entry).collect();
        self.fd
            .set_gsi_routing(&KvmIrqRouting::from_entries(&entries).map_err(io::Error::other)?)?;
        let irqfd = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
        self.fd.register_irqfd(&irqfd, gsi(route))?;
        routes.push((msi, irqfd));
        Ok(route)
    }
}
