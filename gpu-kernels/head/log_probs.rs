//! Log-probabilities from a head's measures, and their gradient from its terms.

use super::{
    chunk::{Chunk, Finish, Goal, Gradient, Slot},
    epilogues::{HEADROOM, LEAST_LOG, Measure},
};
use crate::{
    log_probs::backward::exp_m1,
    routing::{self, across_warp},
};
use rowfuse_device::{Slice, SliceMut, math, warp};
use rowfuse_rows::{
    Float, Vector,
    softmax::{Picked, exp},
};

/// The forward writes the results, of which any but the first may be empty. The backward reads them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LogProbs {
    pub log_prob: SliceMut<f32>,
    pub entropy: SliceMut<f32>,
    pub peak: SliceMut<f32>,
    pub log_sum: SliceMut<f32>,
    pub is_top1: SliceMut<i32>,
    /// Either may be empty, for zeros.
    pub dlog_prob: Slice<f32>,
    pub dentropy: Slice<f32>,
    /// Empty in the forward.
    pub levels: SliceMut<f32>,
    pub tilts: SliceMut<f32>,
}

impl LogProbs {
    #[inline(always)]
    fn store(&self, token: u32, values: [f32; 4], is_top1: bool) {
        if warp::lane_id() != 0 || !self.levels.is_empty() {
            return;
        }
        let results = [self.log_prob, self.entropy, self.peak, self.log_sum];
        for (result, &value) in results.iter().zip(&values) {
            if !result.is_empty() {
                result.set(token as usize, value);
            }
        }
        if !self.is_top1.is_empty() {
            self.is_top1.set(token as usize, is_top1.into());
        }
    }

    /// The gradients of a token's two results, as the sums of the product see them.
    #[inline(always)]
    fn upstream(&self, chunk: &Chunk, token: u32) -> [f32; 2] {
        let scale = chunk.logits.scale * chunk.logits.inverse_temperature;
        [self.dlog_prob, self.dentropy].map(|all| {
            if all.is_empty() {
                0.0
            } else {
                all.get(token as usize) * scale
            }
        })
    }

    /// A token's level and tilt, and the sign that they lack.
    #[inline(always)]
    fn slopes(&self, chunk: &Chunk, token: u32) -> [f32; 3] {
        let [on_log_prob, on_entropy] = self.upstream(chunk, token);
        let [entropy, log_sum] = [self.entropy, self.log_sum].map(|it| it.get(token as usize));
        let level = math::fma(on_entropy, log_sum - entropy, -on_log_prob);
        let sign = if level < 0.0 { -1.0 } else { 1.0 };
        let to_probability = sign * math::exp2(HEADROOM) * exp(-log_sum);
        [level * to_probability, -on_entropy * to_probability, sign]
    }

    #[inline(always)]
    fn measure(&self, chunk: &Chunk, slot: Slot) {
        let logit = chunk.logits.own.get(slot.row);
        let parts = || {
            let part = |part: u32| {
                chunk
                    .parts
                    .packet([slot.row as u32, 4 * part])
                    .map(f32::from_bits)
            };
            routing::lanes(chunk.parts.size()[1] / 4).map(part)
        };
        let [top, before] = parts()
            .fold([f32::NEG_INFINITY; 2], |[top, before], part| {
                [top.max(part[0]), before.max(part[3])]
            })
            .map(|it| across_warp(it, f32::max));
        let (highest, peak) = (top.max(logit), chunk.logits.reference_at(top.max(logit)));
        let [others, moment] = parts()
            .map(|[top, sum, moment, _]| Measure { top, sum, moment }.under(highest, &chunk.logits))
            .fold([0.0; 2], |[sum, moment], part| {
                [sum + part.sum, moment + part.moment]
            })
            .map(|it| across_warp(it, |one, other| one + other));
        let gap = chunk.logits.score(logit) - peak;
        let softmax = Picked {
            max: peak,
            own: exp(gap),
            others,
        };
        let log_prob = gap - softmax.log_sum();
        let entropy =
            softmax.log_sum() - math::fma(softmax.own, gap.max(LEAST_LOG), moment) / softmax.sum();
        let is_top1 = logit >= top && logit > before && !log_prob.is_nan();
        self.store(
            slot.token,
            [log_prob, entropy, peak, softmax.log_sum()],
            is_top1,
        );
    }
}

impl Goal for LogProbs {
    fn ignore(&self, token: u32) {
        self.store(token, [0.0; 4], false);
    }

    #[inline(always)]
    fn prepare<T: Float>(&self, chunk: &Chunk, row: usize, slot: Option<Slot>) -> f32 {
        if self.levels.is_empty() {
            return 0.0;
        }
        let (level, tilt, reference) =
            slot.map_or((0.0, 0.0, f32::INFINITY), |Slot { token, .. }| {
                let [level, tilt, _] = self.slopes(chunk, token);
                (level, tilt, self.peak.get(token as usize))
            });
        if warp::lane_id() == 0 {
            self.levels.set(row, level);
            self.tilts.set(row, tilt);
        }
        reference
    }
}

impl Finish for LogProbs {
    #[inline(always)]
    fn finish<T: Float>(&self, chunk: &Chunk, slot: Slot) -> Gradient {
        let (mut at_target, mut factor) = (None, 1.0);
        if slot.class.is_none() {
            self.store(slot.token, [f32::NAN; 4], false);
        } else if self.levels.is_empty() {
            self.measure(chunk, slot);
        } else {
            let [on_log_prob, on_entropy] = self.upstream(chunk, slot.token);
            let [log_prob, entropy] =
                [self.log_prob, self.entropy].map(|it| it.get(slot.token as usize));
            let of_entropy = exp(log_prob) * on_entropy * (log_prob.max(LEAST_LOG) + entropy);
            let gradient = Vector::<T>::splat(-on_log_prob * exp_m1(log_prob) - of_entropy);
            let capped = Vector::splat(chunk.logits.own.get(slot.row));
            [_, _, factor] = self.slopes(chunk, slot.token);
            at_target = Some(factor * chunk.logits.softcap.backward(capped, gradient).lane(0));
        }
        Gradient { at_target, factor }
    }
}
