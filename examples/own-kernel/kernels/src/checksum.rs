//! A kernel may use `no_std` crates, and constant tables.

use crc::{CRC_32_ISO_HDLC, Crc};
use rowfuse_device::{Slice, SliceMut, kernel, thread};

static CRC_32: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

kernel! {
    /// The CRC-32 of each record of `len` bytes.
    pub fn checksum(records: Slice<u8>, len: usize, sums: SliceMut<u32>) {
        let record = thread::index_1d();
        if record < sums.len() {
            let mut digest = CRC_32.digest();
            for at in record * len..(record + 1) * len {
                digest.update(&[records.get(at)]);
            }
            sums.set(record, digest.finalize());
        }
    }
}
