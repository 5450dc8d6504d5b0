//! `ptvmm report` and `ptvmm diff`.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use report::{Filter, InputOptions, Outputs, Report, directory, report};
use serde::Serialize;
use util::error::FileError;
use util::text;

use crate::cli::{DiffOptions, ReadOptions, ReportOptions};
use crate::error::Error;
use crate::host::file_uses::FileUses;

pub fn run(options: &ReportOptions) -> Result<(), Error> {
    check_files(options)?;
    let mut stdout = BufWriter::new(io::stdout().lock());
    let outputs = Outputs {
        flame_graph: options.flamegraph.as_deref(),
        folded: options.folded.as_deref(),
        pprof: options.pprof.as_deref(),
        timeline: options.perfetto.as_deref(),
        lcov: options.lcov.as_deref(),
        bolt: options.bolt.as_deref(),
        llvm_profile: options.llvm_profile.as_deref(),
        binary: options.binary.as_deref(),
        listing: options.instructions.then_some(&mut stdout),
    };
    let outcome =
        read(&options.read, !options.instructions, |it| report(&options.file, it, outputs));
    let written = match outcome {
        Err(report::Error::File(FileError { source, .. }))
            if source.kind() == ErrorKind::BrokenPipe =>
        {
            Err(source)
        }
        Err(error) => return Err(error.into()),
        Ok(report) => {
            warn_if_nothing_is_selected(&report);
            if options.instructions {
                warn_about_gaps(&report);
                Ok(())
            } else {
                write(&mut stdout, &report, options.json)
            }
        }
    };
    super::ignore_broken_pipe("write the report", written.and_then(|()| stdout.flush()))
}

/// Returns the exit status.
pub fn diff(options: &DiffOptions) -> Result<u8, Error> {
    let names = options.binary.iter().filter_map(|it| it.file_name());
    let files: Vec<_> =
        names.map(|it| introspect::bytes::sanitize_name(it.as_encoded_bytes())).collect();
    let diff = read(&options.read, true, |it| report::diff([&options.a, &options.b], it, &files))?;
    super::ignore_broken_pipe(
        "write the differences",
        write(&mut io::stdout(), &diff, options.json),
    )?;
    Ok(diff.divergence.is_some().into())
}

/// Runs `work` with the options, and perhaps with a progress bar on the terminal.
fn read<T>(
    options: &ReadOptions,
    shows_progress: bool,
    work: impl FnOnce(&InputOptions<'_>) -> T,
) -> T {
    let style = ProgressStyle::with_template("{spinner} Decoding {wide_bar} {percent}%, {elapsed}");
    let bar = if shows_progress { ProgressBar::no_length() } else { ProgressBar::hidden() };
    let bar = bar.with_style(style.expect("the template is valid"));
    // Debug information takes time too, in which no trace is decoded.
    bar.enable_steady_tick(std::time::Duration::from_millis(200));
    let comms = options.comm.iter().map(|it| it.as_encoded_bytes().trim_ascii().into()).collect();
    let outcome = work(&InputOptions {
        filter: Filter {
            comms,
            pids: options.pid.clone(),
            time: options.time.clone(),
            with_init: options.with_init,
        },
        symfs: options.symfs.clone(),
        threads: options.threads,
        progress: Some(&|done, total| {
            bar.set_length(total);
            bar.set_position(done);
        }),
    });
    bar.finish_and_clear();
    outcome
}

fn write(
    out: &mut impl Write,
    value: &(impl Serialize + Display),
    as_json: bool,
) -> io::Result<()> {
    if as_json {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    } else {
        write!(out, "{value}")
    }
}

fn warn_if_nothing_is_selected(report: &Report) {
    if report.instructions == 0 && report.filtered_instructions > 0 {
        text::report(
            "the filters select no instruction; a report with --with-init alone lists the tasks and the times",
        );
    }
}

fn check_files(options: &ReportOptions) -> Result<(), Error> {
    let mut uses = FileUses::default();
    let file = if options.file == Path::new("-") { Path::new("/dev/stdin") } else { &options.file };
    uses.input("the trace", directory(file).as_deref().unwrap_or(file));
    for (flag, path) in [
        ("--flamegraph", &options.flamegraph),
        ("--folded", &options.folded),
        ("--pprof", &options.pprof),
        ("--perfetto", &options.perfetto),
        ("--lcov", &options.lcov),
        ("--bolt", &options.bolt),
        ("--llvm-profile", &options.llvm_profile),
    ] {
        path.iter().for_each(|path| uses.output(flag, path));
    }
    uses.standard_outputs();
    uses.check()
}

/// Reports lost and undecodable trace on stderr, since `--instructions` prints only addresses.
fn warn_about_gaps(report: &Report) {
    report.partial.iter().for_each(|it| text::report(&format!("the list is partial: {it}")));
    if report.decode_errors > 0 {
        let (spans, bytes) = (report.decode_errors, report.undecodable_bytes);
        text::report(&format!("{spans} spans could not be decoded, of {bytes} bytes in all"));
    }
    let gaps: u64 = report.loss.values().map(|loss| loss.gaps).sum();
    if gaps > 0 {
        text::report(&format!("the trace has {gaps} gaps"));
    }
}
