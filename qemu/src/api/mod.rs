//! The part of QEMU's plugin interface that is used here, in its version 7.
//!
//! The functions are looked up by name. A QEMU that lacks one can then still open the plugin, and its
//! user be told what to do.

#![allow(unsafe_code, reason = "these are calls into QEMU")]

mod byte_array;
mod memory;
mod registers;
mod rip_field;
mod scoreboard;
mod translation;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use self::byte_array::GArray;
pub use self::memory::{PhysicalMemory, read_virtual};
pub use self::registers::{Register, Registers};
pub use self::rip_field::RipField;
use self::scoreboard::Entry;
pub use self::scoreboard::{Field, Slot, SlotPointer};
pub use self::translation::{Insn, Tb, VcpuCallback};

/// The version of the interface, which QEMU has had since 11.1.
pub const VERSION: c_int = 7;

/// What QEMU says of itself as it installs a plugin.
#[repr(C)]
pub struct Info {
    pub target: *const c_char,
    _versions: [c_int; 2],
    pub is_system: bool,
    _initial_vcpus: c_int,
    /// Only if `is_system`.
    pub max_vcpus: c_int,
}

/// A pointer to something of QEMU's.
type Opaque = *mut c_void;

/// Takes the vCPU's index, the kind of event, and the linear addresses from and to which it leads.
type DisconCallback = extern "C" fn(u32, c_int, u64, u64, u64);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// The error is the name of a function that is missing.
            fn find() -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    let name = concat!(stringify!($name), "\0");
                    // SAFETY: the name ends with a NUL. QEMU has checked the version, so a function
                    // of this name has this type.
                    let function = unsafe {
                        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast());
                        std::mem::transmute::<Opaque, Option<Function>>(address)
                    };
                    function.ok_or(stringify!($name))?
                },)*})
            }
        }
    };
}

// The last argument of a callback, and of the function that registers it, is a word of the plugin's.
functions! {
    g_array_free(*mut GArray, c_int) -> Opaque;
    g_byte_array_new() -> *mut GArray;
    g_byte_array_set_size(*mut GArray, u32) -> *mut GArray;
    g_byte_array_unref(*mut GArray);
    qemu_plugin_get_registers() -> *mut GArray;
    qemu_plugin_insn_data(Opaque, *mut u8, usize) -> usize;
    qemu_plugin_insn_size(Opaque) -> usize;
    qemu_plugin_insn_vaddr(Opaque) -> u64;
    qemu_plugin_read_memory_hwaddr(u64, *mut GArray, usize) -> c_int;
    qemu_plugin_read_memory_vaddr(u64, *mut GArray, usize) -> bool;
    qemu_plugin_read_register(usize, *mut GArray) -> bool;
    qemu_plugin_register_atexit_cb(u64, extern "C" fn(u64), u64);
    qemu_plugin_register_flush_cb(u64, extern "C" fn(u64), u64);
    qemu_plugin_register_vcpu_discon_cb(u64, c_int, DisconCallback, u64);
    qemu_plugin_register_vcpu_init_cb(u64, VcpuCallback, u64);
    qemu_plugin_register_vcpu_insn_exec_cb(Opaque, VcpuCallback, c_int, u64);
    qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(Opaque, c_int, Entry, u64);
    qemu_plugin_register_vcpu_tb_exec_cond_cb(Opaque, VcpuCallback, c_int, c_int, Entry, u64, u64);
    qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(Opaque, c_int, Entry, u64);
    qemu_plugin_register_vcpu_tb_trans_cb(u64, extern "C" fn(Tb, u64), u64);
    qemu_plugin_scoreboard_find(Opaque, u32) -> *mut Slot;
    qemu_plugin_scoreboard_new(usize) -> Opaque;
    qemu_plugin_set_pc(u64) -> !;
    qemu_plugin_tb_get_insn(Opaque, usize) -> Opaque;
    qemu_plugin_tb_n_insns(Opaque) -> usize;
    qemu_plugin_write_memory_hwaddr(u64, *mut GArray) -> c_int;
    qemu_plugin_write_register(usize, *mut GArray) -> bool;
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

#[inline]
fn qemu() -> &'static Functions {
    FUNCTIONS.get().expect("no callback comes before `connect`")
}

/// Looks the functions up. The error is the name of one that is missing.
pub fn connect() -> Result<(), &'static str> {
    _ = FUNCTIONS.set(Functions::find()?);
    scoreboard::create();
    Ok(())
}

/// The callbacks that belong to no block.
pub struct Callbacks {
    /// On the vCPU's thread, before its first instruction.
    pub vcpu_init: VcpuCallback,
    pub translate: extern "C" fn(Tb, u64),
    /// An instruction has raised an exception, which is not delivered yet.
    pub exception: DisconCallback,
    /// An interrupt or an exception has been delivered. QEMU's big lock is held.
    pub interrupt: DisconCallback,
    /// All translated code has been dropped. No vCPU runs.
    pub flush: extern "C" fn(u64),
    pub exit: extern "C" fn(u64),
}

impl Callbacks {
    pub fn register(self, plugin: u64) {
        const INTERRUPT: c_int = 1;
        const EXCEPTION: c_int = 2;
        let qemu = qemu();
        // SAFETY: each callback has the type that QEMU calls it with. QEMU checks `plugin`.
        unsafe {
            (qemu.qemu_plugin_register_vcpu_init_cb)(plugin, self.vcpu_init, 0);
            (qemu.qemu_plugin_register_vcpu_tb_trans_cb)(plugin, self.translate, 0);
            (qemu.qemu_plugin_register_vcpu_discon_cb)(plugin, EXCEPTION, self.exception, 0);
            (qemu.qemu_plugin_register_vcpu_discon_cb)(plugin, INTERRUPT, self.interrupt, 0);
            (qemu.qemu_plugin_register_flush_cb)(plugin, self.flush, 0);
            (qemu.qemu_plugin_register_atexit_cb)(plugin, self.exit, 0);
        }
    }
}

/// Leaves the block whose callback this is, and goes on at `rip`.
///
/// # Safety
///
/// QEMU does that with `longjmp`, so no frame of the callback may have anything to drop.
pub unsafe fn jump(rip: u64) -> ! {
    // SAFETY: the caller's promise.
    unsafe { (qemu().qemu_plugin_set_pc)(rip) }
}

/// # Safety
///
/// `text` must be a C string.
pub unsafe fn bytes_of<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text).to_bytes() }
}
