//! Whole-CPU tests, on a small machine with no devices.

mod debug;
mod flow;
mod hostile;
mod interrupts;
mod judged;
mod machine;
mod modes;
mod modified_code;
mod paging;

use x86::Segment;

use self::machine::*;

/// Set `PTVMM_TEST_SEED` to try other cases.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("PTVMM_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    fastrand::Rng::with_seed(seed)
}

// The fuzzer shares `machine`, from outside the crate, so what needs its insides stands here.
impl Machine {
    /// Goes to `rip` with the TLBs as they are. Privilege level 1 makes the CPU step.
    pub fn enter(&mut self, cpl: u8, rip: u64) {
        let (code, stack) = if cpl == 3 { (USER_CS, USER_SS) } else { (KERNEL_CS, KERNEL_SS) };
        let state = &mut self.cpu.state;
        state.cs = Segment::flat_code(code | u16::from(cpl), cpl, true);
        state.ss = Segment::flat_data(stack | u16::from(cpl), cpl);
        state.rip = rip;
        self.cpu.latches = Default::default();
    }
}
