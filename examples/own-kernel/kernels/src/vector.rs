//! A thread for each element.

use rowfuse_device::{Slice, SliceMut, kernel, thread};

kernel! {
    pub fn add(a: Slice<f32>, b: Slice<f32>, sum: SliceMut<f32>) {
        let index = thread::index_1d();
        if index < sum.len() {
            sum.set(index, a.get(index) + b.get(index));
        }
    }

    /// Moves 16 bytes a thread, which is as fast as memory goes.
    pub fn copy(from: Slice<[u32; 4]>, to: SliceMut<[u32; 4]>) {
        let index = thread::index_1d();
        if index < to.len() {
            to.set(index, from.get(index));
        }
    }
}
