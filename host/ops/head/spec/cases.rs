//! The cases of the heads. On a card that is not Hopper, all those of the loss take the row kernel.

use super::{Head, LinearCrossEntropy, LinearLogProbs, LinearLogProbsBackward};
use crate::{
    DType::{self, Bf16, F16, F32, I32},
    HeadOptions, LossOptions, Reduction,
    spec::{Case, Size::*, Spec, Strides, Table, Values},
};

/// Two columns of tiles, of which the last ends inside a packet.
pub const USUAL: [usize; 3] = [21, 203, 72];

impl Head {
    fn case(&'static self, dtype: DType, [m, n, k]: [usize; 3]) -> Case {
        Case::usual(self, dtype, m, n).sized("input", m, k)
    }

    fn full(&'static self, dtype: DType, size: [usize; 3]) -> Case {
        self.case(dtype, size).with(self.roles().unusual)
    }

    /// Changes the settings and the softcap.
    fn set(self, case: Case, change: impl FnOnce(&mut HeadOptions, &mut Option<f32>)) -> Case {
        match self {
            Self::Loss => case.setting(|it: &mut LinearCrossEntropy| {
                change(&mut it.head, &mut it.loss_options.softcap)
            }),
            Self::Forward => case.setting(|it: &mut LinearLogProbs| {
                change(&mut it.head, &mut it.definition.softcap)
            }),
            Self::Backward => case.setting(|it: &mut LinearLogProbsBackward| {
                change(&mut it.head, &mut it.definition.softcap)
            }),
        }
    }

    fn chunked(self, case: Case, rows: usize) -> Case {
        self.set(case, |head, _| head.chunk_rows = Some(rows))
    }

    /// Every logit is its class's bias.
    fn of_biases(&'static self, rows: usize, biases: impl Into<Values>) -> Case {
        let case = self
            .full(Bf16, [rows, USUAL[1], 8])
            .without("class_weights");
        case.holding("weight", 0.0).holding("bias", biases)
    }
}

fn defined(case: Case, change: impl FnOnce(&mut LossOptions)) -> Case {
    case.setting(|it: &mut LinearCrossEntropy| change(&mut it.loss_options))
}

fn reduced(case: Case, reduction: Reduction) -> Case {
    defined(case, |it| it.reduction = reduction)
}

pub fn add(table: &mut Table, head: &'static Head) {
    options(table, head);
    sizes(table, head);
    hard(table, head);
    if *head == Head::Loss {
        losses(table);
        stated_losses(table);
    }
}

fn options(table: &mut Table, head: &'static Head) {
    table.add(Small, "head/usual", head.case(Bf16, USUAL));
    let full = head.full(Bf16, USUAL).typed("targets", I32);
    let full = match head {
        Head::Loss => defined(full, |it| it.z_loss = 0.01),
        Head::Forward => full.setting(|it: &mut LinearLogProbs| it.definition.temperature = 0.7),
        Head::Backward => {
            full.setting(|it: &mut LinearLogProbsBackward| it.definition.temperature = 0.7)
        }
    };
    let scaled = head.set(full, |head, _| head.logit_scale = -0.75);
    table.add(Small, "head/every-term", scaled.clone());
    table.add(
        Small,
        "head/capped",
        head.set(scaled, |_, cap| *cap = Some(5.0)),
    );

    let case = head
        .full(Bf16, [5, 40, 72])
        .shifted("bias", 1)
        .shifted("workspace", 1);
    let padded = |case: Case, role| case.laid_out(role, Strides::rows(88));
    table.add(
        Medium,
        "head/strided",
        case.matrices().into_iter().fold(case, padded),
    );
}

fn sizes(table: &mut Table, head: &'static Head) {
    for size in [[0, 8, 8], [1, 1, 8]] {
        table.add(Medium, "head/edges", head.full(Bf16, size));
    }
    // The last chunk has no token that counts, so its products have no tile or no step.
    let targets = Values::new(|row, _| {
        if row % 2 == 0 {
            -100.0
        } else {
            (row % 40) as f64
        }
    });
    let case = head.full(Bf16, [140, 40, 8]).holding("targets", targets);
    table.add(Small, "head/chunks", head.chunked(case.clone(), 64));
    if case.has("dweight") {
        let case = case.typed("dinput", F32).typed("dweight", F32);
        table.add(Medium, "head/chunks-to-f32", head.chunked(case, 64));
    }
    let mut crowded = head.case(Bf16, [170, 392, 8]);
    crowded.options.sm_margin = table.margin_leaving(1);
    table.add(Medium, "head/many-turns", crowded);

    // The classes are cut into parts for the input's gradient, unless rows must not depend on the batch.
    for is_invariant in [false, true] {
        let mut case = head.case(Bf16, [40, 9001, 136]);
        case.options.batch_invariant = is_invariant;
        table.add(
            Large,
            &format!("head/few-rows-invariant-{is_invariant}"),
            case,
        );
    }
    let mut case = head.chunked(head.full(Bf16, [900, 2003, 264]), 320);
    case.options.sm_margin = table.margin_leaving(4);
    table.add(Large, "head/many-turns", case);
    table.add(Large, "head/chunks", head.full(Bf16, [5300, 520, 72]));
}

fn hard(table: &mut Table, head: &'static Head) {
    let ignored = head.full(Bf16, [3, 8, 8]).holding("targets", -100.0);
    table.add(Medium, "head/all-ignored", ignored);
    let case = (head
        .full(Bf16, [3, 8, 8])
        .holding("targets", [[1.0], [-100.0]]))
    .holding("input", [[0.5], [f64::NAN]]);
    table.add(Medium, "head/ignored-nan", case);

    let targets = [[8.0], [3.0], [-1.0], [4_294_967_297.0]];
    let bad = head.full(Bf16, [4, 8, 8]).holding("targets", targets);
    let bad = if *head == Head::Loss {
        reduced(bad, Reduction::None)
    } else {
        bad
    };
    table.add(Small, "head/bad-targets", bad);

    let last_two = Values::new(|_, at| {
        if at + 2 < USUAL[1] {
            f64::NEG_INFINITY
        } else {
            0.0
        }
    });
    let masked = head.of_biases(2, last_two).holding("targets", 202.0);
    let equal = head
        .of_biases(3, -20.0)
        .holding("targets", [[0.0], [1.0], [202.0]]);
    let [masked, equal] = [(masked, 2.0_f64), (equal, 203.0)].map(|(case, classes)| match head {
        Head::Loss => case.giving("loss", classes.ln()),
        Head::Forward => case.giving("entropy", classes.ln()),
        Head::Backward => case,
    });
    table.add(Medium, "head/masked-logits", masked);
    table.add(Medium, "head/equal-logits", equal);

    // The first and the last target are so far below the top that the loss runs its product again.
    let far = head.of_biases(3, [0.0, 100.0, -3.0, 40.0, 99.0]);
    table.add(
        Small,
        "head/far-below-the-top",
        far.holding("targets", [[0.0], [3.0], [202.0]]),
    );
}

fn losses(table: &mut Table) {
    let head = &Head::Loss;
    table.add(Small, "head/row-kernel", head.full(F16, USUAL));
    let ignored = head.case(F16, [3, 8, 8]).holding("targets", -100.0);
    table.add(Small, "head/all-ignored", ignored);
    let smoothed = defined(head.full(Bf16, [5, 43, 8]), |it| it.label_smoothing = 0.1);
    table.add(Medium, "head/smoothed", smoothed);
    let wide = defined(head.case(Bf16, [5, 43, 8]), |it| it.softcap = Some(100.0));
    table.add(Medium, "head/wide-cap", wide);
    let case = reduced(head.full(F16, [900, 2003, 264]), Reduction::Sum);
    table.add(Large, "head/row-kernel", head.chunked(case, 320));

    for dtype in [Bf16, F16] {
        let case = head.case(dtype, [5, 43, 8]);
        let alone = case.clone().without("dinput").without("dweight");
        table.add(Medium, "head/no-gradient", alone);
        let divided = reduced(case, Reduction::Sum).holding("divisor", 7.0);
        table.add(Medium, "head/divisor", divided.typed("divisor", I32));
    }
}

fn stated_losses(table: &mut Table) {
    let head = &Head::Loss;
    // The logits are the weight's two rows.
    let pair = |rows, logits: [f64; 2], target: f64| {
        (head.case(Bf16, [rows, 2, 8]).holding("input", 0.125))
            .holding("weight", logits.map(|it| [it]))
            .holding("targets", target)
    };
    let scaled = head.set(pair(1, [4.0, 0.0], 1.0), |it, _| it.logit_scale = 0.25);
    table.add(Medium, "head/scale", scaled.giving("loss", 1.313262));
    let capped = head.set(pair(1, [4.0, 0.0], 1.0), |_, cap| *cap = Some(2.0));
    table.add(Medium, "head/cap", capped.giving("loss", 2.063836));
    let confident = pair(1, [17.0, 0.0], 0.0).giving_exactly("dinput", -17.0 * 4.139938e-8);
    table.add(Medium, "head/confident", confident);

    let weighted = |rows, upstream: Values| {
        let case = reduced(pair(rows, [0.0; 2], 0.0), Reduction::None);
        case.per_row("upstream").holding("upstream", upstream)
    };
    let case = weighted(2, [[0.0], [3.0]].into()).holding("input", [[1.0], [2.0]]);
    table.add(
        Medium,
        "head/upstream",
        case.giving_exactly("dweight", [[-3.0], [3.0]]),
    );
    // Each later chunk adds 1 to 256, which bf16 alone would drop.
    let upstream = Values::new(|row, _| if row < 64 { 64.0 } else { 0.25 });
    let case = head.chunked(weighted(192, upstream), 64);
    table.add(
        Medium,
        "head/remainder",
        case.giving_exactly("dweight", [[-258.0], [258.0]]),
    );
}
