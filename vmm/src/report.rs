//! `ptvmm report`.

use std::io::{self, BufWriter, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressStyle};
use recording::report::{Options, report};

use crate::cli::ReportOptions;
use crate::error::Error;
use crate::text;

pub fn run(options: &ReportOptions) -> Result<(), Error> {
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
        Err(recording::Error::File { source, .. }) if source.kind() == ErrorKind::BrokenPipe => {
            Err(source)
        }
        Err(error) => return Err(error.into()),
        Ok(report) if options.instructions => {
            report
                .partial
                .inspect(|problem| text::report(&format!("the list is partial: {problem}")));
            if report.decode_errors > 0 {
                text::report(&format!("{} spans could not be decoded", report.decode_errors));
            }
            Ok(())
        }
        Ok(report) if options.json => serde_json::to_writer_pretty(&mut stdout, &report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(stdout)),
        Ok(report) => write!(stdout, "{report}"),
    };
    match written.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::host("write the report")(error))
        }
        _ => Ok(()),
    }
}
