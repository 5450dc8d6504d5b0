//! A tap interface, which takes and gives frames with their virtio headers.

#![allow(unsafe_code, reason = "a tap is set up by ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use vm_memory::bitmap::BitmapSlice;

use super::PLAIN_HEADER;
use crate::buffers::Buffers;
use crate::is_printable;

pub struct Tap(File);

impl Tap {
    pub fn open(name: &str) -> io::Result<Self> {
        if !is_printable(name, libc::IFNAMSIZ - 1) {
            return Err(io::Error::other("an interface's name has 1 to 15 printable characters"));
        }
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        let ifr_name =
            std::array::from_fn(|at| name.as_bytes().get(at).map_or(0, |it| it.cast_signed()));
        let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as i16;
        let mut request =
            libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
        let (fd, header_size) = (file.as_raw_fd(), PLAIN_HEADER.len() as libc::c_int);
        // SAFETY: the calls take an `ifreq`, an `int` and a number, which outlive them.
        let has_failed = unsafe {
            libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) < 0
                || libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header_size) < 0
                // An earlier user may have asked for frames larger than the guest takes.
                || libc::ioctl(fd, libc::TUNSETOFFLOAD, 0 as libc::c_ulong) < 0
        };
        if has_failed { Err(io::Error::last_os_error()) } else { Ok(Self(file)) }
    }

    /// A frame that the host refuses is lost, as on a wire.
    pub fn send<B: BitmapSlice>(&self, frame: &mut Buffers<B>) {
        _ = frame.empty_into(&self.0, None);
    }

    pub fn receive<B: BitmapSlice>(&self, room: &mut Buffers<B>) -> Option<usize> {
        room.fill_from(&self.0, None).ok()
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
