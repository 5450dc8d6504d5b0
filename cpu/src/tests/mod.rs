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

/// Set `PTVMM_TEST_SEED` to try other cases.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("PTVMM_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    fastrand::Rng::with_seed(seed)
}
