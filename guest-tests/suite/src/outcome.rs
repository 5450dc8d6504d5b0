//! How a test ends.

use std::fmt::Display;
use std::io;

pub type Outcome<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub enum Stop {
    /// The kernel lacks this.
    Skip(String),
    Fail(String),
}

/// Fails the test, with a message as for `format!`, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::outcome::Stop::Fail(format!($($message)+)));
        }
    };
}

pub(crate) use require;

/// Skips the test unless the kernel has what it `needs`.
pub fn needs(has: bool, what: &str) -> Outcome {
    if has { Ok(()) } else { Err(Stop::Skip(format!("needs {what}"))) }
}

pub trait Doing<T> {
    /// Fails the test, naming the step.
    fn doing(self, step: impl Display) -> Outcome<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, step: impl Display) -> Outcome<T> {
        self.map_err(|error| Stop::Fail(format!("cannot {step}: {error}")))
    }
}

pub trait Refusal {
    /// Fails the test unless `what` was refused with one of `errors`.
    fn must_fail_with(self, errors: &[i32], what: impl Display) -> Outcome;
}

impl<T> Refusal for io::Result<T> {
    fn must_fail_with(self, errors: &[i32], what: impl Display) -> Outcome {
        let expected = io::Error::from_raw_os_error(errors[0]);
        match self {
            Err(error) if errors.contains(&error.raw_os_error().unwrap_or(0)) => Ok(()),
            Err(error) => Err(Stop::Fail(format!("{what} gives {error}, not {expected}"))),
            Ok(_) => Err(Stop::Fail(format!("{what} is accepted, and should give {expected}"))),
        }
    }
}

/// Says in which of its cases a test has failed.
pub fn case<T>(name: impl Display, run: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    run().map_err(|stop| match stop {
        Stop::Fail(why) => Stop::Fail(format!("{name}: {why}")),
        skip => skip,
    })
}
