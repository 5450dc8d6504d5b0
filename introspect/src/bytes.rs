//! Bounds-checked reads from untrusted bytes.

/// Reads an `N`-byte little-endian integer at `offset`, or `None` if it is out of bounds.
pub fn read_le<const N: usize>(bytes: &[u8], offset: usize) -> Option<u64> {
    let field: &[u8; N] = bytes.get(offset..)?.first_chunk()?;
    Some(field.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// `bytes` up to their first NUL.
pub fn c_string(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// Makes a guest-chosen name safe for terminals and parsers: control characters, whitespace and `;`
/// become `_`.
pub fn sanitize_name(bytes: &[u8]) -> String {
    let plain = |c: char| if c.is_control() || c.is_whitespace() || c == ';' { '_' } else { c };
    String::from_utf8_lossy(c_string(bytes)).chars().map(plain).collect()
}
