//! The form in which a program holds its PTX. The runtime's `archive.rs` reads it.
//!
//! An index comes first, with a line `TARGET ENTRY FRAME START LENGTH` for each module, and ends in a
//! NUL. Then come zstd frames: `FRAME` is the offset of one, and `START` that of the text within it.

use crate::Result;
use std::fmt::Write;

/// Neighbouring entries are much alike, so larger frames are smaller. But a load unpacks a whole one.
const FRAME_BYTES: usize = 1 << 20;

/// Each module is its entry, its target and its text.
pub fn pack(modules: &[[&str; 3]], level: i32) -> Result<Vec<u8>> {
    let (mut index, mut frames, mut open) = (String::new(), Vec::new(), String::new());
    for (number, [entry, target, text]) in modules.iter().enumerate() {
        let (frame, start, length) = (frames.len(), open.len(), text.len());
        writeln!(index, "{target} {entry} {frame} {start} {length}")?;
        open += text;
        if open.len() >= FRAME_BYTES || number + 1 == modules.len() {
            frames.extend(zstd::bulk::compress(open.as_bytes(), level)?);
            open.clear();
        }
    }
    Ok([index.as_bytes(), &[0], &frames].concat())
}
