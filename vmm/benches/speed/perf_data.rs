//! Just enough of the perf.data format to see that no trace was lost.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::Result;

/// Where the file's header has the offset of the records, followed by their size.
const DATA_SECTION: u64 = 40;

const LOST: u32 = 2;
const AUX: u32 = 11;
const AUXTRACE: u32 = 71;

/// Gives the bytes of trace, unless a record reports a loss or perf saved fewer than were written.
pub fn whole_trace_size(file: &File) -> Result<u64> {
    let word = |offset| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, offset).map(|()| u64::from_le_bytes(bytes))
    };
    let mut offset = word(DATA_SECTION)?;
    let end = offset + word(DATA_SECTION + 8)?;
    let (mut written, mut saved) = (0, 0);
    while offset < end {
        let header = word(offset)?;
        let field = |index: u64| word(offset + 8 + 8 * index);
        let trailing = match header as u32 {
            LOST => return Err("perf lost records".into()),
            AUX if field(2)? != 0 => return Err("the guest's trace buffer overflowed".into()),
            AUX => {
                written += field(1)?;
                0
            }
            AUXTRACE => field(0)?,
            _ => 0,
        };
        saved += trailing;
        offset += (header >> 48).max(8) + trailing;
    }
    if written == 0 || saved < written {
        return Err(format!("perf saved {saved} of {written} bytes of trace").into());
    }
    Ok(written)
}
