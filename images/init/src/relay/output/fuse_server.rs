//! The FUSE file system at `/dev/ptvmm`, which the init serves. [`Node`] lists its files.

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
use super::stdout::StdoutSocket;
use crate::port::Port;

pub const MOUNT_POINT: &str = "/dev/ptvmm";
pub const STDERR: &str = "/dev/ptvmm/stderr";

/// The most that Linux passes in one request by default.
const MAX_WRITE: u32 = 128 * 1024;
/// A cache timeout, in seconds, for names and attributes that never change.
const FOREVER: u64 = u32::MAX as u64;
const UNCACHED: OpenFlags = OpenFlags::new().with_direct_io(true);
/// A file with neither a cache nor a position.
const STREAM: OpenFlags = UNCACHED.with_nonseekable(true).with_stream(true);
/// How often a blocked lock request is retried.
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Node {
    Root,
    /// `stdout` and `stderr`, which can only be written.
    Stdout,
    Stderr,
    /// The directory `fd`, which `/dev/fd` links to.
    FdDirectory,
    /// `fd/N`: a link to `stdout` if the caller's descriptor N is the stdout socket, or else to
    /// `/proc/self/fd/N`.
    FdLink(RawFd),
    /// `N`: a proxy for the file that the host has open as descriptor N.
    HostFile(RawFd),
}

impl Node {
    fn id(self) -> u64 {
        match self {
            Self::Root => 1,
            Self::Stdout => 2,
            Self::Stderr => 3,
            Self::FdDirectory => 4,
            Self::FdLink(number) => 1 << 32 | number as u64,
            Self::HostFile(number) => 2 << 32 | number as u64,
        }
    }

    fn from_id(id: u64) -> Option<Self> {
        let number = id as RawFd;
        let named = [Self::Root, Self::Stdout, Self::Stderr, Self::FdDirectory];
        named
            .into_iter()
            .chain([Self::FdLink(number), Self::HostFile(number)])
            .find(|it| it.id() == id)
    }
}

pub struct Server {
    device: File,
    port: &'static Port,
    socket: &'static StdoutSocket,
    host_files: &'static HostFiles,
    /// The IDs of the blocked lock requests that have not been interrupted.
    blocked_locks: Mutex<BTreeSet<u64>>,
}

type Reply = Result<Vec<u8>, Errno>;

impl Server {
    pub fn mount(
        port: &'static Port,
        socket: &'static StdoutSocket,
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
        Ok(Self { device, port, socket, host_files, blocked_locks: Mutex::default() })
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
                INTERRUPT => {
                    _ = decode::<u64>(body).map(|it| self.blocked_locks.lock().remove(&it))
                }
                _ => match self.handle(&request, body) {
                    Err(Errno::AGAIN) if request.opcode == SETLKW => self.await_lock(request, body),
                    result => self.reply(&request, result),
                },
            }
        }
    }

    fn reply(&self, request: &InHeader, result: Reply) {
        let (errno, reply) = match result {
            Ok(reply) => (0, reply),
            Err(error) => (error.raw_os_error(), Vec::new()),
        };
        let header = encode(OutHeader::new(request.unique, errno, reply.len()));
        // This fails if the request has been aborted.
        _ = (&self.device).write_all(&[header, reply].concat());
    }

    /// Retries a lock request on a new thread until it succeeds or is interrupted.
    fn await_lock(&'static self, request: InHeader, body: &[u8]) {
        self.blocked_locks.lock().insert(request.unique);
        let body = body.to_vec();
        let retry = move || {
            let mut result = Err(Errno::AGAIN);
            while result == Err(Errno::AGAIN) {
                thread::sleep(LOCK_RETRY_INTERVAL);
                let is_wanted = self.blocked_locks.lock().contains(&request.unique);
                result = if is_wanted { self.handle(&request, &body) } else { Err(Errno::INTR) };
            }
            self.blocked_locks.lock().remove(&request.unique);
            self.reply(&request, result);
        };
        if thread::Builder::new().spawn(retry).is_err() {
            self.reply(&request, Err(Errno::NOLCK));
        }
    }

    fn handle(&self, request: &InHeader, body: &[u8]) -> Reply {
        if request.opcode == INIT {
            let flags = InitFlags::new().with_flock_locks(true).into();
            let (major, minor, max_write) = (MAJOR, MINOR, MAX_WRITE);
            return Ok(encode(InitOut { major, minor, flags, max_write, ..<_>::default() }));
        }
        let node = Node::from_id(request.nodeid).ok_or(Errno::NOENT)?;
        let pid = request.pid.cast_signed();
        let opened = |flags: OpenFlags| encode(OpenOut { flags: flags.into(), ..<_>::default() });
        Ok(match (request.opcode, node) {
            (LOOKUP, _) => encode(self.lookup(node, body, pid)?),
            (SETATTR, Node::HostFile(number)) => {
                let args: SetattrIn = decode(body)?;
                if SetattrValid::from(args.valid).size() {
                    self.host_files.call(number, FileRequest::Truncate(args.size))?;
                }
                encode(self.getattr(node)?)
            }
            (GETATTR | SETATTR, _) => encode(self.getattr(node)?),
            (READLINK, Node::FdLink(number)) if self.socket.is_open_in(pid, number) => {
                b"../stdout".into()
            }
            (READLINK, Node::FdLink(number)) => format!("/proc/self/fd/{number}").into(),
            (OPEN, Node::HostFile(_)) | (OPENDIR, _) => opened(UNCACHED),
            (OPEN, _) => opened(STREAM),
            (READ | WRITE | FSYNC | SETLK | SETLKW, Node::HostFile(number)) => {
                match self.host_files.call(number, file_request(request.opcode, body)?)? {
                    FileReply::Data(bytes) => bytes,
                    FileReply::Written(size) => encode(WriteOut { size, unused: 0 }),
                    FileReply::Status { .. } | FileReply::Done => Vec::new(),
                }
            }
            (WRITE, _) => encode(self.write(node, pid, &body[size_of::<ReadWriteIn>()..])?),
            (READDIR, Node::FdDirectory) => list_descriptors(pid, &decode(body)?),
            (READDIR | FSYNC | SETLK | SETLKW, _) => Vec::new(),
            (STATFS, _) => encode(StatfsOut::default()),
            (IOCTL, _) => return Err(Errno::NOTTY),
            _ => return Err(Errno::NOSYS),
        })
    }

    fn lookup(&self, parent: Node, name: &[u8], pid: i32) -> Result<EntryOut, Errno> {
        let name = CStr::from_bytes_until_nul(name).map_err(|_| Errno::INVAL)?.to_string_lossy();
        let is_open = || fs::symlink_metadata(format!("/proc/{pid}/fd/{name}")).is_ok();
        let node = match (parent, &*name, name.parse()) {
            (Node::Root, "stdout", _) => Node::Stdout,
            (Node::Root, "stderr", _) => Node::Stderr,
            (Node::Root, "fd", _) => Node::FdDirectory,
            (Node::Root, _, Ok(number @ 0..)) => Node::HostFile(number),
            (Node::FdDirectory, _, Ok(number)) if is_open() => Node::FdLink(number),
            _ => return Err(Errno::NOENT),
        };
        let AttrOut { attr, attr_valid, .. } = self.getattr(node)?;
        Ok(EntryOut {
            nodeid: node.id(),
            // These entries differ between processes, so they must not be cached.
            entry_valid: if parent == Node::FdDirectory { 0 } else { FOREVER },
            attr_valid,
            attr,
            ..<_>::default()
        })
    }

    fn getattr(&self, node: Node) -> Result<AttrOut, Errno> {
        let attr_with = |mode| Attr { ino: node.id(), mode, nlink: 1, ..<_>::default() };
        let (attr, attr_valid) = match node {
            Node::Root | Node::FdDirectory => (attr_with(S_IFDIR | 0o555), FOREVER),
            Node::Stdout | Node::Stderr => (attr_with(S_IFREG | 0o222), FOREVER),
            Node::FdLink(_) => (attr_with(S_IFLNK | 0o777), FOREVER),
            Node::HostFile(number) => match self.host_files.call(number, FileRequest::Status)? {
                FileReply::Status { size, mode, modified } => {
                    let (blocks, seconds) = (size.div_ceil(512), [modified; 3]);
                    (Attr { size, blocks, seconds, ..attr_with(S_IFREG | mode) }, 0)
                }
                _ => return Err(Errno::IO),
            },
        };
        Ok(AttrOut { attr_valid, attr, ..<_>::default() })
    }

    /// Writes to stdout or stderr. Like a pipe, raises SIGPIPE and fails once the host's reader is
    /// gone.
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
        READ => decode(body).map(|it: ReadWriteIn| FileRequest::Read(it.offset, it.size))?,
        WRITE => {
            let (args, bytes) = ReadWriteIn::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            if args.open_flags.cast_signed() & libc::O_APPEND == 0 {
                FileRequest::Write(args.offset, bytes.into())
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

/// READDIR of `fd`. The directory offset is a descriptor number.
fn list_descriptors(pid: i32, args: &ReadWriteIn) -> Vec<u8> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let numbers = entries.filter_map(|it| it.file_name().to_str()?.parse::<RawFd>().ok());
    let mut listing = Vec::new();
    for number in numbers.filter(|&it| it as u64 >= args.offset) {
        let name = number.to_string();
        let mut entry = encode(Dirent {
            ino: Node::FdLink(number).id(),
            off: number as u64 + 1,
            namelen: name.len() as u32,
            kind: libc::DT_LNK.into(),
        });
        entry.extend(name.bytes());
        entry.resize(entry.len().next_multiple_of(8), 0);
        if listing.len() + entry.len() > args.size as usize {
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
