//! Inputs on which log-probabilities go wrong.

use crate::{
    DType,
    ops::cross_entropy::spec::in_the_middle,
    raw::{LogProbs, LogProbsBackward},
    spec::{Case, FLOATS, Kind, Table, Values},
};

pub fn add(table: &mut Table, kind: Kind) {
    table.add_common("capped", |dtype, classes| {
        kind.with_every_term(Case::usual(kind, dtype, 5, classes))
    });
    table.add_aligned_and_ragged("hard/no-rows", |dtype, classes| {
        Case::usual(kind, dtype, 0, classes)
    });
    table.add_aligned_and_ragged("hard/bad-among-good", |dtype, classes| {
        let targets = [[1.0], [classes as f64], [-100.0], [-1.0], [4_294_967_297.0]];
        Case::usual(kind, dtype, 5, classes).holding("targets", targets)
    });
    let shard = |dtype, columns| sharded(kind, dtype, columns);
    table.add_across("option/shard", &FLOATS, &[4, 75, 1032, 32_064], shard);
    table.add_aligned_and_ragged("option/shard-capped", |dtype, columns| {
        kind.with_every_term(shard(dtype, columns))
    });
    // The least finite value is how models mask a class, too.
    for (name, mask) in [("infinite", f64::NEG_INFINITY), ("finite", -3e38)] {
        table.add_across(
            &format!("hard/{name}-mask"),
            &FLOATS,
            &[3, 75, 1032, 70_000],
            |dtype, classes| {
                let ending = move |rest: f64, ends: [f64; 2]| {
                    Values::new(move |_, at| {
                        (at + 2).checked_sub(classes).map_or(rest, |at| ends[at])
                    })
                };
                let case = Case::usual(kind, dtype, 1, classes)
                    .holding("logits", ending(mask, [1.0, 0.0]))
                    .holding("targets", (classes - 1) as f64);
                match case.has("gradient") {
                    true => (case.holding("dlog_prob", 0.0).holding("dentropy", 1.0))
                        .giving("gradient", ending(0.0, [-0.196612, 0.196612])),
                    false => case
                        .giving("entropy", 0.582203)
                        .giving("log_prob", -1.313262),
                }
            },
        );
    }
    if Case::usual(kind, FLOATS[0], 1, 1).has("is_top1") {
        table.add_aligned_and_ragged("hard/masked-shard", |dtype, columns| {
            (shard(dtype, columns).holding("logits", f64::NEG_INFINITY))
                .giving_exactly("others", 0.0)
        });
        table.add_hard("tie-goes-to-the-first", 4, |dtype, classes| {
            Case::usual(kind, dtype, 4, classes)
                .holding("logits", [0.0, 2.0, 2.0, 1.0])
                .holding("targets", [[0.0], [1.0], [2.0], [(classes - 3) as f64]])
                .giving_exactly("is_top1", [[0.0], [1.0], [0.0], [f64::from(classes == 4)]])
        });
    }
}

fn sharded(kind: Kind, dtype: DType, columns: usize) -> Case {
    let (shard, targets) = in_the_middle(columns);
    let case = Case::usual(kind, dtype, 6, columns).holding("targets", targets);
    match case.has("gradient") {
        true => case.setting(|it: &mut LogProbsBackward| it.shard = Some(shard)),
        false => (case.with(&["others", "top_logit"]))
            .setting(|it: &mut LogProbs| it.shard = Some(shard)),
    }
}
