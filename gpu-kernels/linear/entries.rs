//! An entry for each engine and type of result. Each takes every layout.

use super::{Args, SumArgs, linear, sum_parts};
use rowfuse_rows::entries;
use rowfuse_tiles::{F32, Mma, Wgmma};

entries! {
    pub static WIDE: Args = linear::<Wgmma<4>, T, T> => {
        linear_wgmma_256: [F16, Bf16] registers [168, 168];
    }

    pub static WIDE_TO_F32: Args = linear::<Wgmma<4>, T, F32> => {
        linear_wgmma_256_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static MIDDLING: Args = linear::<Wgmma<3>, T, T> => {
        linear_wgmma_192: [F16, Bf16] registers [168, 168];
    }

    pub static MIDDLING_TO_F32: Args = linear::<Wgmma<3>, T, F32> => {
        linear_wgmma_192_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static NARROW: Args = linear::<Wgmma<2>, T, T> => {
        linear_wgmma_128: [F16, Bf16] registers [128, 128];
    }

    pub static NARROW_TO_F32: Args = linear::<Wgmma<2>, T, F32> => {
        linear_wgmma_128_to_f32: [F16, Bf16] registers [128, 128];
    }

    pub static PORTABLE: Args = linear::<Mma, T, T> => {
        linear_mma: [F16, Bf16] registers [255, 255];
    }

    pub static PORTABLE_TO_F32: Args = linear::<Mma, T, F32> => {
        linear_mma_to_f32: [F16, Bf16] registers [255, 255];
    }

    pub static SUM: SumArgs = sum_parts::<T, T> => {
        linear_sum: [F16, Bf16] registers [128, 128];
    }

    pub static SUM_TO_F32: SumArgs = sum_parts::<T, F32> => {
        linear_sum_to_f32: [F16, Bf16] registers [128, 128];
    }
}
