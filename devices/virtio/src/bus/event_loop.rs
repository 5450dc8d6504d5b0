//! Subscribes the devices' descriptors to the main event loop, or to the I/O thread's.

use std::sync::Arc;

use bitfield_struct::bitfield;
use event_manager::{EventOps, EventSubscriber, Events, MutEventSubscriber};
use vm_memory::GuestMemory;

use super::PciBus;

/// The user data of an epoll event: which function it is for, and which of its descriptors.
#[bitfield(u32)]
struct Token {
    #[bits(16)]
    function: usize,
    #[bits(16)]
    fd_index: usize,
}

impl<M: GuestMemory> PciBus<M> {
    fn subscribe(&self, ops: &mut EventOps, is_iothread: bool) {
        let functions = self.functions.iter().enumerate();
        for (index, function) in functions.filter(|it| it.1.uses_iothread == is_iothread) {
            for (fd_index, (fd, interest)) in function.event_fds().into_iter().enumerate() {
                let token = Token::new().with_function(index).with_fd_index(fd_index);
                if let Err(error) = ops.add(Events::with_data_raw(fd, token.into(), interest)) {
                    tracing::error!("a virtio device cannot join the event loop: {error}");
                }
            }
        }
    }
}

impl<M: GuestMemory> EventSubscriber for PciBus<M> {
    fn init(&self, ops: &mut EventOps) {
        self.subscribe(ops, false);
    }

    fn process(&self, events: Events, _: &mut EventOps) {
        let token = Token::from(events.data());
        self.functions[token.function()].handle_event(token.fd_index());
    }
}

/// The subscriber for the I/O thread's event loop. It runs the devices that
/// [`PciBus::move_storage_to_iothread`] has moved there.
pub struct IoThreadSubscriber<M>(pub Arc<PciBus<M>>);

impl<M: GuestMemory> MutEventSubscriber for IoThreadSubscriber<M> {
    fn init(&mut self, ops: &mut EventOps) {
        self.0.subscribe(ops, true);
    }

    fn process(&mut self, events: Events, ops: &mut EventOps) {
        EventSubscriber::process(&*self.0, events, ops);
    }
}
