//! Whole-CPU tests, on a small machine with no devices.

mod debug;
mod differential;
mod flow;
mod interrupts;
mod isolation;
mod links;
mod locked;
pub mod machine;
mod modes;
mod paging;
mod self_modifying;
mod vectors;
mod windows;

use iced_x86::code_asm::ebp;
use x86::{Gpr, Segment};

use self::machine::*;
use crate::shadow::{page_index, region_start};
use crate::{Cpu, Exit};

/// Set `PTVMM_TEST_SEED` to try other cases.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("PTVMM_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    fastrand::Rng::with_seed(seed)
}

/// Runs `body` with EBP counting down from `times` to 1.
fn repeat(a: &mut Asm, times: u32, body: impl FnOnce(&mut Asm) -> Assembled) -> Assembled {
    let mut again = a.create_label();
    a.mov(ebp, times)?;
    a.set_label(&mut again)?;
    body(a)?;
    a.dec(ebp)?;
    a.jnz(again)
}

/// Runs the machine's vCPU beside a second one that starts at `rip`, and returns that one.
fn run_two(machine: &mut Machine, rip: u64) -> Cpu {
    run_beside_second(machine, rip, Machine::run_to_halt).1
}

/// Likewise, where `run` runs the first.
fn run_beside_second<T>(machine: &mut Machine, rip: u64, run: fn(&mut Machine) -> T) -> (T, Cpu) {
    let mut state = kernel_state();
    (state.rip, state[Gpr::Rsp]) = (rip, INTERRUPT_STACK);
    let mut second = Cpu::new(&machine.ram, state).unwrap();
    // The limit only ends a hang: it takes minutes of spinning to reach.
    let long_running_bus = || TestBus { polls_left: 20_000_000, ..TestBus::default() };
    machine.bus = long_running_bus();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| assert!(matches!(second.run(&mut long_running_bus()), Exit::Halted(_))));
        run(machine)
    });
    (outcome, second)
}

// The fuzzer shares `machine`, from outside the crate, so methods that need private fields are here.
impl Machine {
    /// Goes to `rip` with the TLBs as they are. Privilege level 1 makes the CPU step.
    pub fn enter(&mut self, cpl: u8, rip: u64) {
        let (code, stack) = if cpl == 3 { (USER_CS, USER_SS) } else { (KERNEL_CS, KERNEL_SS) };
        let state = &mut self.cpu.state;
        state.cs = Segment::flat_code(code | u16::from(cpl), cpl, true);
        state.ss = Segment::flat_data(stack | u16::from(cpl), cpl);
        state.rip = rip;
        self.cpu.events = Default::default();
    }

    /// Whether the window in which user code ran last has the page at `address`.
    fn is_in_window(&mut self, address: u64) -> bool {
        let jit = self.cpu.jit();
        let region =
            jit.selected_window().and_then(|it| jit.window_region(it, region_start(address)));
        region.is_some_and(|it| it[page_index(address)].present())
    }
}
