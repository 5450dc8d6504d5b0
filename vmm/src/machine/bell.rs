//! Lets a file that becomes readable end a vCPU's run under KVM.

use std::os::fd::{BorrowedFd, OwnedFd};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber, SubscriberId};

use super::board::Board;
use super::placement::Placement;
use crate::error::Error;

struct Bell {
    file: OwnedFd,
    vcpu: u8,
    placement: std::sync::Arc<Placement>,
}

impl MutEventSubscriber for Bell {
    fn init(&mut self, ops: &mut EventOps) {
        // Without it, the vCPU still looks at the file after each exit.
        _ = ops.add(Events::new(&self.file, EventSet::IN | EventSet::EDGE_TRIGGERED));
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.placement.kick_one(self.vcpu);
    }
}

impl Board {
    /// The event loop keeps a copy of the file open for the rest of the run.
    pub fn kick_when_readable(&self, vcpu: u8, file: BorrowedFd<'_>) -> Result<(), Error> {
        let file = file.try_clone_to_owned().map_err(Error::host("copy a file descriptor"))?;
        let bell = Box::new(Bell { file, vcpu, placement: self.placement.clone() });
        let added: event_manager::Result<SubscriberId> =
            self.events.call_blocking(|events| Ok(events.add_subscriber(bell)));
        added.map(drop).map_err(super::event_loop_error)
    }
}
