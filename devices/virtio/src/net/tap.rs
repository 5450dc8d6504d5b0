//! The tap backend. Frames pass to and from the kernel together with their `virtio_net_hdr`.

#![allow(unsafe_code, reason = "a tap is set up by ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use vm_memory::bitmap::BitmapSlice;

use super::VNET_HEADER;
use crate::iovec::IoVec;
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
        let (fd, header_size) = (file.as_raw_fd(), VNET_HEADER.len() as libc::c_int);
        // SAFETY: the first two ioctls access only the `ifreq` and the `int` that they are given.
        // The third takes its argument by value.
        let has_failed = unsafe {
            libc::ioctl(fd, libc::TUNSETIFF, &raw mut request) < 0
                || libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header_size) < 0
                // A previous user of the tap may have enabled offloads that this device does not
                // offer.
                || libc::ioctl(fd, libc::TUNSETOFFLOAD, 0 as libc::c_ulong) < 0
        };
        if has_failed { Err(io::Error::last_os_error()) } else { Ok(Self(file)) }
    }

    /// A frame that the kernel rejects is dropped.
    pub fn send<B: BitmapSlice>(&self, frame: &mut IoVec<B>) {
        _ = frame.write_to_fd(&self.0, None);
    }

    pub fn receive<B: BitmapSlice>(&self, buffer: &mut IoVec<B>) -> Option<usize> {
        buffer.read_from_fd(&self.0, None).ok()
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
