//! An entry for each engine and type of result. Each takes every layout.

use super::{Args, Fp8Args, SumArgs, in_fp8, joined, plain, sum_parts};
use rowfuse_rows::entries;
use rowfuse_tiles::{Bf16, F32, Mma, Wgmma};

entries! {
    pub static WIDE: Args<Bf16> = joined::<Wgmma<4>, T, T, _> => {
        linear_wgmma_128x256: [F16, Bf16] registers [168, 168];
    }

    pub static WIDE_TO_F32: Args<F32> = joined::<Wgmma<4>, T, F32, _> => {
        linear_wgmma_128x256_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static BROAD: Args<Bf16> = joined::<Wgmma<3, 2>, T, T, _> => {
        linear_wgmma_128x192: [F16, Bf16] registers [168, 168];
    }

    pub static BROAD_TO_F32: Args<F32> = joined::<Wgmma<3, 2>, T, F32, _> => {
        linear_wgmma_128x192_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static TALL: Args<Bf16> = joined::<Wgmma<2, 3>, T, T, _> => {
        linear_wgmma_192x128: [F16, Bf16] registers [168, 168];
    }

    pub static TALL_TO_F32: Args<F32> = joined::<Wgmma<2, 3>, T, F32, _> => {
        linear_wgmma_192x128_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static SQUARE: Args<Bf16> = joined::<Wgmma<2>, T, T, _> => {
        linear_wgmma_128x128: [F16, Bf16] registers [168, 168];
    }

    pub static SQUARE_TO_F32: Args<F32> = joined::<Wgmma<2>, T, F32, _> => {
        linear_wgmma_128x128_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static FP8: Fp8Args<Bf16> = in_fp8::<T, T, _> => {
        linear_wgmma_fp8: [F16, Bf16] registers [168, 168];
    }

    pub static FP8_TO_F32: Fp8Args<F32> = in_fp8::<T, F32, _> => {
        linear_wgmma_fp8_to_f32: [F16, Bf16] registers [168, 168];
    }

    pub static PORTABLE: Args<Bf16> = plain::<Mma, T, T, _> => {
        linear_mma: [F16, Bf16] registers [255, 255];
    }

    pub static PORTABLE_TO_F32: Args<F32> = plain::<Mma, T, F32, _> => {
        linear_mma_to_f32: [F16, Bf16] registers [255, 255];
    }

    pub static SUM: SumArgs<Bf16> = sum_parts::<T, T, _> => {
        linear_sum: [F16, Bf16] registers [128, 128];
    }

    pub static SUM_TO_F32: SumArgs<F32> = sum_parts::<T, F32, _> => {
        linear_sum_to_f32: [F16, Bf16] registers [128, 128];
    }
}
