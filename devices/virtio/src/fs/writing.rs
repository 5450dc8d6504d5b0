//! Puts the guest's data into the host's files.
//!
//! The guest writes back whole pages, at offsets that follow from its own idea of a file's size. That
//! must not undo what the host has appended meanwhile.

use std::ops::Range;

use fuse::{Transfer, WriteFlags, WriteOut};
use rustix::io::{Errno, Result};
use vm_memory::bitmap::BitmapSlice;

use super::descriptors::Descriptor;
use super::nodes::NodeId;
use super::share::Share;
use super::{host, system};
use crate::buffers::Buffers;

const MAX_GAPS: usize = 16;

/// Appended bytes that later ones have overtaken, as when their page was still being written.
#[derive(Clone)]
pub struct Gap {
    in_guest: Range<u64>,
    on_host: u64,
}

impl Share {
    pub fn write<B: BitmapSlice>(
        &mut self,
        node: NodeId,
        args: Transfer,
        mut data: Buffers<'_, B>,
    ) -> Result<WriteOut> {
        let (file, flags, len) = (self.writer(node)?, WriteFlags::from(args.flags), data.len());
        let end = args.offset.checked_add(len as u64).ok_or(Errno::INVAL)?;
        if flags.clears_set_id() {
            self.clear_set_id(node)?;
        }
        let outcome = self.modify(node, |share| {
            if share.descriptors.only_appends(node) {
                share.append(node, &file, args.offset, &mut data)
            } else if flags.is_write_back() && share.shared_pages.has_any(node) {
                let mut bytes = vec![0; len];
                data.read(&mut bytes);
                share.shared_pages.write(node, &file, args.offset, &bytes)
            } else {
                share.shared_pages.forget_contents(node);
                write_all(&mut data, &file, args.offset)
            }
        });
        let view = &mut self.nodes.get_mut(node)?.view;
        view.is_written = true;
        let size = len - data.len();
        match outcome {
            // Linux keeps the pages as if they were written, and tells only a `close` or `fsync`.
            Err(error) if flags.is_write_back() => {
                view.extend_to(end);
                self.writes.note_loss(host::name_of(&file), error);
                Err(error)
            }
            Err(error) if size == 0 => Err(error),
            _ => {
                view.extend_to(args.offset + size as u64);
                Ok(WriteOut { size: size as u32, unused: 0 })
            }
        }
    }

    /// Asks the host for the errors that it reports only at `close`, as NFS does for a full quota.
    pub fn flush(&mut self, node: NodeId) -> Result<()> {
        if !std::mem::take(&mut self.nodes.get_mut(node)?.view.is_written) {
            return Ok(());
        }
        let file = self.writer(node)?;
        system::close(rustix::io::fcntl_dupfd_cloexec(&file, 0)?)
            .inspect_err(|&error| self.writes.note_loss(host::name_of(&file), error))
    }

    /// What lies beyond the guest's last size is new, and goes to the end of the host's file.
    fn append<B: BitmapSlice>(
        &mut self,
        node: NodeId,
        file: &Descriptor,
        offset: u64,
        data: &mut Buffers<'_, B>,
    ) -> Result<()> {
        let (status, view) = (host::status(file)?, &mut self.nodes.get_mut(node)?.view);
        let Some(known) = view.size().checked_sub(offset) else {
            view.gaps.truncate(MAX_GAPS - 1);
            view.gaps.insert(0, Gap { in_guest: view.size()..offset, on_host: status.stx_size });
            return write_all(data, file, status.stx_size.saturating_add(offset - view.size()));
        };
        let mut known = data.split_off_front(known as usize);
        if view.differs_from(&status) {
            let mut at = offset;
            for Gap { in_guest, on_host } in view.gaps.iter().rev() {
                let start = at.max(in_guest.start);
                known.split_off_front((start - at) as usize);
                at = start.max(in_guest.end);
                let mut late = known.split_off_front((at - start) as usize);
                write_all(&mut late, file, on_host.saturating_add(start - in_guest.start))?;
            }
        } else {
            write_all(&mut known, file, offset)?;
        }
        while data.len() != 0 {
            require_progress(data.append_to(file)?)?;
        }
        Ok(())
    }
}

/// A short write hides its reason until the next.
fn write_all(data: &mut Buffers<'_, impl BitmapSlice>, file: &Descriptor, at: u64) -> Result<()> {
    let end = at.saturating_add(data.len() as u64);
    while data.len() != 0 {
        require_progress(data.empty_into(file, Some(end - data.len() as u64))?)?;
    }
    Ok(())
}

pub fn require_progress(count: usize) -> Result<usize> {
    if count == 0 { Err(Errno::IO) } else { Ok(count) }
}
