//! The little of FUSE 7.31 that write-only files need (`include/uapi/linux/fuse.h`). These
//! structures have no hidden padding, so Borsh lays them out as C does.

use borsh::{BorshDeserialize, BorshSerialize};

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const OPEN: u32 = 14;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const INTERRUPT: u32 = 36;
pub const IOCTL: u32 = 39;
pub const BATCH_FORGET: u32 = 42;

pub const WRITE_IN_SIZE: usize = 40;
pub const STATFS_OUT_SIZE: usize = 80;

/// How long Linux may keep a name or attributes, in seconds.
const FOR_EVER: u64 = u32::MAX as u64;

const FOPEN_DIRECT_IO: u32 = 1 << 0;
const FOPEN_NONSEEKABLE: u32 = 1 << 2;
const FOPEN_STREAM: u32 = 1 << 4;

#[derive(BorshDeserialize)]
pub struct InHeader {
    _length: u32,
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    _uid_and_gid: [u32; 2],
    pub pid: i32,
    _padding: u32,
}

#[derive(BorshSerialize)]
pub struct OutHeader {
    length: u32,
    error: i32,
    unique: u64,
}

impl OutHeader {
    pub fn new(unique: u64, error: i32, body_length: usize) -> Self {
        Self { length: (size_of::<Self>() + body_length) as u32, error, unique }
    }
}

/// Linux takes the fields after these as zero.
#[derive(Default, BorshSerialize)]
pub struct InitOut {
    major: u32,
    minor: u32,
    max_readahead: u32,
    flags: u32,
    max_background: u16,
    congestion_threshold: u16,
    max_write: u32,
}

impl InitOut {
    pub fn new(max_write: u32) -> Self {
        Self { major: 7, minor: 31, max_write, ..Self::default() }
    }
}

#[derive(Default, BorshSerialize)]
struct Attributes {
    inode: u64,
    size: u64,
    blocks: u64,
    times: [u64; 3],
    time_nanoseconds: [u32; 3],
    mode: u32,
    links: u32,
    uid: u32,
    gid: u32,
    device: u32,
    block_size: u32,
    flags: u32,
}

impl Attributes {
    fn new(inode: u64, mode: u32) -> Self {
        Self { inode, mode, links: 1, ..Self::default() }
    }
}

#[derive(Default, BorshSerialize)]
pub struct AttrOut {
    valid_seconds: u64,
    valid_nanoseconds: u32,
    padding: u32,
    attributes: Attributes,
}

impl AttrOut {
    pub fn new(node: u64, mode: u32) -> Self {
        Self { valid_seconds: FOR_EVER, attributes: Attributes::new(node, mode), ..Self::default() }
    }
}

#[derive(Default, BorshSerialize)]
pub struct EntryOut {
    node: u64,
    generation: u64,
    valid_seconds: [u64; 2],
    valid_nanoseconds: [u32; 2],
    attributes: Attributes,
}

impl EntryOut {
    pub fn new(node: u64, mode: u32) -> Self {
        let attributes = Attributes::new(node, mode);
        Self { node, valid_seconds: [FOR_EVER; 2], attributes, ..Self::default() }
    }
}

#[derive(BorshSerialize)]
pub struct OpenOut {
    handle: u64,
    flags: u32,
    padding: u32,
}

impl OpenOut {
    /// A file with neither a cache nor a position.
    pub const STREAM: Self =
        Self { handle: 0, flags: FOPEN_DIRECT_IO | FOPEN_NONSEEKABLE | FOPEN_STREAM, padding: 0 };
}

#[derive(BorshSerialize)]
pub struct WriteOut {
    size: u32,
    padding: u32,
}

impl WriteOut {
    pub fn new(size: u32) -> Self {
        Self { size, padding: 0 }
    }
}
