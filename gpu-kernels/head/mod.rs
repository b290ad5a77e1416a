//! The output projection with its softmax, which the epilogue of the product works out.
//!
//! The tokens that count are sorted into slots, and go through in chunks. For the loss, the product
//! stores `exp(logit - reference)`. That is the gradient but for one factor in each row, which the two
//! backward products take from their other operand. So nothing but they reads those terms again.

pub mod chunk;
pub mod divergence;
pub mod epilogues;
pub mod log_probs;
pub mod loss;

use chunk::{Args, Chunk};
use divergence::Divergence;
use log_probs::LogProbs;
use loss::Loss;
use rowfuse_rows::{Capping, Form, Specialiser, entries};
use rowfuse_tiles::Wgmma;

struct Plain;

impl Form<epilogues::Args> for Plain {
    #[inline(always)]
    fn apply(self, args: &mut epilogues::Args, entry: &mut Specialiser) {
        entry.capping(&mut args.logits.softcap, Some(Capping::None));
        entry.fix(&mut args.is_plain, true);
    }
}

impl Form<epilogues::Args> for Capping {
    #[inline(always)]
    fn apply(self, args: &mut epilogues::Args, entry: &mut Specialiser) {
        entry.capping(&mut args.logits.softcap, Some(self));
        args.is_plain = false;
    }
}

struct Uncapped;

impl Form<Args<Divergence>> for Uncapped {
    #[inline(always)]
    fn apply(self, Args { chunk, goal }: &mut Args<Divergence>, entry: &mut Specialiser) {
        entry.capping(&mut chunk.logits.softcap, Some(Capping::None));
        entry.capping(&mut goal.teacher.softcap, Some(Capping::None));
    }
}

entries! {
    pub static TERMS: epilogues::Args = epilogues::terms::<Wgmma<3, 2>> => {
        linear_wgmma_head_terms_plain: [Bf16] registers [168, 168] = Plain;
        linear_wgmma_head_terms: [Bf16] registers [168, 168] = Capping::None;
        linear_wgmma_head_terms_capped: [Bf16] registers [168, 168] = Capping::Quick;
    }

    pub static MEASURES: epilogues::Args = epilogues::measures::<Wgmma<3, 2>> => {
        linear_wgmma_head_measures: [Bf16] registers [168, 168] = Capping::None;
        linear_wgmma_head_measures_capped: [Bf16] registers [168, 168] = Capping::Quick;
    }

    pub static LOGITS: epilogues::Args = divergence::logits::<Wgmma<3, 2>> => {
        linear_wgmma_head_logits: [Bf16] registers [168, 168] = Capping::None;
        linear_wgmma_head_logits_capped: [Bf16] registers [168, 168] = Capping::Quick;
    }

    pub static GATHER_FOR_LOSS: Args<Loss> = chunk::gather::<T, _> => {
        linear_routes_loss_gather: [F16, Bf16];
    }

    pub static FINISH_LOSS: Args<Loss> = chunk::finish::<T, _> => {
        linear_routes_loss_finish: [F16, Bf16];
    }

    pub static TOTAL: loss::TotalArgs = loss::total::<T> => {
        linear_routes_loss_total: [F16, Bf16];
    }

    pub static GATHER_FOR_LOG_PROBS: Args<LogProbs> = chunk::gather::<T, _> => {
        linear_routes_log_probs_gather: [Bf16];
    }

    pub static FINISH_LOG_PROBS: Args<LogProbs> = chunk::finish::<T, _> => {
        linear_routes_log_probs_finish: [Bf16];
    }

    pub static GATHER_FOR_DIVERGENCE: Args<Divergence> = chunk::gather::<T, _> => {
        linear_routes_divergence_gather: [Bf16];
    }

    pub static COMPARE: Args<Divergence> = divergence::compare => {
        linear_routes_divergence: [Bf16] = Uncapped;
        linear_routes_divergence_capped: [Bf16] registers [128, 128];
    }

    pub static SPREAD: Chunk = chunk::spread::<T> => {
        linear_routes_spread: [F16, Bf16];
    }
}
