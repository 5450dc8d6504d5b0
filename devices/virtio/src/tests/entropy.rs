//! The entropy device.

use super::driver::Driver;

#[test]
fn entropy_comes_in_bounded_pieces() {
    let mut driver = Driver::new(|bus| bus.add_entropy());
    driver.start();
    [64, 64, 100_000].into_iter().for_each(|room| driver.submit(0, &[], room));
    let answers = driver.collect_all(0);
    assert_eq!(answers.iter().map(Vec::len).collect::<Vec<_>>(), [64, 64, 256]);
    assert_ne!(answers[0], answers[1]);
}
