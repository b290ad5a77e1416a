//! Counts in shared memory first, so that few atomics reach global memory.

use rowfuse_device::prelude::*;

/// A block has a thread for each.
pub const BINS: usize = 256;

kernel! {
    pub fn histogram(bytes: Slice<u8>, counts: SliceMut<u64>) {
        let (own, bin) = (shared_array![u32; BINS], thread::thread_idx_x() as usize);
        if counts.len() < BINS && thread::index_1d() == 0 {
            print_line!("histogram: only {} of {} bins are kept", counts.len(), BINS);
        }
        own.set(bin, 0);
        thread::sync_threads();
        if thread::index_1d() < bytes.len() {
            own.fetch_add(bytes.get(thread::index_1d()).into(), 1);
        }
        thread::sync_threads();
        if bin < counts.len() {
            counts.fetch_add(bin, own.get(bin).into());
        }
    }
}
