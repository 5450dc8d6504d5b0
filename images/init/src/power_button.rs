//! Powers a system on a disk off when the ACPI power button is pressed, if it has no handler of its
//! own. This runs as a second process of the init's program.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;

/// The argument that makes this program run [`watch`].
pub const ARGUMENT: &str = "watch-power-button";

/// The handlers that a system may have: acpid, or logind. Each is a list of the programs that it
/// needs, and each program a list of alternative paths.
const HANDLERS: [&[&[&str]]; 2] = [
    &[&["/usr/sbin/acpid"]],
    &[
        &["/lib/systemd/systemd-logind"],
        &["/lib/systemd/systemd-udevd"],
        &["/usr/bin/dbus-daemon", "/usr/bin/dbus-broker"],
    ],
];

/// The size of Linux's `struct input_event`.
const EVENT_SIZE: usize = 24;

/// Runs `poweroff` at each input event until that succeeds. The button is the machine's only input
/// device. The working directory must be the system's root.
pub fn watch() {
    let has_any = |files: &&[&str]| files.iter().any(|file| Path::new(file).exists());
    let has_handler = || HANDLERS.iter().any(|handler| handler.iter().all(has_any));
    if rustix::process::chroot(".").is_err() || has_handler() {
        return;
    }
    let Ok(mut button) = File::open("/dev/input/event0") else { return };
    while button.read_exact(&mut [0; EVENT_SIZE]).is_ok() {
        if Command::new("/sbin/poweroff").status().is_ok_and(|status| status.success()) {
            return;
        }
    }
}
