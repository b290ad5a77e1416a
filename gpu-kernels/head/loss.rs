//! Cross-entropy from a head's terms.

use super::{
    chunk::{Chunk, Finish, Goal, Gradient, Slot},
    epilogues::{HEADROOM, ordered},
};
use crate::routing::{self, Either, Indices, across_warp};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::{Slice, SliceMut, WARP_SIZE, math, shared_array, thread, warp};
use rowfuse_rows::{Float, Number, Vector, softmax::ln_1p};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Loss {
    /// One row, or none for weights of 1.
    pub class_weights: Either,
    pub z_loss: f32,
    /// One value, one for each token, or none for 1.
    pub upstream: Slice<f32>,
    pub divisor: Number,
    /// Whether `losses` are results, and not the terms of one.
    pub divides_rows: bool,
    pub losses: SliceMut<f32>,
    /// The references that the terms have in the end.
    pub peaks: SliceMut<i32>,
    /// If it is not empty, a row kernel has turned the logits into their gradient, and left each slot's
    /// loss here. It found what to multiply by in the chunk's factors.
    pub of_row_kernel: Slice<f32>,
}

impl Loss {
    fn divisor<T: Float>(&self) -> f32 {
        self.divisor.load().value::<T>().unwrap_or(1.0)
    }

    /// A mean over no target has a gradient of zeros.
    fn scale<T: Float>(&self, chunk: &Chunk, token: u32) -> f32 {
        let upstream = routing::of_token(self.upstream, token);
        match self.divisor::<T>() {
            0.0 => 0.0,
            divisor => upstream / divisor * chunk.logits.scale,
        }
    }

    /// A row's loss, and its gradient times `scale`.
    #[inline(always)]
    fn of_terms(&self, chunk: &Chunk, row: usize, weight: f32, scale: f32) -> (f32, Gradient) {
        let parts =
            routing::lanes(chunk.parts.size()[1]).map(|part| chunk.parts.get([row as u32, part]));
        let others = across_warp(parts.sum(), |one: f32, other| one + other);
        let (logit, reference) = (
            chunk.logits.own.get(row),
            f32::from_bits(ordered(self.peaks.get(row)) as u32),
        );
        let own = math::exp2(math::fma(logit - reference, LOG2_E, -HEADROOM));
        let log_sum = math::log2((own + others) * math::exp2(HEADROOM)) * LN_2;
        // A confident row keeps the digits of what it lacks.
        let surprise = if others < own {
            ln_1p(others / own)
        } else {
            reference - logit + log_sum
        };
        let (mut loss, mut on_lse) = (weight * surprise, 0.0);
        if self.z_loss != 0.0 {
            let lse = reference + log_sum;
            (loss, on_lse) = (loss + self.z_loss * lse * lse, 2.0 * self.z_loss * lse);
        }

        // The target's term is relative to the factor, which must not vanish where z-loss cancels the weight.
        let on_terms = match weight + on_lse {
            sum if sum.abs() < 1e-6 * weight.abs() => 1e-6 * weight,
            sum => sum,
        };
        let at_target = if on_terms == 0.0 {
            0.0
        } else {
            (on_lse * own - weight * others) / on_terms
        };
        let [logit, at_target] = [logit, at_target].map(Vector::<rowfuse_tiles::Bf16>::splat);
        let at_target = chunk.logits.softcap.backward(logit, at_target);
        // That term outweighs the rest, so the factor makes up for its rounding.
        let (exact, rounded) = (at_target.lane(0), at_target.rounded().lane(0));
        let mended = if rounded.is_normal() {
            exact / rounded
        } else {
            1.0
        };
        let factor = scale * on_terms / (own + others) * mended;
        (
            loss,
            Gradient {
                at_target: Some(exact),
                factor,
            },
        )
    }
}

impl Goal for Loss {
    fn ignore(&self, token: u32) {
        if warp::lane_id() == 0 {
            self.losses.set(token as usize, 0.0);
        }
    }

    /// The target's logit is known before the product, and is seldom far below the largest. It is taken
    /// a little low, so that its own term cannot vanish whatever the order of the sum.
    #[inline(always)]
    fn prepare<T: Float>(&self, chunk: &Chunk, row: usize, slot: Option<Slot>) -> f32 {
        let (logits, mut reference) = (&chunk.logits, f32::INFINITY);
        if let Some(Slot {
            token,
            class: Some(class),
            ..
        }) = slot
        {
            let [mut sum, mut magnitudes] = [0.0; 2];
            for column in routing::packets(chunk.input.size()[1]) {
                let x = chunk.input.cast::<T>().vector([token, column]);
                let products = x * logits.weight.cast().vector([class, column]);
                (sum, magnitudes) = (
                    sum + products.sum(),
                    magnitudes + products.map(f32::abs).sum(),
                );
            }
            let [sum, magnitudes] =
                [sum, magnitudes].map(|it| across_warp(it, |one, other| one + other));
            let logit = (sum + logits.bias.cast::<T>().get([0, class])) * logits.scale;
            let least = logit - (magnitudes * logits.scale.abs() + logit.abs()) / 4096.0;
            reference = logits
                .softcap
                .apply(Vector::<T>::splat(least))
                .lane(0)
                .max(f32::MIN);
        }
        // A row kernel reads even the rows that it ignores, and no product writes those past the last slot.
        if slot.is_none() && chunk.first == 0 && !self.of_row_kernel.is_empty() {
            let terms = chunk.terms.cast::<T>();
            for column in routing::packets(terms.as_input().size()[1]) {
                terms.set_vector([row as u32, column], Vector::<T>::splat(0.0));
            }
        }
        if warp::lane_id() == 0 {
            self.peaks.set(row, ordered(reference.to_bits() as i32));
            chunk
                .factors
                .set(row, slot.map_or(0.0, |it| self.scale::<T>(chunk, it.token)));
        }
        reference
    }
}

impl Finish for Loss {
    #[inline(always)]
    fn finish<T: Float>(&self, chunk: &Chunk, slot: Slot) -> Gradient {
        let as_it_is = Gradient {
            at_target: None,
            factor: 1.0,
        };
        let (loss, gradient) = match slot.class {
            None => (f32::NAN, as_it_is),
            _ if !self.of_row_kernel.is_empty() => (self.of_row_kernel.get(slot.row), as_it_is),
            Some(class) => {
                let weight = self.class_weights.get::<T>([0, class]).unwrap_or(1.0);
                self.of_terms(chunk, slot.row, weight, chunk.factors.get(slot.row))
            }
        };
        if warp::lane_id() == 0 {
            let divisor = if self.divides_rows {
                self.divisor::<T>()
            } else {
                1.0
            };
            self.losses.set(slot.token as usize, loss / divisor);
        }
        gradient
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct TotalArgs {
    pub tokens: u32,
    pub targets: Indices,
    pub ignore_index: i64,
    pub class_weights: Either,
    /// If it is empty, the weights of the targets are added up.
    pub losses: Slice<f32>,
    pub divisor: Number,
    pub is_zero_over_zero: bool,
    pub total: SliceMut<f32>,
}

/// One block adds up a value of each token, in a fixed order.
pub(super) fn total<T: Float>(args: &TotalArgs) {
    let (warp, threads) = (routing::start(), thread::block_dim_x().max(1));
    let value = |token: u32| match args.targets.get(token) {
        _ if !args.losses.is_empty() => args.losses.get(token as usize),
        target if target == args.ignore_index => 0.0,
        target => args
            .class_weights
            .get::<T>([0, target as u32])
            .unwrap_or(1.0),
    };
    let own = (thread::thread_idx_x()..args.tokens)
        .step_by(threads as usize)
        .map(value)
        .sum();
    let (of_warps, sum) = (
        shared_array![f32; 32],
        across_warp(own, |one: f32, other| one + other),
    );
    if warp::lane_id() == 0 {
        of_warps.set(warp as usize, sum);
    }
    thread::sync_threads();
    if thread::thread_idx_x() == 0 {
        let sum = (0..threads / WARP_SIZE).fold(0.0, |sum, warp| sum + of_warps.get(warp as usize));
        let total = match args.divisor.load().value::<T>().unwrap_or(1.0) {
            0.0 if args.is_zero_over_zero => 0.0,
            divisor => sum / divisor,
        };
        args.total.set(0, total);
    }
}
