//! An open trace, and the passes through it.

use std::collections::BTreeSet;
use std::io;
use std::num::NonZero;
use std::path::Path;

use pt::decode::DecodeError;

use crate::call_stack::{CallTracker, Observer, Thread};
use crate::decode::ParallelDecoder;
use crate::decode::collector::Detail;
use crate::decode::functions::Functions;
use crate::input::Input;
use crate::output::totals::Totals;
use crate::progress::Progress;
use crate::{Error, InputOptions};

pub struct Trace<'a> {
    pub path: &'a Path,
    pub input: Input,
    pub functions: Functions,
    threads: Option<NonZero<usize>>,
    progress: &'a Progress<'a>,
}

impl<'a> Trace<'a> {
    pub fn open(
        path: &'a Path,
        options: &InputOptions<'_>,
        functions: Functions,
        progress: &'a Progress<'a>,
    ) -> Result<Self, Error> {
        let mut trace = Self {
            path,
            input: Input::open(path, options)?,
            functions,
            threads: options.threads,
            progress,
        };
        trace.reject_changed_files()?;
        Ok(trace)
    }

    /// Announces passes, so that the progress has a total.
    pub fn expect_passes(&self, count: u64) {
        self.progress.expect(count * self.input.trace_bytes());
    }

    fn decoder<'b>(&'b self, functions: &'b Functions) -> ParallelDecoder<'b> {
        ParallelDecoder {
            path: self.path,
            input: &self.input,
            functions,
            threads: self.threads,
            progress: self.progress,
        }
    }

    /// Decodes all of it without steps. `list` receives each part of the listing.
    pub fn count(
        &self,
        detail: Detail<'_>,
        mut list: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<Totals, Error> {
        let mut totals = Totals::default();
        self.decoder(&self.functions).run(detail, |chunk, result| {
            list(&result.listing).map_err(Error::file("list the instructions of", self.path))?;
            totals.add(chunk.stream, result);
            Ok(())
        })?;
        Ok(totals)
    }

    /// Decodes all of it, and shows `observer` the stacks. If that fails, it has failed to write
    /// `output`. Also gives `last` the thread that ran last.
    pub fn replay<O: Observer>(
        &self,
        detail: Detail<'_>,
        observer: O,
        output: &Path,
        last: impl FnOnce(&Thread),
    ) -> Result<(O, Totals), Error> {
        let (mut totals, mut calls) =
            (Totals::default(), CallTracker::new(&self.input, &self.functions, observer));
        self.decoder(&self.functions).run(detail, |chunk, mut result| {
            let steps = std::mem::take(&mut result.steps);
            totals.add(chunk.stream, result);
            calls.add(chunk.stream, chunk.start_time, steps).map_err(Error::file("write", output))
        })?;
        calls.finish().map_err(Error::file("write", output))?.map(last);
        Ok((calls.observer, totals))
    }

    /// A file that may have changed, and has no build-id to check, is used only if all of its trace
    /// decodes without errors.
    fn reject_changed_files(&mut self) -> Result<(), Error> {
        let machine = &self.input.machine;
        let is_unverified = |&dso: &u32| machine.dsos[dso as usize].is_unverified(&machine.finder);
        let unverified: BTreeSet<_> =
            (0..machine.dsos.len() as u32).filter(is_unverified).collect();
        let mut changed = BTreeSet::new();
        if !unverified.is_empty() {
            self.expect_passes(1);
            self.decoder(&Functions::default()).run(Detail::default(), |_, result| {
                let mismatches = result.spans.iter().filter(|it| {
                    matches!(
                        it.fault,
                        DecodeError::Mismatch | DecodeError::BadInstruction | DecodeError::NoCode
                    )
                });
                changed.extend(
                    mismatches.filter_map(|it| it.dso).filter(|it| unverified.contains(it)),
                );
                Ok(())
            })?;
        }
        changed.into_iter().for_each(|dso| self.input.machine.dsos[dso as usize].reject());
        Ok(())
    }
}
