//! `ptvmm run`.

use std::io::{self, Read};
use std::path::Path;

use crate::boot::{self, Kernel};
use crate::cli::RunOptions;
use crate::devices::console::{Console, Terminal};
use crate::error::Error;
use crate::machine::{self, Machine, Outcome};
use crate::{status, text};

/// What every kernel is told. `--cmdline` follows it, and so can overrule it.
const COMMAND_LINE: &[&str] = &[
    "console=ttyS0 earlyprintk=ttyS0",
    // Reset at once after a panic, and in a way that tells it from a reboot.
    "panic=-1 reboot=panic_warm",
];

pub fn run(options: &RunOptions) -> Result<u8, Error> {
    let kernel = options.kernel.as_ref().ok_or(Error::Usage("give --kernel".into()))?;
    let kernel = Kernel::open(Path::new(kernel))?;
    let initramfs = options.initramfs.as_deref().map(boot::read_initramfs).transpose()?;
    let terminal = if kernel.is_linux() { Terminal::Programs } else { Terminal::Everything };

    let machine = Machine::new(options.memory)?;
    let switch = machine.switch();
    let initramfs = initramfs.unwrap_or_default();
    let state = boot::load(machine.memory(), kernel, &initramfs, &command_line(options))?;
    let mut console = Console::new(terminal, options.verbose, switch.clone());
    if let Some(path) = &options.console {
        console.copy_to(path)?;
    }
    let tail = console.tail();
    let running = machine.start(state, console)?;
    let devices = running.devices.clone();
    machine::spawn("stdin", &switch, move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
            devices.serial.receive(&buffer[..count]);
        }
        Ok(())
    })?;

    match running.wait(options.timeout) {
        Outcome::PowerOff | Outcome::Reset => Ok(0),
        Outcome::Crash(crash) => {
            tail.show();
            text::report(&format!("the guest crashed: {crash}"));
            Ok(status::CRASH)
        }
        Outcome::Timeout => {
            let limit = humantime::format_duration(options.timeout.unwrap_or_default());
            text::report(&format!("the guest timed out after {limit}"));
            Ok(status::TIMEOUT)
        }
        Outcome::Failed(error) => Err(error),
    }
}

fn command_line(options: &RunOptions) -> String {
    let mut words = COMMAND_LINE.to_vec();
    if !options.verbose && options.console.is_none() {
        // Nobody reads the log unless the guest crashes, and then warnings and worse are enough.
        words.push("loglevel=5");
    }
    words.extend(options.cmdline.as_deref());
    words.join(" ")
}
