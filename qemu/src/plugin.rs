//! The entry points that QEMU calls, each of which passes the call to its vCPU.

#![allow(unsafe_code, reason = "QEMU calls these, and each vCPU's state has no lock")]

use std::cell::{RefCell, UnsafeCell};
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use options::loss::LossStats;
use util::text;

use crate::api::{self, Callbacks, Info, Register, Registers, Slot, SlotPointer, Tb};
use crate::block::Instruction;
use crate::config::Config;
use crate::translate::{self, Hooks};
use crate::vcpu::{Machine, Vcpu};
use crate::{host, tsc};

#[unsafe(no_mangle)]
static qemu_plugin_version: c_int = api::VERSION;

static PLUGIN: OnceLock<Plugin> = OnceLock::new();
/// A place for every value of a byte, so that a callback finds its vCPU without a test.
static VCPUS: [VcpuCell; 256] =
    [const { VcpuCell { vcpu: UnsafeCell::new(None), slot: SlotPointer::new() } }; _];
static HAS_BEEN_CALLED: AtomicBool = AtomicBool::new(false);

struct Plugin {
    machine: Machine,
    stats: Option<File>,
}

struct VcpuCell {
    vcpu: UnsafeCell<Option<Box<Vcpu>>>,
    slot: SlotPointer,
}

// SAFETY: only the vCPU's own thread uses `vcpu`. One that is plugged in again gets a new thread after
// the old one has ended, and the GLib arrays that it then drops belong to no thread.
unsafe impl Sync for VcpuCell {}

/// A QEMU with another version of the interface closes the plugin without a call, and names no cure.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_CLOSE: extern "C" fn() = {
    extern "C" fn on_close() {
        if !HAS_BEEN_CALLED.load(Relaxed) && !cfg!(test) {
            text::report(host::NEEDS_QEMU);
        }
    }
    on_close
};

/// # Safety
///
/// `info` and the `count` strings of `arguments` must be valid.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    info: &Info,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    HAS_BEEN_CALLED.store(true, Relaxed);
    // SAFETY: the caller's promise.
    let (target, arguments) = unsafe {
        let argument = |index| api::bytes_of(*arguments.add(index));
        (api::bytes_of(info.target), (0..count as usize).map(argument).collect())
    };
    if let Err(message) = install(id, info, target, arguments) {
        fail(&message);
    }
    0
}

/// Given an error, QEMU would abort with a report of a bug in the plugin.
fn fail(message: &str) -> ! {
    text::report(message);
    std::process::exit(1)
}

fn install(id: u64, info: &Info, target: &[u8], arguments: Vec<&[u8]>) -> Result<(), String> {
    host::check(target, info.is_system, info.max_vcpus as usize)?;
    let config = Config::parse(arguments)?;
    api::connect().map_err(|name| format!("this QEMU lacks {name}: {}", host::NEEDS_QEMU))?;
    // It keeps its contents until there are new ones.
    let open = |path| {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        file.map_err(|error| format!("cannot write the statistics to {path:?}: {error}"))
    };
    let stats = config.stats.as_ref().map(open).transpose()?;
    let plugin = Plugin { machine: Machine::new(config, tsc::measure_clock()), stats };
    PLUGIN.set(plugin).map_err(|_| "the plugin is loaded twice; give QEMU one -plugin for it")?;
    Callbacks { vcpu_init, translate, exception, interrupt, flush, exit }.register(id);
    Ok(())
}

fn plugin() -> &'static Plugin {
    PLUGIN.get().expect("no callback comes before `install`")
}

/// Only for a callback that QEMU has passed this `index`.
#[inline]
fn with_vcpu<T>(index: u32, work: impl FnOnce(&mut Vcpu, &Slot) -> T) -> Option<T> {
    let cell = &VCPUS[usize::from(index as u8)];
    // SAFETY: this is the vCPU's thread, on which no callback runs within another, and the slot has
    // been found if the vCPU exists.
    unsafe { Some(work((*cell.vcpu.get()).as_mut()?, cell.slot.get())) }
}

extern "C" fn vcpu_init(index: u32, _: u64) {
    host::check_vcpu_thread().unwrap_or_else(|message| fail(message));
    let (machine, cell) = (&plugin().machine, &VCPUS[usize::from(index as u8)]);
    cell.slot.find(index);
    // SAFETY: this is the vCPU's thread.
    unsafe { *cell.vcpu.get() = Some(Box::new(Vcpu::new(index as u8, machine))) };
}

extern "C" fn translate(tb: Tb, _: u64) {
    thread_local!(static REGISTERS: RefCell<Registers> = Registers::new().into());
    const HOOKS: Hooks = Hooks {
        reset,
        block,
        simple_block: simple_block::<false>,
        ordinary_block: simple_block::<true>,
        before,
        after,
    };
    REGISTERS.with_borrow_mut(|registers| translate::instrument(&tb, registers, &HOOKS));
}

extern "C" fn reset(_: u32, _: u64) {
    plugin().machine.note_reset();
}

/// Most of what tracing costs.
extern "C" fn simple_block<const ORDINARY: bool>(index: u32, word: u64) {
    if with_vcpu(index, |vcpu, slot| vcpu.queue_block::<ORDINARY>(word.into(), slot)) == Some(false)
    {
        block(index, word);
    }
}

/// A function of its own, so that [`simple_block`] saves no register.
#[inline(never)]
extern "C" fn block(index: u32, block: u64) {
    if let Some(Some(rip)) = with_vcpu(index, |vcpu, slot| vcpu.on_block(block.into(), slot)) {
        // SAFETY: nothing in this frame needs to be dropped.
        unsafe { api::jump(rip) }
    }
}

/// Passes on the register in which QEMU's generated code keeps `env`.
// SAFETY: it only adds a third argument, and then jumps to a function that takes three.
#[unsafe(naked)]
extern "C" fn before(index: u32, instruction: u64) {
    std::arch::naked_asm!("mov rdx, rbp", "jmp {}", sym before_with_env)
}

extern "C" fn before_with_env(index: u32, instruction: u64, env: usize) {
    let instruction = Instruction::from(instruction);
    with_vcpu(index, |vcpu, slot| {
        if instruction.mode().is_64_bit() {
            // SAFETY: a word that follows this vCPU's RIP is a part of its state, which outlives its callbacks.
            unsafe { vcpu.rip.search(env, || vcpu.registers.get(Register::Rip)) };
        }
        vcpu.before_instruction(instruction, slot);
    });
}

extern "C" fn after(index: u32, _: u64) {
    with_vcpu(index, Vcpu::after_instruction);
}

extern "C" fn exception(index: u32, _: c_int, _: u64, _: u64, _: u64) {
    with_vcpu(index, |vcpu, _| vcpu.on_exception());
}

extern "C" fn interrupt(index: u32, _: c_int, from: u64, to: u64, _: u64) {
    with_vcpu(index, |vcpu, slot| vcpu.on_interrupt(from, to, slot));
}

extern "C" fn flush(_: u64) {
    (0..).zip(&VCPUS).for_each(|(index, cell)| cell.slot.refresh(index));
}

extern "C" fn exit(_: u64) {
    let Plugin { machine, stats, .. } = plugin();
    let losses = LossStats::new(&machine.ledger, machine.clock);
    losses.summary().inspect(|summary| text::report(summary));
    let Some(mut file) = stats.as_ref() else { return };
    let json = serde_json::to_string_pretty(&losses).expect("it has only text and numbers");
    // A pipe has no length.
    _ = file.set_len(0);
    if let Err(error) = writeln!(file, "{json}") {
        text::report(&format!("cannot write the statistics: {error}"));
    }
}
