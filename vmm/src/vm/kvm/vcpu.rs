//! Runs one vCPU under KVM, and lets other threads end that run.

#![allow(unsafe_code, reason = "a signal handler writes to kvm_run, and one ioctl has no wrapper")]

use std::ffi::{c_int, c_ulong, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO,
    kvm_cpuid_entry2, kvm_device_attr,
};
use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;
use vmm_sys_util::signal::register_signal_handler;
use x86::cpuid::{Leaf, Table};
use x86::{DeviceBus, GeneralProtection};

use super::exit::{Next, serve};
use super::{KvmVm, kvm_error};
use crate::error::Error;
use crate::host::kick::KICK;
use crate::vm::clock::GuestTsc;

// kvm-ioctls has this for a vCPU only on Arm.
ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xE1, kvm_device_attr);
ioctl_iow_nr!(KVM_GET_DEVICE_ATTR, KVMIO, 0xE2, kvm_device_attr);

thread_local! {
    /// This thread has been kicked since it last called [`KvmVcpu::clear_kicks`].
    static IS_KICKED: AtomicBool = const { AtomicBool::new(false) };
    /// `kvm_run.immediate_exit` while this thread is in [`kvm_run`], and null otherwise.
    static IMMEDIATE_EXIT: AtomicPtr<u8> = const { AtomicPtr::new(ptr::null_mut()) };
}

/// Makes this thread's KVM_RUN return at once, whether or not it has begun.
fn kick_this_thread() {
    IS_KICKED.with(|it| it.store(true, SeqCst));
    let byte = IMMEDIATE_EXIT.with(|it| it.load(SeqCst));
    if !byte.is_null() {
        // SAFETY: the pointer is set only while `kvm_run`, on this thread, borrows the vCPU that owns
        // the mapping. The byte is written only atomically during that time.
        unsafe { AtomicU8::from_ptr(byte) }.store(1, SeqCst);
    }
}

extern "C" fn on_kick(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    kick_this_thread();
}

/// KVM_RUN, which fails with EINTR if this thread has been kicked.
fn kvm_run(fd: &mut VcpuFd) -> Result<VcpuExit<'_>, kvm_ioctls::Error> {
    struct ClearPointer;
    impl Drop for ClearPointer {
        fn drop(&mut self) {
            IMMEDIATE_EXIT.with(|it| it.store(ptr::null_mut(), SeqCst));
        }
    }

    fd.set_kvm_immediate_exit(0);
    let byte = &raw mut fd.get_kvm_run().immediate_exit;
    let _clear = ClearPointer;
    IMMEDIATE_EXIT.with(|it| it.store(byte, SeqCst));
    // A kick from here on sets the byte itself.
    if IS_KICKED.with(|it| it.load(SeqCst)) {
        kick_this_thread();
    }
    fd.run()
}

pub struct KvmVcpu {
    pub(super) fd: VcpuFd,
    /// KVM's TSC offset, as it was last set or read.
    tsc_offset: u64,
    /// Declared after `fd`, which keeps the kernel's VM alive, so that the RAM is unmapped last.
    pub(super) vm: Arc<KvmVm>,
    pub(super) id: u8,
}

impl KvmVcpu {
    pub fn new(vm: &Arc<KvmVm>, id: u8, cpuid: &Table) -> Result<Self, Error> {
        register_signal_handler(KICK, on_kick).map_err(kvm_error("be interrupted"))?;
        let fd = vm.fd.create_vcpu(id.into()).map_err(kvm_error("create a vCPU"))?;
        let entry = |(function, subleaf, Leaf { eax, ebx, ecx, edx }): (u32, Option<u32>, Leaf)| {
            let flags = subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX);
            kvm_cpuid_entry2 {
                function,
                index: subleaf.unwrap_or(0),
                flags,
                eax,
                ebx,
                ecx,
                edx,
                padding: [0; 3],
            }
        };
        let entries: Vec<_> = cpuid.entries().map(entry).collect();
        let cpuid = CpuId::from_entries(&entries).expect("far fewer leaves than KVM takes");
        fd.set_cpuid2(&cpuid).map_err(kvm_error("take the guest's CPUID"))?;
        Ok(Self { fd, tsc_offset: 0, vm: vm.clone(), id })
    }

    /// Makes the guest's TSC the host's plus `offset`, as it is on the software CPU.
    pub fn set_tsc_offset(&mut self, offset: u64) -> Result<(), Error> {
        self.tsc_offset = offset;
        self.access_tsc_offset(KVM_SET_DEVICE_ATTR()).map_err(kvm_error("set the TSC's offset"))
    }

    /// Passes on what the guest has done to its counter since the last call.
    #[inline]
    pub fn update_tsc(&mut self, tsc: &mut GuestTsc) -> Result<(), Error> {
        if self.tsc_offset == tsc.offset() {
            return Ok(());
        }
        self.follow_tsc(tsc)?;
        self.set_tsc_offset(tsc.offset())
    }

    /// Moves `tsc` on by as much as KVM has raised the offset, as it does when the host's counter has
    /// gone back, in a suspend. With an unstable TSC it also lowers it while the vCPU does not run, and
    /// catches up later; to follow that would lose time, and another amount on each vCPU.
    pub fn follow_tsc(&mut self, tsc: &mut GuestTsc) -> Result<(), Error> {
        let before = self.tsc_offset;
        self.access_tsc_offset(KVM_GET_DEVICE_ATTR())
            .map_err(kvm_error("give the TSC's offset"))?;
        let raised = u64::try_from(self.tsc_offset.wrapping_sub(before) as i64).unwrap_or(0);
        self.tsc_offset = before.wrapping_add(raised);
        tsc.shift(raised);
        Ok(())
    }

    fn access_tsc_offset(&mut self, request: c_ulong) -> Result<(), kvm_ioctls::Error> {
        let (group, attr) = (KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET.into());
        let addr = &raw mut self.tsc_offset as u64;
        let attribute = kvm_device_attr { flags: 0, group, attr, addr };
        // SAFETY: KVM reads the attribute, and reads or writes only the `u64` that it points to.
        match unsafe { ioctl_with_ref(&self.fd, request, &attribute) } {
            0 => Ok(()),
            _ => Err(kvm_ioctls::Error::last()),
        }
    }

    /// Forgets earlier kicks. Call it before each check of whatever a kick is sent for.
    pub fn clear_kicks(&mut self) {
        IS_KICKED.with(|it| it.store(false, SeqCst));
    }

    /// Runs the guest to its next exit and serves that. Returns `None` if there was no exit to serve.
    pub fn run(&mut self, bus: &mut impl DeviceBus) -> Result<Option<Next>, Error> {
        match kvm_run(&mut self.fd) {
            Ok(exit) => Ok(Some(serve(exit, bus))),
            // EAGAIN follows the INIT that wakes a secondary processor.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(None),
            Err(error) => Err(kvm_error("run the guest")(error)),
        }
    }

    /// Completes the instruction of the last exit, without running another.
    pub fn complete_exit(&mut self, bus: &mut impl DeviceBus) -> Result<(), Error> {
        kick_this_thread();
        while self.run(bus)?.is_some() {}
        Ok(())
    }

    /// Answers the [`Next::TraceMsr`] that the last run gave.
    pub fn answer_msr(&mut self, answer: Result<u64, GeneralProtection>) {
        let exit = &mut self.fd.get_kvm_run().__bindgen_anon_1;
        (exit.msr.data, exit.msr.error) = (answer.unwrap_or(0), answer.is_err().into());
    }

    pub fn rip(&self) -> Result<u64, Error> {
        Ok(self.fd.get_regs().map_err(kvm_error("give the registers"))?.rip)
    }
}
