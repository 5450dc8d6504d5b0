//! What became of the writes that a guest's programs believe to be done.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::nodes::NodeId;

/// How many files are named.
const MAX_LOSSES: usize = 100;

/// A view of one share's writes that outlives the device.
#[derive(Clone, Default)]
pub struct Writes(Arc<Mutex<State>>);

type Report = Box<dyn Fn(PathBuf, io::Error) + Send>;

#[derive(Default)]
struct State {
    lost: Vec<(PathBuf, Errno)>,
    open: HashMap<NodeId, PathBuf>,
    report: Option<Report>,
}

impl Writes {
    /// The first hundred files of which the host refused data that the guest had accepted, and why.
    pub fn lost(&self) -> Vec<(PathBuf, io::Error)> {
        self.0.lock().lost.iter().map(|(path, error)| (path.clone(), (*error).into())).collect()
    }

    /// Has `report` told of each of those as it happens.
    pub fn on_loss(&self, report: impl Fn(PathBuf, io::Error) + Send + 'static) {
        self.0.lock().report = Some(Box::new(report));
    }

    /// The files that are open for writing, and so may have data that is only in the guest. There are
    /// none once its agent has said that all is written.
    pub fn unfinished(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = self.0.lock().open.values().cloned().collect();
        paths.sort();
        paths
    }

    pub(super) fn note_loss(&self, path: PathBuf, error: Errno) {
        let state = &mut *self.0.lock();
        if state.lost.len() < MAX_LOSSES && state.lost.iter().all(|known| known.0 != path) {
            state.report.iter().for_each(|report| report(path.clone(), error.into()));
            state.lost.push((path, error));
        }
    }

    pub(super) fn note_open(&self, node: NodeId, path: PathBuf) {
        self.0.lock().open.insert(node, path);
    }

    pub(super) fn note_closed(&self, node: NodeId) {
        self.0.lock().open.remove(&node);
    }

    pub(super) fn note_all_written(&self) {
        self.0.lock().open.clear();
    }
}
