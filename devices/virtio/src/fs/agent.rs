//! The host's end of [the guest's agent](fuse::agent): what it is to do next, and the requests by which
//! it brings an open file up to date. Those change only the guest.

use std::collections::BTreeSet;

use fuse::agent::{Message, task};
use fuse::{AttrOut, Changes, SetattrIn};
use rustix::io::Result;

use super::host;
use super::nodes::NodeId;
use super::share::Share;

/// Bounds a guest whose agent does not keep up.
const MAX_OUTDATED: usize = 1 << 16;

#[derive(Default)]
pub struct Agent {
    thread: u32,
    task: Option<Message>,
    /// These count syncs.
    wanted: u64,
    begun: u64,
    done: u64,
    outdated: BTreeSet<NodeId>,
}

impl Agent {
    /// Asks for all that is dirty now to be written back, and gives a number for [`Self::has_synced`].
    pub fn want_sync(&mut self) -> u64 {
        self.wanted = self.begun + 1;
        self.wanted
    }

    pub fn has_synced(&self, number: u64) -> bool {
        self.done >= number
    }

    pub fn want_update(&mut self, node: NodeId) {
        if self.outdated.len() < MAX_OUTDATED {
            self.outdated.insert(node);
        }
    }

    pub fn has_updated_all(&self) -> bool {
        self.outdated.is_empty() && self.task.is_none_or(|task| task.node == 0)
    }

    /// Whether a request is the agent's own, about the file that it is updating.
    pub fn is_updating(&self, node: NodeId, thread: u32) -> bool {
        thread == self.thread && self.task.is_some_and(|task| task.node == node)
    }

    /// The agent has come back for more. Gives the task that it had.
    pub fn end_task(&mut self, thread: u32) -> Option<Message> {
        (self.thread, self.done) = (thread, self.begun);
        self.task.take()
    }

    /// `waiter` gives a thread that may have a signal, and is called only if there is nothing else to do.
    pub fn begin_task(
        &mut self,
        share: &mut Share,
        waiter: impl FnOnce() -> Option<u32>,
    ) -> Option<Message> {
        self.task = if self.begun < self.wanted {
            self.begun = self.wanted;
            Some(Message { kind: task::SYNC, ..Message::default() })
        } else {
            let check = |thread| Message { kind: task::CHECK_SIGNAL, thread, ..Message::default() };
            std::iter::from_fn(|| self.outdated.pop_first())
                .find_map(|node| {
                    share.descriptors.is_open(node).then(|| share.update_for(node).ok())?
                })
                .or_else(|| waiter().map(check))
        };
        self.task
    }
}

impl Share {
    /// Whether the host has changed the size or the time of an open file.
    pub fn has_changed(&mut self, node: NodeId) -> bool {
        let status = self.file(node).and_then(host::status);
        status.is_ok_and(|it| self.nodes.get(node).is_ok_and(|node| node.view.differs_from(&it)))
    }

    /// Answers the agent's SETATTR with the host's size, which Linux takes over after a truncation.
    pub fn update_view(&mut self, node: NodeId, new: SetattrIn) -> Result<AttrOut> {
        let (changes, out) = (Changes::from(new.changes), self.attributes(node)?);
        let view = &mut self.nodes.get_mut(node)?.view;
        if changes.size() {
            view.set_size(out.attr.size);
        } else if changes.mtime() {
            view.set_mtime(new.seconds[1], new.nanoseconds[1]);
        }
        Ok(out)
    }

    fn update_for(&mut self, node: NodeId) -> Result<Message> {
        let status = host::status(self.file(node)?)?;
        let view = &self.nodes.get(node)?.view;
        let kind = match view.differs_from(&status) {
            true if view.size() != status.stx_size => task::SET_SIZE,
            true => task::SET_TIME,
            false => task::DROP_PAGES,
        };
        let (seconds, nanoseconds) = (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec.into());
        Ok(Message { kind, thread: 0, node, size: status.stx_size, seconds, nanoseconds })
    }
}
