//! Lets a file that becomes readable end a vCPU's run under KVM.

use std::os::fd::{BorrowedFd, OwnedFd};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber, RemoteEndpoint, SubscriberId};

use super::Subscriber;
use super::board::Board;
use super::placement::Placement;
use crate::error::Error;

/// It rings until it is dropped.
pub struct Bell {
    id: SubscriberId,
    events: RemoteEndpoint<Subscriber>,
}

impl Drop for Bell {
    fn drop(&mut self) {
        let id = self.id;
        _ = self.events.fire(move |events| _ = events.remove_subscriber(id));
    }
}

struct Clapper {
    file: OwnedFd,
    vcpu: u8,
    placement: std::sync::Arc<Placement>,
}

impl MutEventSubscriber for Clapper {
    fn init(&mut self, ops: &mut EventOps) {
        // Without it, the vCPU still looks at the file after each exit.
        _ = ops.add(Events::new(&self.file, EventSet::IN | EventSet::EDGE_TRIGGERED));
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.placement.kick_one(self.vcpu);
    }
}

impl Board {
    pub fn kick_when_readable(&self, vcpu: u8, file: BorrowedFd<'_>) -> Result<Bell, Error> {
        let file = file.try_clone_to_owned().map_err(Error::host("copy a file descriptor"))?;
        let bell = Box::new(Clapper { file, vcpu, placement: self.placement.clone() });
        let added: event_manager::Result<SubscriberId> =
            self.events.call_blocking(|events| Ok(events.add_subscriber(bell)));
        added.map(|id| Bell { id, events: self.events.clone() }).map_err(super::event_loop_error)
    }
}
