//! Entry points for fuzzers, which parse untrusted input without acting on it.

use std::os::fd::OwnedFd;
use std::path::Path;

use memory::Ram;
use vm_memory::GuestAddress;

use crate::boot::{Boot, Kaslr, Kernel};
use crate::layout::MIB;

/// Whether the request on `socket` would be carried out.
pub fn accepts_request(socket: OwnedFd) -> bool {
    crate::api::check_request(socket).is_ok()
}

/// Whether a small machine would start the kernel in `file`.
pub fn loads_kernel(file: &Path) -> bool {
    Kernel::open(file).is_ok_and(|kernel| {
        let ram = Ram::new(&[(GuestAddress(0), 8 * MIB as usize)]).expect("a little memory");
        let Ok(kaslr) = Kaslr::of(&kernel, "") else { return false };
        let boot = Boot {
            kaslr,
            kernel,
            initramfs: vec![0; 100],
            command_line: "quiet".into(),
            cpus: 1,
            has_power_button: true,
        };
        boot.load(ram.memory()).is_ok()
    })
}
