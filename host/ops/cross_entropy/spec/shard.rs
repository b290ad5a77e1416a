//! Cross-entropy on a shard of the classes: the reference, and the cases.

use super::{Defining, definition, is_backward, targets};
use crate::{
    ClassShard, DType, Reduction,
    raw::{CrossEntropy, CrossEntropyBackward},
    spec::{
        Case, Expected, FLOATS, Inputs, Kind, Table, Values,
        reference::{Approx, Sum, round},
    },
};

pub fn of(case: &Case) -> Option<ClassShard> {
    match is_backward(case) {
        true => case.settings::<CrossEntropyBackward>().shard,
        false => case.settings::<CrossEntropy>().shard,
    }
}

struct Row {
    index: usize,
    /// After the softcap, and its slope there.
    logits: Vec<Approx>,
    slopes: Vec<Approx>,
    /// The target's column, if it lies in the shard. Or else what a row that has no class gives.
    column: Result<Option<usize>, f64>,
}

impl Row {
    fn others(&self, peak: Approx) -> Approx {
        let others = (0..self.logits.len()).filter(|&at| self.column != Ok(Some(at)));
        Sum::of(others.map(|at| (self.logits[at] - peak).exp()))
    }
}

fn rows(case: &Case, inputs: &Inputs, shard: ClassShard) -> Vec<Row> {
    let (options, targets) = (definition(case, inputs).options, targets(inputs));
    let row = |(index, logits): (usize, &[f64])| {
        let capped = |&logit| Approx::softcapped(logit, options.softcap);
        let (logits, slopes) = logits.iter().map(capped).unzip();
        let column = match usize::try_from(targets[index]) {
            _ if targets[index] == options.ignore_index => Err(0.0),
            Ok(class) if class < shard.classes => {
                Ok((class.checked_sub(shard.first)).filter(|&at| at < case.columns))
            }
            _ => Err(f64::NAN),
        };
        Row {
            index,
            logits,
            slopes,
            column,
        }
    };
    inputs.rows_of("logits").map(row).collect()
}

pub fn expect(case: &Case, inputs: &Inputs, shard: ClassShard) -> Expected {
    let (options, mut expected) = (definition(case, inputs).options, Expected::default());
    let weight = |at: usize| inputs.get("class_weights").map_or(1.0, |all| all[at]);
    let smoothing = Approx::exact(options.label_smoothing.into());
    let on_each = smoothing / shard.classes as f64;
    let rows = rows(case, inputs, shard);
    for row in &rows {
        let given = |role, usual| {
            let values = inputs.get(role);
            Approx::exact(values.map_or(usual, |all| all[row.index % all.len()]))
        };
        let column = match row.column {
            Ok(column) => column,
            Err(value) => {
                expected.add("gradient", vec![value; case.columns]);
                expected.add("target_logit", [value]);
                for role in ["lse", "others", "loss", "target_weight"] {
                    expected.add(role, [0.0]);
                }
                continue;
            }
        };
        if !is_backward(case) {
            let larger = |one: Approx, it: &Approx| if it.value > one.value { *it } else { one };
            let peak = (row.logits.iter()).fold(Approx::exact(f32::MIN.into()), larger);
            let below = (0..case.columns).map(|at| (peak - row.logits[at]) * weight(at));
            let smoothed = (smoothing.value > 0.0).then(|| Sum::of(below) * on_each);
            expected.add("lse", [peak]);
            expected.add("others", [row.others(peak)]);
            expected.add("loss", [smoothed.unwrap_or_default()]);
            let target_logit = column.map(|at| row.logits[at]);
            expected.add("target_logit", [target_logit.unwrap_or_default()]);
            expected.add("target_weight", [column.map_or(0.0, weight)]);
            continue;
        }
        let peak = given("lse", 0.0);
        let sum = (given("target_logit", 0.0) - peak).exp() + given("others", 0.0);
        let on_target = (Approx::exact(1.0) - smoothing) * given("target_weight", 1.0);
        let on_lse = on_target
            + on_each * given("class_weight_sum", shard.classes as f64)
            + (peak + sum.ln()) * f64::from(2.0 * options.z_loss);
        let gradient = (0..case.columns).map(|at| {
            let slope = (row.logits[at] - peak).exp() / sum * on_lse - on_each * weight(at);
            let slope = slope - on_target * f64::from(column == Some(at));
            slope * row.slopes[at] * given("upstream", 1.0)
        });
        expected.add("gradient", gradient);
    }
    let is_bad = rows.iter().any(|row| row.column.is_err_and(f64::is_nan));
    expected.add("bad_target", [f64::from(is_bad)]);
    expected
}

/// For a backward that has its `lse`. The other shards add half as much again to each sum.
pub fn derive_inputs(case: &Case, inputs: &mut Inputs, shard: ClassShard) {
    let (mut others, mut target_logits) = (Vec::new(), Vec::new());
    for (row, &peak) in rows(case, inputs, shard).iter().zip(&inputs.values["lse"]) {
        let column = row.column.ok().flatten();
        let target_logit = column.map_or(peak - 1.0, |at| row.logits[at].value);
        others.push(round(DType::F32, row.others(peak.into()).value + 0.5));
        target_logits.push(round(DType::F32, target_logit));
    }
    inputs.values.insert("others", others);
    inputs.values.insert("target_logit", target_logits);
}

/// The middle one of three shards, with a target on each side of its two ends, and two that are no class.
pub fn in_the_middle(columns: usize) -> (ClassShard, Values) {
    let (first, classes) = (columns + 3, 3 * columns);
    let end = (first + columns) as f64;
    let targets = [-1.0, 0.0].map(|step| [first as f64 + step, end + step]);
    let targets = [targets.as_flattened(), &[-100.0, classes as f64]].concat();
    let shard = ClassShard { first, classes };
    (shard, Values::new(move |row, _| targets[row]))
}

fn sharded(kind: Kind, dtype: DType, columns: usize) -> Case {
    let (shard, targets) = in_the_middle(columns);
    let case = Case::new(kind, dtype, 6, columns)
        .with(&["lse", "others", "target_logit"])
        .holding("targets", targets)
        .defining(|loss| loss.reduction = Reduction::None);
    match is_backward(&case) {
        true => (case.per_row("upstream"))
            .setting(|it: &mut CrossEntropyBackward| it.shard = Some(shard)),
        false => (case.with(&["target_weight", "bad_target"]))
            .setting(|it: &mut CrossEntropy| it.shard = Some(shard)),
    }
}

pub fn cases(table: &mut Table, kind: Kind) {
    let plain = |dtype, columns| sharded(kind, dtype, columns);
    table.add_across("option/shard", &FLOATS, &[4, 75, 1032, 32_064], plain);
    table.add_aligned_and_ragged("option/shard-full", |dtype, columns| {
        let case = kind.with_every_term(plain(dtype, columns));
        match is_backward(&case) {
            true => case.with(&["class_weights", "target_weight", "class_weight_sum"]),
            false => case.with(&["class_weights"]),
        }
    });
    table.add_aligned_and_ragged("option/shard-smoothed", |dtype, columns| {
        plain(dtype, columns).defining(|loss| loss.label_smoothing = 0.1)
    });
    if !is_backward(&plain(DType::F32, 4)) {
        table.add_aligned_and_ragged("hard/masked-shard", |dtype, columns| {
            (plain(dtype, columns).holding("logits", f64::NEG_INFINITY))
                .giving_exactly("others", 0.0)
        });
    }
}
