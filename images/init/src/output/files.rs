//! The FUSE file system that the init serves. [`Node`] lists what it holds.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::symlink;
use std::thread;
use std::time::Duration;

use fuse::opcode::*;
use fuse::*;
use libc::{S_IFDIR, S_IFLNK, S_IFREG};
use parking_lot::Mutex;
use protocol::{FileReply, FileRequest, Stream};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, Signal, kill_process};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::host_files::HostFiles;
use super::socket::Socket;
use crate::port::Port;

pub const MOUNT_POINT: &str = "/dev/ptvmm";
pub const STDERR: &str = "/dev/ptvmm/stderr";

/// The most that Linux passes in one request by default.
const MAX_WRITE: u32 = 128 * 1024;
/// How long Linux may keep a name or attributes, in seconds.
const FOR_EVER: u64 = u32::MAX as u64;
const UNCACHED: OpenFlags = OpenFlags::new().with_direct_io(true);
/// A file with neither a cache nor a position.
const STREAM: OpenFlags = UNCACHED.with_nonseekable(true).with_stream(true);
/// How often a lock that somebody waits for is tried.
const LOCK_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    Root,
    /// `stdout` and `stderr`, which can only be written.
    Stdout,
    Stderr,
    /// `fd`, where `/dev/fd` leads.
    Links,
    /// `fd/N` leads to `stdout` if the caller's N is that socket, and else to `/proc/self/fd/N`.
    Link(RawFd),
    /// `N` stands in for the host's file with that descriptor.
    HostFile(RawFd),
}

impl Node {
    fn id(self) -> u64 {
        match self {
            Self::Root => 1,
            Self::Stdout => 2,
            Self::Stderr => 3,
            Self::Links => 4,
            Self::Link(number) => 1 << 32 | number as u64,
            Self::HostFile(number) => 2 << 32 | number as u64,
        }
    }

    fn with_id(id: u64) -> Option<Self> {
        let number = id as RawFd;
        let named = [Self::Root, Self::Stdout, Self::Stderr, Self::Links];
        named
            .into_iter()
            .chain([Self::Link(number), Self::HostFile(number)])
            .find(|it| it.id() == id)
    }
}

pub struct Server {
    device: File,
    port: &'static Port,
    socket: &'static Socket,
    host_files: &'static HostFiles,
    /// The requests that wait for a lock, and have not been interrupted.
    waiting: Mutex<BTreeSet<u64>>,
}

type Answer = Result<Vec<u8>, Errno>;

impl Server {
    pub fn mount(
        port: &'static Port,
        socket: &'static Socket,
        host_files: &'static HostFiles,
    ) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let fd = device.as_raw_fd();
        let options = format!("fd={fd},rootmode={S_IFDIR:o},user_id=0,group_id=0,allow_other");
        fs::create_dir(MOUNT_POINT)?;
        mount("ptvmm", MOUNT_POINT, "fuse", MountFlags::empty(), &*CString::new(options)?)?;
        fs::remove_file("/dev/fd")?;
        symlink("ptvmm/fd", "/dev/fd")?;
        symlink("fd/1", "/dev/stdout")?;
        Ok(Self { device, port, socket, host_files, waiting: Mutex::default() })
    }

    pub fn serve(&'static self) -> io::Result<()> {
        let mut buffer = vec![0; MAX_WRITE as usize + 4096];
        loop {
            let length = match (&self.device).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                length => length?,
            };
            let (request, body) = InHeader::read_from_prefix(&buffer[..length])
                .map_err(|_| ErrorKind::UnexpectedEof)?;
            match request.opcode {
                FORGET | BATCH_FORGET => {}
                INTERRUPT => _ = decode::<u64>(body).map(|it| self.waiting.lock().remove(&it)),
                _ => match self.answer(&request, body) {
                    Err(Errno::AGAIN) if request.opcode == SETLKW => self.await_lock(request, body),
                    answer => self.reply(&request, answer),
                },
            }
        }
    }

    fn reply(&self, request: &InHeader, answer: Answer) {
        let (error, reply) = match answer {
            Ok(reply) => (0, reply),
            Err(error) => (-error.raw_os_error(), Vec::new()),
        };
        let len = (size_of::<OutHeader>() + reply.len()) as u32;
        let header = encode(OutHeader { len, error, unique: request.unique });
        // This fails if nobody waits for the reply any more.
        _ = (&self.device).write_all(&[header, reply].concat());
    }

    /// Has a thread try the request again and again.
    fn await_lock(&'static self, request: InHeader, body: &[u8]) {
        self.waiting.lock().insert(request.unique);
        let body = body.to_vec();
        let retry = move || {
            let mut answer = Err(Errno::AGAIN);
            while answer == Err(Errno::AGAIN) {
                thread::sleep(LOCK_PERIOD);
                let is_wanted = self.waiting.lock().contains(&request.unique);
                answer = if is_wanted { self.answer(&request, &body) } else { Err(Errno::INTR) };
            }
            self.waiting.lock().remove(&request.unique);
            self.reply(&request, answer);
        };
        if thread::Builder::new().spawn(retry).is_err() {
            self.reply(&request, Err(Errno::NOLCK));
        }
    }

    fn answer(&self, request: &InHeader, body: &[u8]) -> Answer {
        if request.opcode == INIT {
            let flags = InitFlags::new().with_flock_locks(true).into();
            let (major, minor, max_write) = (MAJOR, MINOR, MAX_WRITE);
            return Ok(encode(InitOut { major, minor, flags, max_write, ..<_>::default() }));
        }
        let node = Node::with_id(request.node).ok_or(Errno::NOENT)?;
        let pid = request.thread.cast_signed();
        let opened = |flags: OpenFlags| encode(OpenOut { flags: flags.into(), ..<_>::default() });
        Ok(match (request.opcode, node) {
            (LOOKUP, _) => encode(self.look_up(node, body, pid)?),
            (SETATTR, Node::HostFile(number)) => {
                let wanted: SetattrIn = decode(body)?;
                if Changes::from(wanted.changes).size() {
                    self.host_files.call(number, FileRequest::Truncate(wanted.size))?;
                }
                encode(self.status(node)?)
            }
            (GETATTR | SETATTR, _) => encode(self.status(node)?),
            (READLINK, Node::Link(number)) if self.socket.is_open_in(pid, number) => {
                b"../stdout".into()
            }
            (READLINK, Node::Link(number)) => format!("/proc/self/fd/{number}").into(),
            (OPEN, Node::HostFile(_)) | (OPENDIR, _) => opened(UNCACHED),
            (OPEN, _) => opened(STREAM),
            (READ | WRITE | FSYNC | SETLK | SETLKW, Node::HostFile(number)) => {
                match self.host_files.call(number, file_request(request.opcode, body)?)? {
                    FileReply::Data(bytes) => bytes,
                    FileReply::Written(size) => encode(WriteOut { size, unused: 0 }),
                    FileReply::Status { .. } | FileReply::Done => Vec::new(),
                }
            }
            (WRITE, _) => encode(self.write(node, pid, &body[size_of::<Transfer>()..])?),
            (READDIR, Node::Links) => list_descriptors(pid, &decode(body)?),
            (READDIR | FSYNC | SETLK | SETLKW, _) => Vec::new(),
            (STATFS, _) => encode(StatfsOut::default()),
            (IOCTL, _) => return Err(Errno::NOTTY),
            _ => return Err(Errno::NOSYS),
        })
    }

    fn look_up(&self, parent: Node, name: &[u8], pid: i32) -> Result<EntryOut, Errno> {
        let name = CStr::from_bytes_until_nul(name).map_err(|_| Errno::INVAL)?.to_string_lossy();
        let is_open = || fs::symlink_metadata(format!("/proc/{pid}/fd/{name}")).is_ok();
        let node = match (parent, &*name, name.parse()) {
            (Node::Root, "stdout", _) => Node::Stdout,
            (Node::Root, "stderr", _) => Node::Stderr,
            (Node::Root, "fd", _) => Node::Links,
            (Node::Root, _, Ok(number @ 0..)) => Node::HostFile(number),
            (Node::Links, _, Ok(number)) if is_open() => Node::Link(number),
            _ => return Err(Errno::NOENT),
        };
        let AttrOut { attr, valid_seconds, .. } = self.status(node)?;
        Ok(EntryOut {
            node: node.id(),
            // Each process has links of its own.
            name_valid_seconds: if parent == Node::Links { 0 } else { FOR_EVER },
            attr_valid_seconds: valid_seconds,
            attr,
            ..<_>::default()
        })
    }

    fn status(&self, node: Node) -> Result<AttrOut, Errno> {
        let of = |mode| Attr { ino: node.id(), mode, links: 1, ..<_>::default() };
        let (attr, valid_seconds) = match node {
            Node::Root | Node::Links => (of(S_IFDIR | 0o555), FOR_EVER),
            Node::Stdout | Node::Stderr => (of(S_IFREG | 0o222), FOR_EVER),
            Node::Link(_) => (of(S_IFLNK | 0o777), FOR_EVER),
            Node::HostFile(number) => match self.host_files.call(number, FileRequest::Status)? {
                FileReply::Status { size, mode, modified } => {
                    let (blocks, seconds) = (size.div_ceil(512), [modified; 3]);
                    (Attr { size, blocks, seconds, ..of(S_IFREG | mode) }, 0)
                }
                _ => return Err(Errno::IO),
            },
        };
        Ok(AttrOut { valid_seconds, attr, ..<_>::default() })
    }

    /// Fails as a pipe does once the host's reader has gone.
    fn write(&self, node: Node, writer: i32, bytes: &[u8]) -> Result<WriteOut, Errno> {
        self.socket.flush();
        let stream = if node == Node::Stdout { Stream::Stdout } else { Stream::Stderr };
        if self.port.send_output(stream, bytes) {
            return Ok(WriteOut { size: bytes.len() as u32, unused: 0 });
        }
        _ = Pid::from_raw(writer).map(|writer| kill_process(writer, Signal::PIPE));
        Err(Errno::PIPE)
    }
}

fn file_request(opcode: u32, body: &[u8]) -> Result<FileRequest, Errno> {
    Ok(match opcode {
        READ => decode(body).map(|it: Transfer| FileRequest::Read(it.offset, it.size))?,
        WRITE => {
            let (transfer, bytes) = Transfer::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            if transfer.open_flags.cast_signed() & libc::O_APPEND == 0 {
                FileRequest::Write(transfer.offset, bytes.into())
            } else {
                FileRequest::Append(bytes.into())
            }
        }
        FSYNC => FileRequest::Sync,
        _ => FileRequest::Lock(match decode::<LockIn>(body)?.lock.kind.cast_signed() {
            libc::F_RDLCK => protocol::Lock::Shared,
            libc::F_WRLCK => protocol::Lock::Exclusive,
            _ => protocol::Lock::Release,
        }),
    })
}

/// The entries of `fd` from `wanted.offset` on, which is a descriptor's number.
fn list_descriptors(pid: i32, wanted: &Transfer) -> Vec<u8> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let numbers = entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok());
    let mut listing = Vec::new();
    for number in numbers.filter(|&it| it as u64 >= wanted.offset) {
        let name = number.to_string();
        let mut entry = encode(Dirent {
            ino: Node::Link(number).id(),
            next_offset: number as u64 + 1,
            name_len: name.len() as u32,
            kind: libc::DT_LNK.into(),
        });
        entry.extend(name.bytes());
        entry.resize(entry.len().next_multiple_of(8), 0);
        if listing.len() + entry.len() > wanted.size as usize {
            break;
        }
        listing.extend(entry);
    }
    listing
}

fn decode<T: FromBytes>(body: &[u8]) -> Result<T, Errno> {
    T::read_from_prefix(body).map(|it| it.0).map_err(|_| Errno::INVAL)
}

fn encode(reply: impl IntoBytes + Immutable) -> Vec<u8> {
    reply.as_bytes().into()
}
