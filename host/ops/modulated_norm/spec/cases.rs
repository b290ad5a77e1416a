//! Both norms, and every way to share out the rows among samples.

use super::{defined, in_samples};
use crate::{
    DType::*,
    Norm,
    Rounding::*,
    spec::{Case, Kind, Size, Strides, Table},
};

pub fn add(table: &mut Table, kind: Kind) {
    table.add_common("modulated-rms", |dtype, columns| {
        defined(Case::usual(kind, dtype, 6, columns), Norm::Rms, 0.0, Single)
    });
    table.add_common("modulated-by-row", |dtype, columns| {
        in_samples(Case::full(kind, dtype, 5, columns), 5)
    });
    table.add_aligned_and_ragged("option/modulated-rms-llama", |dtype, columns| {
        defined(Case::full(kind, dtype, 6, columns), Norm::Rms, 1.0, Llama)
    });
    // As `chunk` leaves it.
    table.add_aligned_and_ragged("layout/modulation-in-a-slice", |dtype, columns| {
        let case = in_samples(Case::usual(kind, dtype, 38, columns), 2);
        case.laid_out("scale", Strides::rows(6 * columns as i64))
            .shifted("scale", columns)
    });
    // More samples than there are blocks, or multiprocessors to spare, and enough rows to keep the sums.
    let shapes = [
        (0, 0, 8),
        (0, 3, 8),
        (300, 150, 16),
        (1503, 3, 1152),
        (2400, 600, 520),
        (900, 900, 1536),
    ];
    for (rows, samples, columns) in shapes {
        for margin in [0, table.margin_leaving(2)] {
            let case = in_samples(Case::full(kind, Bf16, rows, columns), samples);
            let group = format!("shape/samples-{samples}-margin-{margin}");
            table.add(
                Size::Medium,
                &group,
                case.set(|it| it.options.sm_margin = margin),
            );
        }
    }
    // A sample of one row looks like a modulation for each row.
    for (samples, columns) in [(1, 98), (1, 1152), (7, 98)] {
        let mut case = in_samples(Case::usual(kind, F32, 7, columns), samples);
        case.options.batch_invariant = true;
        case.excerpts.extend((samples == 1).then_some(6..7));
        let group = format!("option/batch-invariant-samples-{samples}");
        table.add(Size::Medium, &group, case);
    }
    let mut case = in_samples(Case::usual(kind, F32, 300, 24), 150);
    (case.options.batch_invariant, case.options.sm_margin) = (true, 1);
    table.add(Size::Medium, "option/more-samples-than-blocks", case);
    if !Case::new(kind, F32, 1, 1).has("dy") {
        table.add_hard_for("modulation-of-each-token", &[Bf16], 2, |dtype, columns| {
            in_samples(Case::usual(kind, dtype, 2, columns), 2)
                .holding("x", [-1.0, 1.0])
                .holding("scale", [[0.0], [1.0]])
                .holding("shift", 0.0)
                .giving_exactly("y", [[-1.0, 1.0], [-2.0, 2.0]])
        });
    }
}
