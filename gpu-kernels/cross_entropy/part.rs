//! What one thread finds in its part of a row.

use super::Definition;
use rowfuse_rows::{
    Float, Span, Team, Terms, Vector,
    reduce::{Combine, Sum},
    softmax::Picked,
};

#[derive(Clone, Copy)]
pub struct Part {
    pub softmax: Picked,
    /// The target's, after the cap, if this thread has it.
    pub logit: Option<f32>,
    /// For a smoothed loss: the weighted sum of `logit - max`, and the sum of those weights.
    spread: f32,
    weight: f32,
}

/// The terms of the target's span. They are 0 in a thread that does not have it.
#[derive(Clone, Copy, Default)]
pub struct AroundTarget {
    pub logit: Option<f32>,
    pub own: f32,
    pub others: f32,
}

impl Part {
    pub const EMPTY: Self = Self {
        softmax: Picked::IDENTITY,
        logit: None,
        spread: 0.0,
        weight: 0.0,
    };

    /// The same, relative to a maximum that is no less.
    pub fn under(self, max: f32) -> Self {
        // The rise from no maximum at all may overflow.
        let rise = if self.weight == 0.0 {
            0.0
        } else {
            max - self.softmax.max
        };
        Self {
            softmax: self.softmax.under(max),
            spread: self.spread - self.weight * rise,
            ..self
        }
    }

    /// Takes in logits that are not above the maximum, but for the terms of the target's span.
    #[inline(always)]
    pub fn add<T: Float>(
        mut self,
        definition: &Definition,
        span: Span<T>,
        target: u32,
        Terms { capped, terms, .. }: Terms<T>,
    ) -> Self {
        if definition.smoothing != 0.0 {
            self.spread += definition.weighted_sum(span, capped - self.softmax.max);
            self.weight += definition.weighted_sum(span, Vector::splat(1.0));
        }
        self.softmax = (self.softmax).add_elsewhere(span, target, terms);
        self
    }

    pub fn with(mut self, around: AroundTarget) -> Self {
        (self.logit, self.softmax.own) = (around.logit, around.own);
        self.softmax.others += around.others;
        self
    }

    /// That of the whole row, whose maximum is `max`, if the loss is smoothed.
    pub fn spread(self, team: &Team, definition: &Definition, max: f32) -> f32 {
        match definition.smoothing != 0.0 {
            true => team.combine(Sum([self.under(max).spread])).0[0],
            false => 0.0,
        }
    }
}
