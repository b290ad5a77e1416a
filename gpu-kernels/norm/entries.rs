//! The norms' entries. The first line of a table that takes a call runs it, so the fastest come first.
//! A suffix such as `x4` is the number of spans that a thread takes at a time, and `held` means that it
//! has no more, and keeps them in registers.
//!
//! The `_X3` and `_X4` tables take only the commonest calls, and the planner asks them which. Every
//! other call has a line in the other tables. A limit of registers between 64 and 128 leaves room for a
//! dependent launch, which sm_80 does not have.

use super::{
    Layer, Rms, backward, column_sums,
    forms::{backward::*, forward::*},
    forward,
};
use crate::fp8::Scaling::{ByBlock, ByRow};
use rowfuse_rows::{ForRows, Format::*, Transposition, entries};

entries! {
    pub static RMS_TILED: forward::Args = forward::tiled::<T, Rms> => {
        rms_tiled_x4: [F32, F16, Bf16] = plain().one_turn().batch(4).usual_weight(Native);
        rms_tiled_x2: [F32, F16, Bf16] = plain().one_turn().batch(2).weight(Native);
        rms_tiled_x1: [F16, Bf16] = plain().one_turn().steps(1).weight(Native);
        rms_tiled_wide_x4: [F16, Bf16] = plain().one_turn().batch(4).usual_weight(Wide);
        rms_tiled_wide_x2: [F16, Bf16] registers [64, 48] = plain().one_turn().batch(2).weight(Wide);
        rms_tiled_fp8_x4: [F16, Bf16] = plain().one_turn().batch(4).fp8();
        rms_tiled_fp8_by_row_x4: [F16, Bf16] = plain().one_turn().batch(4).usual_weight(Native).scaled(ByRow);
        rms_tiled_fp8_by_row_x2: [F16, Bf16] = plain().one_turn().batch(2).weight(Native).scaled(ByRow);
        rms_tiled_fp8_by_row_residual_x2: [F16, Bf16] = plain().one_turn().batch(2).weight(Native).residual(Native).scaled(ByRow);
        rms_tiled_fp8_by_block_x4: [F16, Bf16] registers [72, 64] = plain().one_turn().batch(4).usual_weight(Native).scaled(ByBlock);
        rms_tiled_fp8_by_block_residual_x2: [F16, Bf16] = plain().one_turn().batch(2).weight(Native).residual(Native).scaled(ByBlock);
        rms_tiled_fp8_by_block: [F16, Bf16] = every().aligned().one_turn().scaled(ByBlock);
        rms_tiled_transposing_x4: [F16, Bf16] registers [128, 64] = plain().one_turn().batch(4).fp8().transposing();
        rms_tiled_transposing_x2: [F16, Bf16] = plain().one_turn().batch(2).fp8().transposing();
        rms_tiled_transposing: [F16, Bf16] registers [80, 64] = any().aligned().one_turn().transposing();
        rms_tiled_residual_x2: [F16, Bf16] = plain().one_turn().batch(2).weight(Native).residual(Native);
        rms_tiled_wide_residual_x2: [F16, Bf16] = plain().one_turn().batch(2).weight(Wide).residual(Wide);
        rms_tiled_slabs_x2: [F16, Bf16] = bare().aligned().one_turn().batch(2).weight(Native);
        rms_tiled_aligned: [F32, F16, Bf16] = any().aligned().one_turn();
        rms_tiled_narrow: [F16, Bf16] registers [40, 40] = ragged().narrow().usual_weight(Native);
        rms_tiled_ragged_x4: [F16, Bf16] = ragged().in_step().batch(4).usual_weight(Native);
        rms_tiled_ragged_x2: [F16, Bf16] = ragged().in_step().batch(2).usual_weight(Native);
        rms_tiled_ragged_fp8_x2: [F16, Bf16] = ragged().in_step().batch(2).fp8();
        rms_tiled_ragged_fp8: [F16, Bf16] = ragged().fp8();
        rms_tiled_ragged_residual_x2: [F16, Bf16] = ragged().in_step().batch(2).weight(Native).residual(Native);
        rms_tiled_ragged_residual: [F16, Bf16] = ragged().weight(Native).residual(Native);
        rms_tiled_ragged: [F32, F16, Bf16] = ragged();
        rms_tiled: [F32, F16, Bf16] registers [128, 128] = every().one_stage();
    }

    pub static RMS_GATHER: forward::Args = forward::gather::<T, Rms> => {
        rms_gather_x2: [F32, F16, Bf16] = plain().gathering_dense_rows().one_turn().batch(2).weight(Native);
        rms_gather: [F32, F16, Bf16] registers [128, 128] = every().gathering().one_stage();
    }

    pub static RMS_PERSISTENT: forward::Args = forward::persistent::<T, Rms> => {
        rms_held_x1: [F16, Bf16] = plain().weight(Native).in_registers(1);
        rms_held_x2: [F16, Bf16] = plain().weight(Native).in_registers(2);
        rms_held_residual_x1: [F16, Bf16] = plain().weight(Native).residual(Native).in_registers(1);
        rms_held_residual_x2: [F16, Bf16] = plain().weight(Native).residual(Native).in_registers(2);
        rms_held_ragged_x1: [F16, Bf16] = ragged().in_step().usual_weight(Native).in_registers(1);
        rms_held_ragged_x2: [F16, Bf16] = ragged().in_step().usual_weight(Native).in_registers(2);
        rms_persistent_x4: [F32, F16, Bf16] = plain().batch(4).usual_weight(Native);
        rms_persistent_x2: [F32, F16, Bf16] = plain().batch(2);
        rms_persistent_ragged: [F16, Bf16] = bare().unaligned().one_slab();
        rms_persistent: [F32, F16, Bf16] registers [128, 128] = every();
    }

    pub static LAYER_TILED: forward::Args = forward::tiled::<T, Layer> => {
        layer_tiled_bare_x4: [F16, Bf16] = plain().one_turn().batch(4).usual_weight(Absent);
        layer_tiled_bare_x3: [Bf16] = plain().one_turn().batch(3).usual_weight(Absent);
        layer_tiled_held_x3: [Bf16] = plain().one_turn().one_block().steps(3).usual_weight(Native).bias(Native);
        layer_tiled_x3: [Bf16] = plain().one_turn().batch(3).usual_weight(Native).bias(Native);
        layer_tiled_x2: [F32, F16, Bf16] = plain().one_turn().batch(2).usual_weight(Native).bias(Native);
        layer_tiled_unbiased_x4: [F16, Bf16] = plain().one_turn().batch(4).usual_weight(Native);
        layer_tiled_wide_x2: [F16, Bf16] = plain().one_turn().batch(2).usual_weight(Wide).bias(Wide);
        layer_tiled_residual_x2: [F16, Bf16] = plain().one_turn().batch(2).usual_weight(Native).bias(Native).residual(Native);
        layer_tiled_fp8_by_block_x4: [Bf16] registers [72, 64] = plain().one_turn().batch(4).usual_weight(Native).bias(Native).scaled(ByBlock);
        layer_tiled_fp8_by_block: [F16, Bf16] = every().aligned().one_turn().scaled(ByBlock);
        layer_tiled_aligned: [F32, F16, Bf16] = any().aligned().one_turn();
        layer_tiled_ragged_x2: [F16, Bf16] = ragged().in_step().batch(2).usual_weight(Native).bias(Native);
        layer_tiled_ragged: [F32, F16, Bf16] = any().unaligned().one_slab().one_turn().residual(Absent).output(Native);
        layer_tiled: [F32, F16, Bf16] registers [128, 128] = every().one_stage();
    }

    pub static LAYER_GATHER: forward::Args = forward::gather::<T, Layer> => {
        layer_gather: [F32, F16, Bf16] registers [128, 128] = every().gathering().one_stage();
    }

    pub static LAYER_PERSISTENT: forward::Args = forward::persistent::<T, Layer> => {
        layer_persistent: [F32, F16, Bf16] registers [128, 128] = every();
    }

    pub static RMS_BACKWARD: backward::Args = backward::with_sums::<T, Rms, 2> => {
        rms_backward_usual: [F32, F16, Bf16] registers [128, 112] = summing(2).aligned().usual().no_dbias();
        rms_backward_native: [F16, Bf16] registers [128, 112] = summing(2).aligned().native().no_dbias();
        rms_backward_aligned: [F32, F16, Bf16] registers [168, 168] = summing(2).aligned();
        rms_backward_in_step: [F16, Bf16] registers [128, 112] = summing(2).in_step().usual().no_dbias();
        rms_backward_ragged: [F16, Bf16] registers [128, 112] = summing(2).unaligned().usual().no_dbias();
        rms_backward: [F32, F16, Bf16] registers [168, 168] = summing(2).unaligned();
    }

    pub static RMS_BACKWARD_X3: backward::Args = backward::with_sums::<T, Rms, 3> => {
        rms_backward_usual_x3: [F16, Bf16] registers [144, 144] = summing(3).aligned().usual().no_dbias();
        rms_backward_native_x3: [F16, Bf16] registers [168, 168] = summing(3).aligned().native().no_dbias();
        rms_backward_in_step_x3: [F16, Bf16] registers [144, 160] = summing(3).in_step().usual().no_dbias();
        rms_backward_ragged_x3: [F16, Bf16] registers [160, 160] = summing(3).unaligned().usual().no_dbias();
    }

    pub static RMS_BACKWARD_X4: backward::Args = backward::with_sums::<T, Rms, 4> => {
        rms_backward_usual_x4: [F16, Bf16] registers [192, 192] = summing(4).aligned().usual().no_dbias();
    }

    pub static LAYER_BACKWARD_X3: backward::Args = backward::with_sums::<T, Layer, 3> => {
        layer_backward_usual_x3: [F16, Bf16] registers [168, 168] = summing(3).aligned().usual();
        layer_backward_native_x3: [F16, Bf16] registers [224, 224] = summing(3).aligned().native();
        layer_backward_in_step_x3: [F16, Bf16] registers [224, 224] = summing(3).in_step().usual();
        layer_backward_ragged_x3: [F16, Bf16] registers [224, 224] = summing(3).unaligned().usual();
    }

    pub static LAYER_BACKWARD: backward::Args = backward::with_sums::<T, Layer, 2> => {
        layer_backward_usual: [F32, F16, Bf16] registers [128, 128] = summing(2).aligned().usual();
        layer_backward_native: [F16, Bf16] registers [128, 128] = summing(2).aligned().native();
        layer_backward_aligned: [F32, F16, Bf16] registers [168, 168] = summing(2).aligned();
        layer_backward_ragged: [F16, Bf16] registers [168, 168] = summing(2).in_step().usual();
        layer_backward: [F32, F16, Bf16] registers [168, 168] = summing(2).unaligned();
    }

    pub static RMS_DX: backward::Args = backward::dx_only::<T, Rms> => {
        rms_dx_once: [F16, Bf16] registers [128, 80] = dx().aligned().native().one_turn().steps(1).sums_alike();
        rms_dx_once_x2: [F16, Bf16] registers [128, 80] = dx().aligned().native().one_turn().steps(2).sums_alike();
        rms_dx_held_ragged_x1: [F16, Bf16] = dx().in_step().usual().sums_alike().in_registers(1);
        rms_dx_held_ragged_x2: [F16, Bf16] = dx().in_step().usual().sums_alike().in_registers(2);
        rms_dx: [F32, F16, Bf16] registers [128, 128] = dx();
    }

    pub static LAYER_DX: backward::Args = backward::dx_only::<T, Layer> => {
        layer_dx: [F32, F16, Bf16] registers [128, 128] = dx();
    }

    pub static SUM_PARTIALS: column_sums::FromPartials = column_sums::from_partials::<T> => {
        sum_shares_aligned: [F32, F16, Bf16] = Columns::Aligned;
        sum_shares: [F32, F16, Bf16] registers [128, 64] = Columns::Any;
    }

    pub static SUM_ROWS: column_sums::FromRows = column_sums::from_rows::<T> => {
        sum_rows_aligned: [F16, Bf16] registers [128, 128] = Columns::Aligned;
        sum_rows: [F32, F16, Bf16] registers [128, 128] = Columns::Any;
    }

    /// It moves bytes, so its element type means nothing.
    pub static TRANSPOSE: Transposition = Transposition::run => {
        transpose_aligned: [F32] = Bytes::ToAligned;
        transpose_to_ragged: [F32] = Bytes::ToRagged;
        transpose: [F32] registers [128, 128];
    }
}
