//! Tests of the devices through a mock driver, which uses only I/O ports, BARs and virtqueues.

mod block;
mod console;
mod driver;
mod fs;
mod net;
mod pci;
mod rng;
mod transport;

pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngAlgorithm, RngSeed};
    let seed = std::env::var("PTVMM_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        // The default one is slow in an unoptimised proptest.
        rng_algorithm: RngAlgorithm::XorShift,
        failure_persistence: None,
        ..Config::default()
    }
}
