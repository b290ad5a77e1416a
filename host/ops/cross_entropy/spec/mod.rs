//! Cross-entropy's reference, cases and benchmark.

mod benchmark;
mod cases;
mod reference;
mod shard;

pub use {reference::LossDefinition, shard::in_the_middle};

use super::{
    raw::{CrossEntropy, CrossEntropyBackward},
    settings::{LossOptions, Reduction},
};
use crate::{
    DType,
    raw::Array,
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table, Total, Values,
        benchmark::Benchmark,
        reference::{Approx, round},
    },
};

pub static KINDS: &[Kind] = &[FORWARD, BACKWARD];

const FORWARD: Kind = &Loss { is_backward: false };
const BACKWARD: Kind = &Loss { is_backward: true };

struct Loss {
    is_backward: bool,
}

impl Spec for Loss {
    fn name(&self) -> &'static str {
        if self.is_backward { "ce-bwd" } else { "ce-fwd" }
    }

    fn blank(&self) -> Call {
        let (matrix, array) = (Case::PLACEHOLDER, Array::new(0, DType::F32, 1));
        match self.is_backward {
            true => Box::new(CrossEntropyBackward::new(matrix, array, array, matrix)),
            false => Box::new(CrossEntropy::new(matrix, array, array)),
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        if let Some(shard) = shard::of(case) {
            return shard::expect(case, inputs, shard);
        }
        let (definition, targets) = (definition(case, inputs), targets(inputs));
        let divisor = inputs.get("divisor").map(|it| Approx::exact(it[0]));
        let denominator = divisor.unwrap_or(definition.denominator(&targets));
        let expected_upstream = f64::from(
            match self.is_backward {
                true => case.settings::<CrossEntropyBackward>().held_upstream,
                false => case.settings::<CrossEntropy>().expected_upstream,
            }
            .unwrap_or(1.0),
        );
        let (mut expected, mut losses) = (Expected::default(), Vec::new());
        for (row, logits) in inputs.rows_of("logits") {
            let upstream = inputs
                .get("upstream")
                .map_or(expected_upstream, |all| all[row % all.len()]);
            let result = definition.row(logits, targets[row], upstream, denominator);
            losses.push(result.loss);
            expected.add("lse", [result.lse]);
            match inputs.row("gradient", row) {
                Some(held) if upstream == expected_upstream => {
                    expected.add("gradient", held.iter().copied())
                }
                _ => expected.add("gradient", result.gradient),
            }
        }
        let losses = definition.reduce(&losses, &targets).into_iter();
        expected.add(
            "loss",
            losses.map(|loss| divisor.map_or(loss, |divisor| loss / divisor)),
        );
        let seen = |before: &[f64]| match inputs.get("upstream") {
            Some(&[upstream]) if upstream != expected_upstream && case.rows > 0 => upstream,
            _ => before[0],
        };
        expected.add("upstream_seen", inputs.get("upstream_seen").map(seen));
        let is_excused = denominator.value == 0.0 && definition.options.empty_mean_is_zero;
        expected.add(
            "denominator",
            [if is_excused {
                Approx::exact(1.0)
            } else {
                denominator
            }],
        );
        let any_bad = targets.iter().any(|&target| definition.is_bad(target));
        let flag = |before: &[f64]| if any_bad { 1.0 } else { before[0] };
        expected.add("bad_target", inputs.get("bad_target").map(flag));
        expected
    }

    fn roles(&self) -> Roles {
        let (usual, unusual): (&[_], &[_]) = match self.is_backward {
            true => (&["upstream"], &["class_weights", "upstream_seen"]),
            false => (
                &["gradient"],
                &["class_weights", "lse", "upstream", "bad_target"],
            ),
        };
        Roles {
            needed: &[],
            usual,
            unusual,
        }
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if self.is_backward {
            let definition = definition(case, inputs);
            let lse = |(_, logits)| round(DType::F32, definition.lse(logits).value);
            let stored = inputs.rows_of("logits").map(lse).collect();
            inputs.values.insert("lse", stored);
            if let Some(shard) = shard::of(case) {
                shard::derive_inputs(case, inputs, shard);
            }
        }
    }

    fn draw(&self, role: Role, _: &mut Dice) -> Option<(f64, f64)> {
        match role {
            "class_weights" | "target_weight" => Some((1.25, 1.0)),
            "divisor" | "class_weight_sum" => Some((50.0, 40.0)),
            _ => None,
        }
    }

    fn cases(&'static self, table: &mut Table) {
        cases::options(table, self);
        shard::cases(table, self);
        // These pick their own kinds, so they are added once.
        if !self.is_backward {
            cases::hard(table);
        }
    }

    fn randomise(&self, mut case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        if is_plain {
            return case;
        }
        if case.has("upstream") {
            case = case.with(&["gradient"]);
            if dice.one_in(2) {
                case = case.per_row("upstream");
            }
        }
        case.defining(|loss| {
            loss.reduction = dice.pick(&[Reduction::None, Reduction::Sum, Reduction::Mean]);
            loss.ignore_index = dice.pick(&[-100, -100, -1, 0]);
            loss.label_smoothing = dice.pick(&[0.0, 0.0, 0.1, 0.9]);
            loss.z_loss = dice.pick(&[0.0, 0.0, 1e-4, 0.1]);
            loss.softcap = dice.pick(&[None, None, Some(2.0), Some(30.0)]);
            loss.empty_mean_is_zero = dice.one_in(2);
        })
    }

    fn with_every_term(&self, case: Case) -> Case {
        case.defining(|loss| {
            (loss.label_smoothing, loss.z_loss, loss.softcap) = (0.1, 0.01, Some(5.0))
        })
    }

    fn row_by_row(&self, case: Case) -> Case {
        case.defining(|loss| loss.reduction = Reduction::None)
    }

    /// The targets of the zeros are 0, and so are ignored.
    fn among_zeros(&self, usual: Case) -> Vec<Case> {
        // Rows as wide as a vocabulary, where the narrow ones would be 2^24.
        let classes = usual.columns * usual.columns;
        let targets = Values::new(move |row, _| (classes - 1 - row) as f64);
        let case = usual
            .set(|it| it.columns = classes)
            .holding("targets", targets);
        vec![case.defining(|loss| loss.ignore_index = 0)]
    }

    /// A mean is held against the losses of the rows, which an earlier call stored and had sampled.
    /// The reference would take seconds over all of them.
    fn total(&self, _: Role, case: &Case, inputs: &Inputs, earlier: &Inputs) -> Total {
        let sampled = self.expect(&self.row_by_row(case.clone()), inputs);
        let row_error = sampled
            .get("loss")
            .iter()
            .map(|it| it.error)
            .fold(0.0, f64::max);
        // Both calls may be off by a row's error, in opposite directions.
        let loss = |&stored: &f64| Approx::computed(stored, 2.0 * row_error, 0.0);
        let losses: Vec<_> = earlier.values["loss"].iter().map(loss).collect();
        Total::Value(definition(case, inputs).reduce(&losses, &targets(inputs))[0])
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        if self.is_backward {
            &[]
        } else {
            benchmark::ALL
        }
    }
}

/// The options that a forward and a backward share.
trait Defining {
    fn defining(self, change: impl FnOnce(&mut LossOptions)) -> Self;
}

impl Defining for Case {
    fn defining(self, change: impl FnOnce(&mut LossOptions)) -> Self {
        match is_backward(&self) {
            true => self.setting(|it: &mut CrossEntropyBackward| change(&mut it.loss_options)),
            false => self.setting(|it: &mut CrossEntropy| change(&mut it.loss_options)),
        }
    }
}

fn is_backward(case: &Case) -> bool {
    case.kind.name() == BACKWARD.name()
}

fn definition<'a>(case: &Case, inputs: &'a Inputs) -> LossDefinition<'a> {
    LossDefinition {
        options: match is_backward(case) {
            true => case.settings::<CrossEntropyBackward>().loss_options,
            false => case.settings::<CrossEntropy>().loss_options,
        },
        classes: case.columns,
        class_weights: inputs.get("class_weights"),
    }
}

fn targets(inputs: &Inputs) -> Vec<i64> {
    inputs.values["targets"]
        .iter()
        .map(|&it| it as i64)
        .collect()
}
