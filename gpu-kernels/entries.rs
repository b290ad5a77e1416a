//! Every entry of the library. Each kernel ends with its general form; the lines above that
//! are faster for common arguments, or add what only some launches can do. A suffix such as `x4`
//! is the number of spans that a thread takes at a time.

use crate::{
    cross_entropy::{rows, totals},
    entry::entries,
    norm::{
        Layer, Rms, backward,
        column_sums::{self, FromShares},
        forward,
    },
    row::Format::*,
    transpose,
};

entries! {
    pub static RMS_TILED: forward::Args = forward::tiled::<T, Rms> => {
        rms_tiled_x4: [F32, F16, Bf16] = |a| a.plain().one_turn().batch(4).usual_weight(Native);
        rms_tiled_x2: [F32, F16, Bf16] = |a| a.plain().one_turn().batch(2).weight(Native);
        rms_tiled_x1: [F16, Bf16] = |a| a.plain().one_turn().steps(1).weight(Native);
        rms_tiled_wide_x4: [F16, Bf16] = |a| a.plain().one_turn().batch(4).usual_weight(Wide);
        rms_tiled_wide_x2: [F16, Bf16] = |a| a.plain().one_turn().batch(2).weight(Wide);
        rms_tiled_fp8_x4: [F16, Bf16] = |a| a.plain().one_turn().batch(4).fp8();
        rms_tiled_transposing_x4: [F16, Bf16] registers 65 = |a| a.plain().one_turn().batch(4).fp8().transposing();
        rms_tiled_transposing: [F16, Bf16] = |a| a.any().aligned().one_turn().transposing();
        rms_tiled_residual_x2: [F16, Bf16] = |a| a.plain().one_turn().batch(2).weight(Native).residual(Native);
        rms_tiled_aligned: [F32, F16, Bf16] = |a| a.any().aligned().one_turn();
        rms_tiled_narrow: [F16, Bf16] registers 40 = |a| a.ragged().narrow().usual_weight(Native);
        rms_tiled_ragged_x4: [F16, Bf16] = |a| a.ragged().in_step().batch(4).usual_weight(Native);
        rms_tiled_ragged_x2: [F16, Bf16] = |a| a.ragged().in_step().batch(2).usual_weight(Native);
        rms_tiled_ragged_fp8_x2: [F16, Bf16] = |a| a.ragged().in_step().batch(2).fp8();
        rms_tiled_ragged_fp8: [F16, Bf16] = |a| a.ragged().fp8();
        rms_tiled_ragged_residual_x2: [F16, Bf16] = |a| a.ragged().in_step().batch(2).weight(Native).residual(Native);
        rms_tiled_ragged_residual: [F16, Bf16] = |a| a.ragged().weight(Native).residual(Native);
        rms_tiled_ragged: [F32, F16, Bf16] = |a| a.ragged();
        rms_tiled: [F32, F16, Bf16] registers 128 = |a| a.any().one_stage();
    }

    pub static RMS_GATHER: forward::Args = forward::gather::<T, Rms> => {
        rms_gather_x2: [F32, F16, Bf16] = |a| a.plain().dense().one_turn().batch(2).weight(Native);
        rms_gather: [F32, F16, Bf16] registers 128 = |a| a.any().one_stage();
    }

    pub static RMS_PERSISTENT: forward::Args = forward::persistent::<T, Rms> => {
        rms_persistent_once: [F16, Bf16] = |a| a.plain().one_turn().steps(1).weight(Native);
        rms_persistent_residual_once: [F16, Bf16] = |a| a.plain().one_turn().steps(1).weight(Native).residual(Native);
        rms_persistent_ragged_once: [F16, Bf16] = |a| a.ragged().in_step().steps(1).usual_weight(Native);
        rms_persistent_x4: [F32, F16, Bf16] = |a| a.plain().batch(4).usual_weight(Native);
        rms_persistent_x2: [F32, F16, Bf16] = |a| a.plain().batch(2);
        rms_persistent_ragged: [F16, Bf16] = |a| a.bare().unaligned().one_slab();
        rms_persistent: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    pub static LAYER_TILED: forward::Args = forward::tiled::<T, Layer> => {
        layer_tiled_bare_x4: [F16, Bf16] = |a| a.plain().one_turn().batch(4).usual_weight(Absent);
        layer_tiled_x2: [F32, F16, Bf16] = |a| a.plain().one_turn().batch(2).usual_weight(Native).bias(Native);
        layer_tiled_aligned: [F32, F16, Bf16] = |a| a.any().aligned().one_turn();
        layer_tiled_ragged_x2: [F16, Bf16] = |a| a.ragged().in_step().batch(2).usual_weight(Native).bias(Native);
        layer_tiled_ragged: [F32, F16, Bf16] = |a| a.any().unaligned().one_slab().one_turn().residual(Absent).output(Native);
        layer_tiled: [F32, F16, Bf16] registers 128 = |a| a.any().one_stage();
    }

    pub static LAYER_GATHER: forward::Args = forward::gather::<T, Layer> => {
        layer_gather: [F32, F16, Bf16] registers 128 = |a| a.any().one_stage();
    }

    pub static LAYER_PERSISTENT: forward::Args = forward::persistent::<T, Layer> => {
        layer_persistent: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    pub static RMS_BACKWARD: backward::Args = backward::with_sums::<T, Rms, 2> => {
        rms_backward_usual: [F32, F16, Bf16] registers 112 = |a| a.summing(2).aligned().usual().no_dbias();
        rms_backward_native: [F16, Bf16] registers 112 = |a| a.summing(2).aligned().native().no_dbias();
        rms_backward_aligned: [F32, F16, Bf16] registers 168 = |a| a.summing(2).aligned();
        rms_backward_in_step: [F16, Bf16] registers 112 = |a| a.summing(2).in_step().usual().no_dbias();
        rms_backward_ragged: [F16, Bf16] registers 112 = |a| a.summing(2).unaligned().usual().no_dbias();
        rms_backward: [F32, F16, Bf16] registers 168 = |a| a.summing(2).unaligned();
    }

    pub static RMS_BACKWARD_X3: backward::Args = backward::with_sums::<T, Rms, 3> => {
        rms_backward_usual_x3: [F16, Bf16] registers 144 = |a| a.summing(3).aligned().usual().no_dbias();
        rms_backward_native_x3: [F16, Bf16] registers 168 = |a| a.summing(3).aligned().native().no_dbias();
        rms_backward_in_step_x3: [F16, Bf16] registers 144 = |a| a.summing(3).in_step().usual().no_dbias();
        rms_backward_ragged_x3: [F16, Bf16] registers 144 = |a| a.summing(3).unaligned().usual().no_dbias();
    }

    pub static RMS_BACKWARD_X4: backward::Args = backward::with_sums::<T, Rms, 4> => {
        rms_backward_usual_x4: [F16, Bf16] registers 192 = |a| a.summing(4).aligned().usual().no_dbias();
    }

    pub static LAYER_BACKWARD_X3: backward::Args = backward::with_sums::<T, Layer, 3> => {
        layer_backward_usual_x3: [F16, Bf16] registers 168 = |a| a.summing(3).aligned().usual();
    }

    pub static LAYER_BACKWARD: backward::Args = backward::with_sums::<T, Layer, 2> => {
        layer_backward_usual: [F32, F16, Bf16] registers 128 = |a| a.summing(2).aligned().usual();
        layer_backward_aligned: [F32, F16, Bf16] registers 168 = |a| a.summing(2).aligned();
        layer_backward_ragged: [F16, Bf16] registers 168 = |a| a.summing(2).in_step().usual();
        layer_backward: [F32, F16, Bf16] registers 168 = |a| a.summing(2).unaligned();
    }

    pub static RMS_DX: backward::Args = backward::dx_only::<T, Rms> => {
        rms_dx_once: [F16, Bf16] registers 80 = |a| a.any().aligned().native().one_turn().steps(1).sums_alike();
        rms_dx_once_x2: [F16, Bf16] registers 80 = |a| a.any().aligned().native().one_turn().steps(2).sums_alike();
        rms_dx_ragged_once: [F16, Bf16] = |a| a.any().in_step().usual().one_turn().steps(1).sums_alike();
        rms_dx_ragged_once_x2: [F16, Bf16] = |a| a.any().in_step().usual().one_turn().steps(2).sums_alike();
        rms_dx: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    pub static LAYER_DX: backward::Args = backward::dx_only::<T, Layer> => {
        layer_dx: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    pub static SUM_SHARES: FromShares = column_sums::from_shares::<T> => {
        sum_shares_aligned: [F32, F16, Bf16] = |a| FromShares { sums: a.sums.aligned(), ..a };
        sum_shares: [F32, F16, Bf16] registers 65 = |a| FromShares { sums: column_sums::Sums { aligned: false, ..a.sums }, ..a };
    }

    pub static SUM_ROWS: column_sums::FromRows = column_sums::from_rows::<T> => {
        sum_rows_aligned: [F16, Bf16] registers 128 = |a| a.aligned();
        sum_rows: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    /// It moves bytes, so its element type means nothing.
    pub static TRANSPOSE: transpose::Args = transpose::transpose => {
        transpose_aligned: [F32] = |a| transpose::Args { aligned: true, ..a };
        transpose: [F32] = |a| a;
    }

    pub static CROSS_ENTROPY: rows::Args = rows::forward::<T> => {
        cross_entropy_x4: [F16, Bf16] = |a| a.bare().aligned().one_turn().batch(4).gradient(Native);
        cross_entropy_ragged_x2: [F16, Bf16] = |a| a.bare().unaligned().one_turn().batch(2).gradient(Native);
        cross_entropy_aligned: [F32, F16, Bf16] = |a| a.any().aligned().one_turn();
        cross_entropy: [F32, F16, Bf16] registers 128 = |a| a.any();
    }

    pub static CROSS_ENTROPY_BACKWARD: rows::Args = rows::backward::<T> => {
        cross_entropy_backward_x4: [F16, Bf16] = |a| a.bare().aligned().one_turn().batch(4).gradient(Native);
        cross_entropy_backward_x2: [F16, Bf16] registers 128 = |a| a.bare().batch(2).gradient(Native);
        cross_entropy_backward: [F32, F16, Bf16] registers 128 = |a| a.any().gradient(Native);
    }

    pub static COUNT_TARGETS: totals::Args = totals::count::<T> => {
        count_targets: [F32, F16, Bf16] = |a| a;
    }

    pub static SUM_LOSSES: totals::Args = totals::sum_losses => {
        sum_losses: [F32] = |a| a;
    }
}
