//! A short run of every target, without a fuzzer.

use fastrand::Rng;
use ptvmm_fuzz::{TARGETS, Target};

const ROUNDS: usize = 300;

fn damaged(seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let Some(mut bytes) = rng.choice(seeds).cloned() else {
        return (0..rng.usize(..2000)).map(|_| rng.u8(..)).collect();
    };
    for _ in 0..rng.usize(1..4) {
        let (at, value) = (rng.usize(..bytes.len()), [0, 0xFF, rng.u8(..)][rng.usize(..3)]);
        bytes[at..].iter_mut().take(1 << rng.u8(..4)).for_each(|byte| *byte = value);
    }
    bytes
}

fn check(target: &Target) {
    let (name, seeds, mut rng) = (target.name, (target.seeds)(), Rng::with_seed(1));
    for (index, seed) in seeds.iter().enumerate() {
        assert!((target.run)(seed), "seed {index} of {name} is not well-formed");
    }
    let far = (0..ROUNDS).filter(|_| (target.run)(&damaged(&seeds, &mut rng))).count();
    assert!(far >= ROUNDS / 100, "only {far} inputs of {name} got far");
}

#[test]
fn damaged_inputs_do_no_harm_and_some_get_far() {
    std::thread::scope(|scope| TARGETS.iter().for_each(|it| _ = scope.spawn(|| check(it))));
}
