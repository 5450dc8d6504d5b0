//! Tracks writeback errors. A guest program's `write` succeeds once the data is in the guest's page
//! cache, so the VMM has to report data that never reached the host.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

use crate::fs::inode::store::NodeId;

/// The most files whose errors are recorded.
const MAX_ERRORS: usize = 100;

/// The writeback status of one share. It outlives the device.
#[derive(Clone, Default)]
pub struct WritebackStatus(Arc<Mutex<State>>);

type ErrorCallback = Box<dyn Fn(PathBuf, io::Error) + Send>;

#[derive(Default)]
struct State {
    lost: Vec<(PathBuf, Errno)>,
    open: HashMap<NodeId, PathBuf>,
    on_error: Option<ErrorCallback>,
}

impl WritebackStatus {
    /// The first 100 files whose writeback the host refused, each with its error.
    pub fn lost(&self) -> Vec<(PathBuf, io::Error)> {
        self.0.lock().lost.iter().map(|(path, error)| (path.clone(), (*error).into())).collect()
    }

    /// Sets a callback that is called as each file is added to [`Self::lost`].
    pub fn on_writeback_error(&self, on_error: impl Fn(PathBuf, io::Error) + Send + 'static) {
        self.0.lock().on_error = Some(Box::new(on_error));
    }

    /// The files that are open for writing, and so may have dirty pages in the guest. Empty once
    /// the agent has reported that everything is written back.
    pub fn unfinished(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = self.0.lock().open.values().cloned().collect();
        paths.sort();
        paths
    }

    pub(in crate::fs) fn record_error(&self, path: PathBuf, error: Errno) {
        let state = &mut *self.0.lock();
        if state.lost.len() < MAX_ERRORS && state.lost.iter().all(|known| known.0 != path) {
            state.on_error.iter().for_each(|on_error| on_error(path.clone(), error.into()));
            state.lost.push((path, error));
        }
    }

    pub(in crate::fs) fn record_open(&self, nodeid: NodeId, path: PathBuf) {
        self.0.lock().open.insert(nodeid, path);
    }

    pub(in crate::fs) fn record_close(&self, nodeid: NodeId) {
        self.0.lock().open.remove(&nodeid);
    }

    pub(in crate::fs) fn record_all_written(&self) {
        self.0.lock().open.clear();
    }
}
