//! The Intel Processor Trace unit of one vCPU: the RTIT registers, and output to guest RAM.
//!
//! The unit takes [flow](flow) from any source. It raises no interrupt itself: after
//! [`IntelPt::flow`] and [`IntelPt::write_msr`], its owner asks [`IntelPt::take_pmi`].
//!
//! # In another VMM
//!
//! 1. Put [`Features::cpuid`] into CPUID leaf 0x14, and set bit 25 of leaf 7's EBX.
//! 2. Have KVM's MSR filter pass on each MSR for which [`owns_msr`] holds.
//! 3. While [`IntelPt::demand`] asks for flow, deliver it, and all of it before each such MSR is served.
//!    [`pt::host`] makes flow of the host's own PT.
//! 4. When a PMI is due, set bit 55 of IA32_PERF_GLOBAL_STATUS and raise the local APIC's LVTPC.
//!
//! ```
//! use kvm_ioctls::{MsrExitReason, VcpuExit, WriteMsrExit};
//! use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
//! use pt::packet::{Packet, Reader};
//! use ptvmm_intel_pt::{Clock, Features, IntelPt, owns_msr};
//! use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
//!
//! /// A part of the VMM's loop. `next` is the guest's place after the instruction.
//! fn serve(exit: VcpuExit<'_>, unit: &mut IntelPt<GuestMemoryMmap>, next: TraceContext, tsc: u64) {
//!     match exit {
//!         VcpuExit::X86Rdmsr(msr) if owns_msr(msr.index) => match unit.read_msr(msr.index) {
//!             Ok(value) => *msr.data = value,
//!             Err(_) => *msr.error = 1,
//!         },
//!         VcpuExit::X86Wrmsr(msr) if owns_msr(msr.index) => {
//!             *msr.error = unit.write_msr(msr.index, msr.data, next, tsc).is_err().into();
//!         }
//!         _ => {}
//!     }
//! }
//!
//! let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 20)])?;
//! let clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };
//! let mut unit = IntelPt::new(memory.clone(), Features::ALL, clock, Default::default());
//!
//! // The guest names a page for the output, and enables the tracing of user code's branches.
//! for (index, data) in [(0x560, 0x8000), (0x561, 0xFFF), (0x570, 0x2009)] {
//!     let write = WriteMsrExit { error: &mut 0, reason: MsrExitReason::Filter, index, data };
//!     serve(VcpuExit::X86Wrmsr(write), &mut unit, TraceContext::flat(0x40_0000, 0), 0);
//! }
//! assert!(!unit.demand().is_off());
//! let branches = [Branch::new(Outcomes::NONE, Kind::Jump, 0x40_1234)];
//! unit.flow(Batch { branches: &branches, end: Event::At(0x40_1234), tsc: 100 });
//!
//! let mut trace = [0; 4096];
//! memory.read_slice(&mut trace, GuestAddress(0x8000))?;
//! assert!(Reader::new(&trace).any(|packet| packet == Packet::Tip(0x40_1234)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod backpressure;
mod faults;
mod features;
mod notice;
mod output;
mod schedule;
mod spec;
mod unit;

pub use faults::Fault;
pub use features::Features;
pub use notice::{Notice, REGISTERS, register_name};
pub use pt::encoder::Clock;
pub use schedule::{Schedule, ScheduleState};
pub use unit::{IntelPt, Request, owns_msr};
