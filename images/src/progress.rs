//! Progress on stderr, drawn only when that is a terminal and erased when the step ends.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) struct Progress(ProgressBar);

impl Progress {
    /// For a step of unknown length.
    pub fn spinner(step: &str) -> Self {
        Self::new("{spinner} {msg}", step)
    }

    /// For a step that reports through [`Progress::set_percent`].
    pub fn bar(step: &str) -> Self {
        Self::new("{spinner} {msg} [{wide_bar}] {percent:>3}%", step)
    }

    pub fn set_percent(&self, percent: u64) {
        self.0.set_position(percent);
    }

    fn new(template: &str, step: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::new(100)
            .with_style(style.progress_chars("=> "))
            .with_message(step.to_owned())
            .with_finish(ProgressFinish::AndClear);
        bar.enable_steady_tick(Duration::from_millis(100));
        Self(bar)
    }
}
