//! virtio-rng.

use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, MmapRegion};

use super::driver::Driver;

#[test]
fn a_request_returns_at_most_256_random_bytes() {
    let mut driver = Driver::new(|bus| bus.add_entropy());
    driver.start();
    [64, 64, 100_000].into_iter().for_each(|reply_len| driver.submit(0, &[], reply_len));
    let replies = driver.pop_all_used(0);
    assert_eq!(replies.iter().map(Vec::len).collect::<Vec<_>>(), [64, 64, 256]);
    assert_ne!(replies[0], replies[1]);
}

/// The software CPU relies on the dirty bitmap to notice that a device has overwritten code.
#[test]
fn a_copy_to_the_guest_dirties_only_the_pages_that_it_fills() {
    let mut driver = Driver::new(|bus| bus.add_entropy());
    driver.start();
    let (output, _) = driver.add_request(0, &[], 8192);
    let region: &MmapRegion<_> = driver.memory.iter().next().unwrap();
    region.bitmap().reset();
    driver.notify(0);
    let dirty = [0, 1].map(|page| region.bitmap().dirty_at(output as usize + page * 4096));
    assert_eq!(dirty, [true, false]);
}
