//! Finds the OOM killer's victims in the kernel's log.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// `/dev/kmsg` refuses a buffer that is too short for a record.
const MAX_RECORD: usize = 8192;

pub struct OomWatcher(Option<File>);

impl OomWatcher {
    /// Looks only at what is logged from now on.
    pub fn new() -> Self {
        let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
        Self(log.and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log)).ok())
    }

    pub fn last_victim(self) -> Option<String> {
        let (mut log, mut record, mut last) = (self.0?, vec![0; MAX_RECORD], None);
        loop {
            match log.read(&mut record) {
                Ok(length @ 1..) => {
                    last = victim(&String::from_utf8_lossy(&record[..length])).or(last);
                }
                // Some records have been overwritten.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return last,
            }
        }
    }
}

/// The process named in a global OOM kill. A cgroup's kill is logged as "Memory cgroup out of
/// memory" and is ignored, since more RAM would not prevent it.
fn victim(record: &str) -> Option<String> {
    let message = record.split_once(';')?.1.strip_prefix("Out of memory")?;
    let process = message.split_once(": Killed process ")?.1;
    Some(process.split_once(" (")?.1.rsplit_once(") total-vm:")?.0.into())
}
