//! `c = a · bᵀ` in bf16, from a thread for each result to the tensor cores of Hopper.

use half::bf16;
use rowfuse_device::prelude::*;
use rowfuse_tiles::{Bf16, Engine, Factors, Fragment, Input, Mma, Output, Raster, Wgmma, Writer};

/// The first two kernels have blocks of this many threads each way.
pub const SIDE: usize = 16;

kernel! {
    pub fn naive(a: Slice<bf16>, b: Slice<bf16>, c: SliceMut<bf16>, m: usize, n: usize, k: usize) {
        let [column, row] = thread::index_2d();
        if row < m && column < n {
            let term = |at| (a.get(row * k + at).to_f32(), b.get(column * k + at).to_f32());
            let sum = (0..k).map(term).fold(0.0, |sum, (a, b): (f32, f32)| a.mul_add(b, sum));
            c.set(row * n + column, bf16::from_f32(sum));
        }
    }

    pub fn in_shared_tiles(a: Slice<bf16>, b: Slice<bf16>, c: SliceMut<bf16>, m: usize, n: usize, k: usize) {
        // The spare column spreads the rows over the banks.
        const PITCH: usize = SIDE + 1;
        let (of_a, of_b) = (shared_array![f32; SIDE * PITCH], shared_array![f32; SIDE * PITCH]);
        let [column, row] = thread::index_2d();
        let (x, y, mut sum) = (column % SIDE, row % SIDE, 0.0);
        for start in (0..k).step_by(SIDE) {
            let fetch = |matrix: Slice<bf16>, line: usize, lines| match line < lines && start + x < k {
                true => matrix.get(line * k + start + x).to_f32(),
                false => 0.0,
            };
            of_a.set(y * PITCH + x, fetch(a, row, m));
            of_b.set(y * PITCH + x, fetch(b, column - x + y, n));
            thread::sync_threads();
            for at in 0..SIDE {
                sum = of_a.get(y * PITCH + at).mul_add(of_b.get(x * PITCH + at), sum);
            }
            thread::sync_threads();
        }
        if row < m && column < n {
            c.set(row * n + column, bf16::from_f32(sum));
        }
    }
}

kernel! {
    pub fn product<E>(a: Input<Bf16>, b: Input<Bf16>, c: Output<Bf16>, tiles: Raster)
    for [by_mma: Mma, by_wgmma: Wgmma<4>] {
        let store = |sums: Fragment, writer: &mut Writer| writer.store(&c, sums);
        E::multiply(&Factors::new(a, b), &tiles, &store);
    }
}
