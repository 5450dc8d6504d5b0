//! The vector registers on their way into translated code and out of it.

use iced_x86::code_asm::*;

use super::machine::*;
use super::{repeat, seeded};
use crate::jit::LOG_RECORDS;

/// The switch skips the upper halves if all are zero, so each is the only one in use in turn.
#[test]
fn a_lone_bit_in_an_upper_half_outlives_sse_code() {
    let mut rng = seeded();
    for register in 0..16 {
        let mut machine =
            Machine::with_kernel(|a| repeat(a, 3 * LOG_RECORDS as u32, |a| a.movaps(xmm1, xmm0)));
        let mut expected = [[[0; 16]; 2]; 16];
        expected.iter_mut().for_each(|[low, _]| rng.fill(low));
        expected[register][1] = (1_u128 << rng.u8(..128)).to_le_bytes();
        machine.cpu.fpu.ymm = expected;
        machine.run_to_halt();
        expected[1][0] = expected[0][0];
        assert_eq!(machine.cpu.fpu.ymm, expected, "YMM{register}");
    }
}
