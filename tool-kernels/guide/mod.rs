//! The kernels of `docs/guide.md`: a bf16 RMSNorm forward, improved one step at a time. Also a
//! softmax, which `examples/guide.rs` times.
//!
//! The steps are written straight on [`rowfuse_device`], so that nothing is hidden. The
//! library does not use them.

mod matrix;
pub mod softmax;
mod step1_naive;
mod step2_coalesced;
mod step3_shuffles;
mod step4_wide;
mod step5_shared;
mod step6_clusters;
mod stretch;

pub use matrix::Matrix;
pub use stretch::shared_bytes;

use core::{iter, ops::Range};
use rowfuse_device::math;
use rowfuse_rows::{
    ForRows, RowForm,
    element::{Bf16, Element},
    entries,
};

/// The columns in 16 bytes.
pub const LANES: u32 = Bf16::LANES as u32;

/// `y = x / sqrt(mean(x^2) + eps) * weight`, for each row.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Args {
    pub x: Matrix,
    /// One row.
    pub weight: Matrix,
    pub y: Matrix,
    pub eps: f32,
    /// The blocks that share a row. It is 1 before the last step.
    pub cluster: u32,
}

impl Args {
    /// The factor that normalises a row, from the sum of its squares.
    fn rstd(&self, squares: f32) -> f32 {
        math::rsqrt(squares / self.x.columns() as f32 + self.eps)
    }
}

/// `range.step_by(step)`, without its panic on a step of 0 and its division.
fn every(step: u32, range: Range<u32>) -> impl Iterator<Item = u32> {
    iter::successors(Some(range.start), move |index| Some(index + step))
        .take_while(move |index| *index < range.end)
}

entries! {
    pub static NAIVE: Args = step1_naive::rms_norm => {
        guide_naive: [Bf16];
    }

    pub static COALESCED: Args = step2_coalesced::rms_norm => {
        guide_coalesced: [Bf16];
    }

    pub static SHUFFLES: Args = step3_shuffles::rms_norm => {
        guide_shuffles: [Bf16];
    }

    pub static WIDE: Args = step4_wide::rms_norm => {
        guide_wide: [Bf16];
    }

    pub static SHARED: Args = step5_shared::rms_norm => {
        guide_shared: [Bf16];
    }

    pub static CLUSTERS: Args = step6_clusters::rms_norm => {
        guide_clusters: [Bf16];
    }

    pub static SOFTMAX: softmax::Args = softmax::softmax::<T> => {
        guide_softmax_aligned: [Bf16] = RowForm::ANY.aligned().one_slab().one_turn().batch(2);
        guide_softmax: [F32, F16, Bf16] registers [128, 128] = RowForm::ANY;
    }
}
