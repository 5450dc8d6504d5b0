//! `ptvmm report`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use report::{Options, Report, directory, report};
use util::text;

use crate::cli::ReportOptions;
use crate::error::Error;
use crate::host::file_uses::FileUses;

pub fn run(options: &ReportOptions) -> Result<(), Error> {
    check_files(options)?;
    let style =
        ProgressStyle::with_template("Decoding {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let bar = if options.instructions { ProgressBar::hidden() } else { ProgressBar::no_length() };
    let bar = bar.with_style(style.expect("the template is valid"));
    let mut stdout = BufWriter::new(io::stdout().lock());
    let outcome = report(
        &options.file,
        Options {
            flame_graph: options.flamegraph.as_deref(),
            timeline: options.perfetto.as_deref(),
            listing: options.instructions.then_some(&mut stdout),
            threads: options.threads,
            progress: Some(&|done, total| {
                bar.set_length(total);
                bar.set_position(done);
            }),
        },
    );
    bar.finish_and_clear();
    let written = match outcome {
        Err(report::Error::File { source, .. }) if source.kind() == ErrorKind::BrokenPipe => {
            Err(source)
        }
        Err(error) => return Err(error.into()),
        Ok(report) if options.instructions => {
            warn_about_gaps(&report);
            Ok(())
        }
        Ok(report) if options.json => serde_json::to_writer_pretty(&mut stdout, &report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(stdout)),
        Ok(report) => write!(stdout, "{report}"),
    };
    super::ignore_broken_pipe("write the report", written.and_then(|()| stdout.flush()))
}

fn check_files(options: &ReportOptions) -> Result<(), Error> {
    let mut uses = FileUses::default();
    let file = if options.file == Path::new("-") { Path::new("/dev/stdin") } else { &options.file };
    uses.input("the trace", directory(file).as_deref().unwrap_or(file));
    for (flag, path) in [("--flamegraph", &options.flamegraph), ("--perfetto", &options.perfetto)] {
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
