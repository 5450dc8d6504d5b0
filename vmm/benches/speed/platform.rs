//! The five ways of running the workloads.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use images::{Cache, KernelChoice};

use crate::qemu::Qemu;
use crate::shell::Shell;
use crate::workload::{self, Group};
use crate::{Result, inputs, whole_trace};

pub const PTVMM: &str = env!("CARGO_BIN_EXE_ptvmm");

/// No guest runs for longer, in seconds.
pub const TIME_LIMIT: &str = "600";
/// The RAM of each guest.
pub const MEMORY: &str = "2G";

/// Takes the event, then the command. perf shares the one vCPU with the workload, and must preempt it
/// to drain the buffer in time. The buffer's size covers the pauses of the host's file system.
pub const TRACE: &str = r#"exec perf record --quiet --no-buildid --realtime=1 -m ,64M -e "$@""#;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Platform {
    Native,
    Qemu,
    Untraced,
    Traced,
    Recorded,
}

impl Platform {
    pub const ALL: [Self; 5] =
        [Self::Native, Self::Qemu, Self::Untraced, Self::Traced, Self::Recorded];

    pub fn name(self) -> &'static str {
        ["native", "qemu", "ptvmm", "traced", "recorded"][self as usize]
    }

    pub fn heading(self) -> &'static str {
        ["native", "QEMU, untraced", "ptvmm, untraced", "ptvmm, traced", "ptvmm, recorded"]
            [self as usize]
    }
}

pub struct Bench<'a> {
    ptvmm: &'a Path,
    directory: &'a Path,
    qemu: Option<Qemu>,
}

impl<'a> Bench<'a> {
    /// Fetches and writes everything beforehand, so that none of it is timed.
    pub fn prepare(ptvmm: &'a Path, directory: &'a Path, with_qemu: bool) -> Result<Self> {
        let cache = Cache::for_user()?;
        let kernel = cache.kernel(&KernelChoice::Default)?;
        cache.perf_directory()?;
        inputs::write(&cache, directory)?;
        let qemu = with_qemu.then(|| Qemu::prepare(&cache, &kernel, directory)).transpose()?;
        Ok(Self { ptvmm, directory, qemu })
    }

    /// The time from launch to exit, on the platforms that have such a row.
    pub fn boot(&self, platform: Platform) -> Result<Option<Duration>> {
        let mut command = match platform {
            Platform::Native | Platform::Traced | Platform::Recorded => return Ok(None),
            Platform::Qemu => self.qemu()?.power_off(),
            Platform::Untraced => run_in(self.ptvmm, &[], ["true"]),
        };
        command.current_dir(self.directory).stdin(Stdio::null());
        let start = Instant::now();
        let output = command.output()?;
        let time = start.elapsed();
        // QEMU's status does not tell a panic from a power-off, but its console does.
        let clean = platform != Platform::Qemu || Qemu::powered_off(&output.stdout);
        if !output.status.success() || !clean {
            return Err(format!("{} did not boot: {output:?}", platform.name()).into());
        }
        Ok(Some(time))
    }

    /// A shell in the directory of the inputs. A guest is freshly booted.
    pub fn shell(&self, platform: Platform, group: Group) -> Result<Shell> {
        let server = ["/bin/sh", "-c", Shell::SERVER];
        let mut command = match platform {
            Platform::Native => time_limited(server),
            Platform::Qemu => self.qemu()?.shell(),
            Platform::Untraced => run_in(self.ptvmm, &[], server),
            Platform::Traced => run_in(
                self.ptvmm,
                &[],
                ["/bin/sh", "-ec", TRACE, "sh", group.event(), "--"].into_iter().chain(server),
            ),
            Platform::Recorded if group == Group::User => {
                run_in(self.ptvmm, &["--record=recording,user"], server)
            }
            Platform::Recorded => run_in(self.ptvmm, &["--record=recording"], server),
        };
        let mut shell = Shell::start(command.current_dir(self.directory))?;
        shell.run(workload::ENVIRONMENT)?;
        Ok(shell)
    }

    /// Checks that the last trace or recording is whole, and deletes it. Gives the size of a trace.
    pub fn take_output(&self, platform: Platform) -> Result<Option<u64>> {
        match platform {
            Platform::Traced => {
                let path = self.directory.join("perf.data");
                let size = whole_trace::size(&File::open(&path)?)?;
                fs::remove_file(path)?;
                Ok(Some(size))
            }
            Platform::Recorded => {
                let path = self.directory.join("recording");
                whole_trace::check_recording(&File::open(path.join("data"))?)?;
                fs::remove_dir_all(path)?;
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    pub fn qemu(&self) -> Result<&Qemu> {
        Ok(self.qemu.as_ref().ok_or("QEMU was not prepared")?)
    }
}

pub fn ptvmm<'a>(options: &[&str], guest_command: impl IntoIterator<Item = &'a str>) -> Command {
    run_in(Path::new(PTVMM), options, guest_command)
}

/// Each guest boots, so that all rounds are alike.
fn run_in<'a>(
    ptvmm: &Path,
    options: &[&str],
    guest_command: impl IntoIterator<Item = &'a str>,
) -> Command {
    let mut command = Command::new(ptvmm);
    command.args([
        "run",
        "--accel=soft",
        "--memory",
        MEMORY,
        "--timeout",
        TIME_LIMIT,
        "--boot-cache=off",
        // The workload `walk` is about a tmpfs, and not about virtio-fs.
        "--overlay=/dev/shm",
    ]);
    command.args(options).arg("--").args(guest_command);
    command
}

pub fn time_limited(words: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", TIME_LIMIT]).args(words);
    command
}
