//! virtio-blk on a raw image (virtio 1.2, 5.2).

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::GuestMemory;
use vm_memory::bitmap::BitmapSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::buffers::Buffers;
use crate::device::{Description, Device};
use crate::queue::{Fault, Queue, Request};
use crate::{Access, Error};

const SECTOR: u64 = 512;
const QUEUE_SIZE: u16 = 256;
const CLASS_OTHER_STORAGE: u32 = 0x01_80_00;
const QCOW_MAGIC: [u8; 4] = *b"QFI\xFB";
/// A guest can repeat a failure, so one is reported only this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    _priority: u32,
    sector: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    sectors: u64,
    segment_size: u32,
    segments: u32,
}

/// A disk. A write is in the host's cache when it completes, and on the host's disk after a flush.
pub struct Block {
    file: File,
    access: Access,
    size: u64,
    serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
    /// The host forgets a failed write-back once it has reported that, so a later flush would lie.
    has_lost_writes: bool,
    report: Report,
    last_report: Option<Instant>,
}

type Report = Box<dyn Fn(&'static str, io::Error) + Send>;

impl Block {
    /// Opens and locks a raw image or a block device. The guest sees the first 20 bytes of `serial`.
    pub fn open(path: &Path, access: Access, serial: &str) -> Result<Self, Error> {
        let (file, size) =
            open(path, access).map_err(|source| Error::Disk { path: path.into(), source })?;
        let serial = std::array::from_fn(|at| serial.as_bytes().get(at).copied().unwrap_or(0));
        let report = Box::new(|_, _| ());
        Ok(Self { file, access, size, serial, has_lost_writes: false, report, last_report: None })
    }

    /// Has `report` told what the host failed to do, and why, at most once a minute. The guest learns
    /// only of an I/O error.
    pub fn on_failure(self, report: impl Fn(&'static str, io::Error) + Send + 'static) -> Self {
        Self { report: Box::new(report), ..self }
    }

    fn fail(&mut self, action: &'static str, error: io::Error) {
        if self.last_report.is_none_or(|last| last.elapsed() >= REPORT_INTERVAL) {
            self.last_report = Some(Instant::now());
            (self.report)(action, error);
        }
    }

    /// Carries a request out, and gives its status.
    fn execute<B: BitmapSlice>(
        &mut self,
        header: Header,
        input: &mut Buffers<B>,
        output: &mut Buffers<B>,
    ) -> u32 {
        let is_done = match header.kind {
            VIRTIO_BLK_T_IN => self.transfer("read", header.sector, output, |it, file, at| {
                it.fill_from(file, Some(at))
            }),
            VIRTIO_BLK_T_OUT => {
                self.access == Access::ReadWrite
                    && self.transfer("write to", header.sector, input, |it, file, at| {
                        it.empty_into(file, Some(at))
                    })
            }
            VIRTIO_BLK_T_FLUSH => {
                if self.access == Access::ReadWrite
                    && let Err(error) = self.file.sync_data()
                {
                    self.has_lost_writes = true;
                    self.fail("flush", error);
                }
                !self.has_lost_writes
            }
            VIRTIO_BLK_T_GET_ID => output.write(&self.serial) == self.serial.len(),
            _ => return VIRTIO_BLK_S_UNSUPP,
        };
        if is_done { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }
    }

    /// Moves all of `data`, if that is whole sectors within the disk.
    fn transfer<'m, B: BitmapSlice>(
        &mut self,
        action: &'static str,
        sector: u64,
        data: &mut Buffers<'m, B>,
        step: impl Fn(&mut Buffers<'m, B>, &File, u64) -> Result<usize, Errno>,
    ) -> bool {
        let len = data.len() as u64;
        let end = sector.checked_mul(SECTOR).and_then(|start| start.checked_add(len));
        let Some(end) = end.filter(|&end| end <= self.size && len.is_multiple_of(SECTOR)) else {
            return false;
        };
        while data.len() > 0 {
            let error = match step(data, &self.file, end - data.len() as u64) {
                Ok(1..) => continue,
                Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                Err(error) => error.into(),
            };
            self.fail(action, error);
            return false;
        }
        true
    }
}

fn open(path: &Path, access: Access) -> io::Result<(File, u64)> {
    let refuse = |why: &str| Err(io::Error::other(why));
    let writes = access == Access::ReadWrite;
    // A FIFO would otherwise block the call.
    let mut file =
        File::options().read(true).write(writes).custom_flags(libc::O_NONBLOCK).open(path)?;
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return refuse("it is neither a file nor a block device");
    }
    let locked = if writes { file.try_lock() } else { file.try_lock_shared() };
    if let Err(TryLockError::WouldBlock) = locked {
        return refuse("another guest is using it; stop that one, or give both readonly=on");
    }
    let mut magic = [0; 4];
    // A guest can write these bytes itself, so the name must agree.
    let is_named_so = path.extension().is_some_and(|it| it == "qcow2" || it == "img");
    if is_named_so && io::Read::read_exact(&mut file, &mut magic).is_ok() && magic == QCOW_MAGIC {
        return refuse("it is a qcow2 image; convert it with `qemu-img convert -O raw`");
    }
    match file.seek(SeekFrom::End(0))? / SECTOR {
        0 => refuse("it is smaller than a sector; size it with truncate(1)"),
        sectors => Ok((file, sectors * SECTOR)),
    }
}

impl<M: GuestMemory> Device<M> for Block {
    fn describe(&self) -> Description {
        let read_only = u64::from(self.access == Access::ReadOnly) << VIRTIO_BLK_F_RO;
        // The header and the status take a descriptor each.
        let segments = u32::from(QUEUE_SIZE) - 2;
        Description {
            id: VIRTIO_ID_BLOCK,
            class: CLASS_OTHER_STORAGE,
            features: 1 << VIRTIO_BLK_F_FLUSH | 1 << VIRTIO_BLK_F_SEG_MAX | read_only,
            queue_sizes: vec![QUEUE_SIZE],
            config: Config { sectors: self.size / SECTOR, segment_size: 0, segments }
                .as_bytes()
                .into(),
        }
    }

    fn is_storage(&self) -> bool {
        true
    }

    fn serve(&mut self, memory: &M, queues: &mut [Queue]) -> Result<(), Fault> {
        while let Some(Request { head, mut readable, mut writable }) = queues[0].pop(memory)? {
            let (Some(header), Some(room)) = (readable.read_value(), writable.len().checked_sub(1))
            else {
                return Err(Fault::Driver("a disk request lacks its header or its status"));
            };
            let mut output = writable.split_off_front(room);
            let status = self.execute(header, &mut readable, &mut output);
            writable.write(&[status as u8]);
            queues[0].complete(memory, head, room - output.len() + 1)?;
        }
        Ok(())
    }
}
