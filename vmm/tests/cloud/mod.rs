//! Long-lived, untrusted guests: their devices, the API, and containment.

mod api;
mod attach;
mod containment;
mod devices;
mod endurance;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::background::http;
use crate::tracing::report;

/// Keeps the guest serving requests during `work`. None may fail.
fn under_load<T>(port: u16, work: impl FnOnce() -> T) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_done, request) =
        (AtomicBool::new(false), || assert_eq!(http(port, "/", None).unwrap(), b"hello\n"));
    std::thread::scope(|scope| {
        let _stopper = StopOnDrop(&is_done);
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                request();
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            request();
        });
        work()
    })
}
