//! The other ways to a branch trace without PT, each on as much work as it can bear.

use std::path::Path;
use std::process::Command;

use images::Cache;

use crate::platform::{Bench, Platform};
use crate::workload::Group;
use crate::{Result, median, timed};

pub fn compare(bench: &Bench, directory: &Path, rounds: u8) -> Result<()> {
    let cache = Cache::for_user()?;
    let (qemu, gdb) = (cache.packages(&["qemu-user"])?, cache.packages(&["gdb"])?);
    let on_host = |command: &mut Command| Ok(timed(command.current_dir(directory), rounds).0);
    let in_shell = |platform, size: u32| {
        let mut shell = bench.shell(platform, Group::User)?;
        let times =
            (0..rounds).map(|_| Ok(shell.run(&format!("./rounds {size}"))?.0.as_secs_f64()));
        let time = median(times.collect::<Result<_>>()?);
        shell.exit().map(|()| time)
    };
    // The time of one round is taken off, so that starting does not count.
    let each = |size: u32, time: &dyn Fn(u32) -> Result<f64>| {
        Result::Ok((time(size + 1)? - time(1)?) / f64::from(size))
    };

    let native = each(4_000_000, &|size| in_shell(Platform::Native, size))?;
    let ours = each(4_000_000, &|size| in_shell(Platform::Traced, size))?;
    let logged = each(20_000, &|size| {
        on_host(qemu.command("qemu-x86_64").args([
            "-d",
            "exec,nochain",
            "-D",
            "/dev/null",
            "rounds",
            &size.to_string(),
        ]))
    })?;
    let recorded = each(128, &|size| {
        let mut command = gdb.command("gdb");
        command.arg("--data-directory").arg(gdb.path("usr/share/gdb")).args(["--batch", "--nx"]);
        command.args(
            ["break work", "run", "record full", "finish"].map(|it| ["-ex", it]).as_flattened(),
        );
        on_host(command.args(["--args", "rounds", &size.to_string()]))
    })?;
    for (way, time) in
        [("ptvmm and perf", ours), ("QEMU's `-d exec`", logged), ("gdb's `record full`", recorded)]
    {
        println!("A branch trace by {way} takes {:.1} times the native time.", time / native);
    }
    Ok(())
}
