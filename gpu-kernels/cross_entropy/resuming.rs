//! What a backward takes over from its forward: a gradient that may be right already, or the
//! statistics of a row or of all its shards.

use super::{definition::Target, logits::Logits, rows::Args, shard::Summary};
use rowfuse_rows::{Float, Row, Team, softmax::Picked};

/// Whether the forward has written the gradient for this upstream one.
#[inline(always)]
pub fn is_done(args: &Args, upstream: Option<f32>) -> bool {
    args.holds_gradient && upstream == Some(args.expected_upstream)
}

/// The row, or no row if that is so for it.
#[inline(always)]
pub fn unless_done(args: &Args, row: Row) -> Row {
    row.only_if(!(args.holds_gradient && is_done(args, args.upstream_of_rows.get(row))))
}

/// Whether it is so for every row. It also tells the host of an upstream gradient that was not expected.
#[inline(always)]
pub fn is_all_done<T: Float>(team: &Team, args: &Args) -> bool {
    if !args.holds_gradient && !args.upstream_seen.is_present() {
        return false;
    }
    let upstream = args.upstream.load().value::<T>();
    if let Some(upstream) = upstream.filter(|it| *it != args.expected_upstream)
        && team.is_leader()
        && team.row(0).index() == 0
    {
        args.upstream_seen.set_single(upstream);
    }
    is_done(args, upstream)
}

/// A row's statistics.
pub struct Kept {
    lse: f32,
    whole: Summary,
}

impl Kept {
    #[inline(always)]
    pub fn load(args: &Args, row: Row) -> Self {
        Self {
            lse: args.lse.get(row).unwrap_or(0.0),
            whole: (args.summaries).load(row, args.definition.class_weights.is_present()),
        }
    }

    #[inline(always)]
    pub fn softmax<T: Float>(self, team: &Team, logits: &mut Logits<T>) -> Picked {
        match logits.args.holds_gradient {
            // The forward's own arithmetic, so that the bits do not depend on who wrote them.
            true => team.combine(logits.measure().softmax),
            false if logits.args.summaries.is_present() => {
                if let Target::Class { weight, .. } = &mut logits.target {
                    *weight = self.whole.target_weight;
                }
                self.whole.softmax(self.lse)
            }
            false => logits.softmax_near(team, self.lse),
        }
    }
}
