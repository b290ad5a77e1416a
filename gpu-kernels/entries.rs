//! Every entry of the library. The last line of each kernel takes any arguments; those above it
//! are faster for the common ones.

use crate::{
    cross_entropy::{rows, totals},
    entry::entries,
    norm::{Layer, Rms, backward, column_sums, forward},
    row::Format::*,
    transpose,
};

entries! {
    pub static RMS_TILED: forward::Args = forward::tiled::<T, Rms> => {
        rms_tiled_plain: [F32, F16, Bf16] = |args| args.aligned().one_turn().plain().weight(Native);
        rms_tiled_wide_weight: [F16, Bf16] = |args| args.aligned().one_turn().plain().weight(Wide);
        rms_tiled_fp8: [F16, Bf16] = |args| args.aligned().one_turn().plain_fp8().weight(Native);
        rms_tiled_residual: [F16, Bf16] = |args| args.aligned().one_turn().plain().residual(Native).weight(Native);
        rms_tiled_aligned: [F32, F16, Bf16] = |args| args.aligned().one_turn();
        rms_tiled_ragged: [F16, Bf16] = |args| args.on_chip().one_turn().plain().weight(Native);
        rms_tiled: [F32, F16, Bf16] registers 128 = |args| args.any().one_stage();
    }

    pub static RMS_GATHER: forward::Args = forward::gather::<T, Rms> => {
        rms_gather_plain: [F32, F16, Bf16] = |args| args.aligned().one_turn().plain();
        rms_gather: [F32, F16, Bf16] registers 128 = |args| args.any().one_stage();
    }

    pub static RMS_PERSISTENT: forward::Args = forward::persistent::<T, Rms> => {
        rms_persistent_plain: [F32, F16, Bf16] = |args| args.aligned().plain();
        rms_persistent_fp8: [F16, Bf16] = |args| args.aligned().plain_fp8().weight(Native);
        rms_persistent_ragged: [F16, Bf16] = |args| args.on_chip().plain();
        rms_persistent: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    pub static LAYER_TILED: forward::Args = forward::tiled::<T, Layer> => {
        layer_tiled_plain: [F32, F16, Bf16] = |args| args.aligned().one_turn().residual(Absent).output(Native);
        layer_tiled: [F32, F16, Bf16] registers 128 = |args| args.any().one_stage();
    }

    pub static LAYER_GATHER: forward::Args = forward::gather::<T, Layer> => {
        layer_gather: [F32, F16, Bf16] registers 128 = |args| args.any().one_stage();
    }

    pub static LAYER_PERSISTENT: forward::Args = forward::persistent::<T, Layer> => {
        layer_persistent: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    pub static RMS_BACKWARD: backward::Args = backward::backward::<T, Rms> => {
        rms_backward_plain: [F32, F16, Bf16] registers 128 = |args| args.aligned().no_dsum().no_dbias().weight(Native);
        rms_backward_aligned: [F16, Bf16] registers 128 = |args| args.aligned();
        rms_backward_ragged: [F16, Bf16] registers 128 = |args| args.on_chip().no_dsum().no_dbias().weight(Native);
        rms_backward: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    pub static LAYER_BACKWARD: backward::Args = backward::backward::<T, Layer> => {
        layer_backward_plain: [F32, F16, Bf16] registers 128 = |args| args.aligned().no_dsum().weight(Native);
        layer_backward: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    pub static SUM_SHARES: column_sums::FromShares = column_sums::from_shares::<T> => {
        sum_shares_dweight: [F16, Bf16] = |args| args.aligned().no_dbias();
        sum_shares_both: [F16, Bf16] = |args| args.aligned().dbias();
        sum_shares: [F32, F16, Bf16] registers 128 = |args| args;
    }

    pub static SUM_ROWS: column_sums::FromRows = column_sums::from_rows::<T> => {
        sum_rows_aligned: [F16, Bf16] registers 128 = |args| args.aligned();
        sum_rows: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    /// It moves bytes, so its element type means nothing.
    pub static TRANSPOSE: transpose::Args = transpose::transpose => {
        transpose_aligned: [F32] = |args| transpose::Args { aligned: true, ..args };
        transpose: [F32] = |args| args;
    }

    pub static CROSS_ENTROPY: rows::Args = rows::forward::<T> => {
        cross_entropy_plain: [F16, Bf16] = |args| args.one_turn().aligned().plain().gradient(Native);
        cross_entropy_ragged: [F16, Bf16] = |args| args.one_turn().plain().gradient(Native);
        cross_entropy_aligned: [F32, F16, Bf16] = |args| args.one_turn().aligned();
        cross_entropy: [F32, F16, Bf16] registers 128 = |args| args.any();
    }

    pub static CROSS_ENTROPY_BACKWARD: rows::Args = rows::backward::<T> => {
        cross_entropy_backward_plain: [F16, Bf16] registers 128 = |args| args.plain().gradient(Native);
        cross_entropy_backward: [F32, F16, Bf16] registers 128 = |args| args.any().gradient(Native);
    }

    pub static COUNT_TARGETS: totals::Args = totals::count::<T> => {
        count_targets: [F32, F16, Bf16] = |args| args;
    }

    pub static SUM_LOSSES: totals::Args = totals::sum_losses => {
        sum_losses: [F32] = |args| args;
    }
}
