//! Finds a module in the archive that the builder's `archive.rs` has made.

use rowfuse_device::Module;
use ruzstd::decoding::StreamingDecoder;
use std::{ffi::CStr, io::Read};

/// The text of a module, still compressed.
pub struct Packed {
    frame: &'static [u8],
    start: usize,
    pub length: usize,
}

impl Packed {
    pub fn find(module: &Module, target: &str) -> Option<Self> {
        let archive = *module.archive;
        let index = CStr::from_bytes_until_nul(archive).ok()?.to_str().ok()?;
        let key = format!("{target} {} ", module.name);
        let line = index.lines().find_map(|line| line.strip_prefix(&key))?;
        let mut numbers = line.split(' ').flat_map(str::parse::<usize>);
        Some(Self {
            frame: &archive[index.len() + 1 + numbers.next()?..],
            start: numbers.next()?,
            length: numbers.next()?,
        })
    }

    pub fn unpack(self) -> String {
        const WHOLE: &str = "the builder's archive is whole";
        let mut bytes = vec![0; self.start + self.length];
        let mut decoder = StreamingDecoder::new(self.frame).expect(WHOLE);
        decoder.read_exact(&mut bytes).expect(WHOLE);
        String::from_utf8(bytes.split_off(self.start)).expect(WHOLE)
    }
}
