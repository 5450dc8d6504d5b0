//! Perf events and their memory, with nothing between a test and the kernel.

#![allow(unsafe_code, reason = "perf_event_open, its ioctls and its mappings have no safe wrapper")]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::system::checked;

/// The size that Linux 6.1 knows.
pub const ATTR_SIZE: usize = 128;

/// The attribute of an event in user code. [`Record`] knows the fields that it asks for.
pub fn attribute(kind: u32, config: u64, period: u64) -> perf_event_attr {
    let fields = sys::PERF_SAMPLE_IDENTIFIER
        | sys::PERF_SAMPLE_IP
        | sys::PERF_SAMPLE_TID
        | sys::PERF_SAMPLE_TIME;
    let mut attr = perf_event_attr {
        type_: kind,
        config,
        size: ATTR_SIZE as u32,
        sample_type: fields.into(),
        ..Default::default()
    };
    attr.__bindgen_anon_1.sample_period = period;
    attr.set_sample_id_all(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

pub fn bytes_of(attr: &perf_event_attr) -> &[u8] {
    // SAFETY: the structure is longer, and is all integers without padding.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attr).cast(), ATTR_SIZE) }
}

/// What is watched: a task, or -1 for all, on a CPU, or -1 for any.
#[derive(Clone, Copy)]
pub struct Scope(pub i32, pub i32);

impl Scope {
    pub const THIS_THREAD: Self = Self(0, -1);
    pub const THIS_TASK_ON_CPU_0: Self = Self(0, 0);

    pub const fn whole_cpu(cpu: i32) -> Self {
        Self(-1, cpu)
    }
}

pub struct Event(OwnedFd);

impl Event {
    pub fn open(
        mut attr: perf_event_attr,
        Scope(task, cpu): Scope,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        let leader = leader.map_or(-1, |leader| leader.0.as_raw_fd());
        // SAFETY: `attr` is as large as it says, and a new descriptor has no other owner.
        unsafe {
            let fd =
                perf_event_open(&mut attr, task, cpu, leader, sys::PERF_FLAG_FD_CLOEXEC.into());
            checked(fd.into()).map(|()| Self(OwnedFd::from_raw_fd(fd)))
        }
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: both take a number.
        checked(unsafe { request(self.0.as_raw_fd(), 0) }.into())
    }

    pub fn set_filter(&self, filter: &str) -> io::Result<()> {
        let text = CString::new(filter)?;
        // SAFETY: the call only reads the text.
        checked(unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), text.as_ptr().cast_mut()) }.into())
    }

    /// Sends the records to the ring of `other`.
    pub fn set_output(&self, other: &Self) -> io::Result<()> {
        // SAFETY: the call takes a number.
        checked(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), other.0.as_raw_fd()) }.into())
    }

    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the call writes one word.
        checked(unsafe { ioctls::ID(self.0.as_raw_fd(), &raw mut id) }.into()).map(|()| id)
    }

    /// Whether the kernel has woken readers since the last call.
    pub fn has_woken(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    pub fn map(&self, offset: usize, len: usize, writable: bool) -> io::Result<Mapping> {
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, &self.0, offset as u64)
        }?;
        Ok(Mapping { start: start as usize, len })
    }
}

pub struct Mapping {
    start: usize,
    pub len: usize,
}

impl Mapping {
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.len);
        // SAFETY: the word is aligned and mapped, and the kernel changes it with single stores.
        unsafe { AtomicU64::from_ptr((self.start + offset) as *mut u64) }
    }

    /// Copies `len` bytes at `position` from the ring that fills the mapping after `skip` bytes.
    pub fn copy(&self, skip: usize, position: u64, len: usize) -> Vec<u8> {
        // SAFETY: the bytes are mapped. A kernel that changes them now fails the test anyway.
        let ring =
            unsafe { &std::slice::from_raw_parts(self.start as *const u8, self.len)[skip..] };
        let (before, after) = ring.split_at(position as usize % ring.len());
        let first = len.min(after.len());
        [&after[..first], &before[..(len - first).min(before.len())]].concat()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows from `self`.
        _ = unsafe { munmap(self.start as *mut _, self.len) };
    }
}

/// One of the data ring's, with its header.
pub struct Record(pub Vec<u8>);

impl Record {
    /// The word with this index after the header.
    pub fn word(&self, index: usize) -> u64 {
        self.0
            .get(8 + 8 * index..)
            .and_then(|it| it.first_chunk())
            .map_or(0, |it| u64::from_le_bytes(*it))
    }

    pub fn kind(&self) -> u32 {
        self.0[0].into()
    }

    pub fn misc(&self) -> u32 {
        u16::from_le_bytes([self.0[4], self.0[5]]).into()
    }

    /// The words with the event's ID, the task and the time.
    fn identity(&self) -> [u64; 3] {
        let end = (self.0.len() / 8).max(4) - 1;
        let indices = if self.kind() == sys::PERF_RECORD_SAMPLE {
            [0, 2, 3]
        } else {
            [end - 1, end - 3, end - 2]
        };
        indices.map(|index| self.word(index))
    }

    pub fn event(&self) -> u64 {
        self.identity()[0]
    }

    pub fn thread(&self) -> u32 {
        (self.identity()[1] >> 32) as u32
    }

    pub fn time(&self) -> u64 {
        self.identity()[2]
    }

    /// A sample's address.
    pub fn ip(&self) -> u64 {
        self.word(1)
    }

    /// The trace that a sample carries.
    pub fn trace(&self) -> &[u8] {
        let rest = self.0.get(48..).unwrap_or_default();
        &rest[..rest.len().min(self.word(4) as usize)]
    }
}
