//! The heads' reference: that of the row operation, between products.

mod cases;
mod divergence;

use super::raw::{LinearCrossEntropy, LinearLogProbs, LinearLogProbsBackward};
use crate::{
    DType::{Bf16, F16, F32},
    HeadOptions, ProbabilityOptions,
    ops::{cross_entropy::spec::LossDefinition, log_probs::spec::Row},
    spec::{
        Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table,
        reference::{Approx, Dense, round},
    },
};

pub static KINDS: &[Kind] = &[
    &Head::Loss,
    &Head::Forward,
    &Head::Backward,
    divergence::KIND,
];

const USUAL_DEPTH: usize = 72;
const SAVED: [Role; 4] = ["log_prob", "entropy", "peak", "log_sum"];

/// The relative error of a rounding to bf16.
const ROUNDING: f64 = 1.0 / 256.0;

/// An epilogue's exponent is offset by 32, and that sum is rounded.
const EXPONENT_ERROR: f64 = 32.0 * f32::EPSILON as f64;

/// The last two are those of the log-probabilities.
#[derive(Clone, Copy, PartialEq)]
enum Head {
    Loss,
    Forward,
    Backward,
}

impl Spec for Head {
    fn name(&self) -> &'static str {
        match self {
            Self::Loss => "linear-ce",
            Self::Forward => "linear-log-probs-fwd",
            Self::Backward => "linear-log-probs-bwd",
        }
    }

    fn is_by_rows(&self) -> bool {
        false
    }

    fn needs_hopper(&self) -> bool {
        *self != Self::Loss
    }

    fn blank(&self) -> Call {
        let (matrix, it) = (Case::PLACEHOLDER, Case::ARRAY);
        match self {
            Self::Loss => Box::new(LinearCrossEntropy::new(matrix, matrix, it, it)),
            Self::Forward => Box::new(LinearLogProbs::new(matrix, matrix, it, it)),
            Self::Backward => Box::new(LinearLogProbsBackward::new(
                matrix, matrix, it, it, it, it, it,
            )),
        }
    }

    fn roles(&self) -> Roles {
        let (usual, unusual): (&[_], &[_]) = match self {
            Self::Loss => (
                &["dinput", "dweight", "bad_target"],
                &["bias", "dbias", "class_weights", "upstream"],
            ),
            Self::Forward => (
                &["entropy", "is_top1", "peak", "log_sum", "bad_target"],
                &["bias"],
            ),
            Self::Backward => (
                &["dlog_prob", "dinput", "dweight"],
                &["bias", "dbias", "dentropy"],
            ),
        };
        Roles {
            usual,
            unusual,
            needed: &[],
        }
    }

    fn size_of(&self, case: &Case, role: Role) -> (usize, usize) {
        match role {
            "input" => (case.rows, USUAL_DEPTH),
            "dinput" => (case.rows, case.shape("input").columns),
            _ => (case.columns, case.shape("input").columns),
        }
    }

    fn draw(&self, role: Role, dice: &mut Dice) -> Option<(f64, f64)> {
        match role {
            "input" => Some((0.0, dice.between(0.5, 2.0))),
            "weight" => Some((0.0, 0.5)),
            "class_weights" => Some((1.0, 0.75)),
            _ => None,
        }
    }

    fn derive_inputs(&self, case: &Case, inputs: &mut Inputs) {
        if *self == Self::Backward {
            let forward = self.log_probs(case, inputs, false).0;
            for role in SAVED {
                let values = forward.get(role).iter().map(|it| round(F32, it.value));
                inputs.values.insert(role, values.collect());
            }
        }
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let (mut expected, gradient) = match self {
            Self::Loss => self.loss(case, inputs),
            _ => self.log_probs(case, inputs, *self == Self::Backward),
        };
        let (targets, (_, definition)) = (&inputs.values["targets"], self.settings(case));
        let counts = |row: &usize| targets[*row] != definition.ignore_index as f64;
        let counted = Vec::from_iter((0..case.rows).filter(counts));
        let is_bad = |&row: &usize| !(0.0..case.columns as f64).contains(&targets[row]);
        expected.add("bad_target", [f64::from(counted.iter().any(is_bad))]);
        if *self != Self::Forward {
            let size = [case.rows, case.columns];
            let gradient = Dense {
                size,
                values: gradient,
            };
            let is_factored = *self == Self::Loss && self.has_epilogue(case);
            let head = (self.settings(case).0, is_factored);
            expect_gradients(&mut expected, (case, inputs), head, gradient, &counted);
        }
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }
}

impl Head {
    /// Of a loss's definition, only the ignored index.
    fn settings(self, case: &Case) -> (HeadOptions, ProbabilityOptions) {
        match self {
            Self::Loss => {
                let it = case.settings::<LinearCrossEntropy>();
                let ignore_index = it.loss_options.ignore_index;
                (
                    it.head,
                    ProbabilityOptions {
                        ignore_index,
                        ..Default::default()
                    },
                )
            }
            Self::Forward => {
                let it = case.settings::<LinearLogProbs>();
                (it.head, it.definition)
            }
            Self::Backward => {
                let it = case.settings::<LinearLogProbsBackward>();
                (it.head, it.definition)
            }
        }
    }

    /// Otherwise the logits are stored, and so rounded.
    fn has_epilogue(self, case: &Case) -> bool {
        self != Self::Loss || {
            let options = case.settings::<LinearCrossEntropy>().loss_options;
            let is_tame = options.label_smoothing == 0.0 && options.softcap <= Some(64.0);
            case.is_on_hopper && case.dtype == Bf16 && is_tame
        }
    }

    fn logits(self, case: &Case, inputs: &Inputs) -> Dense {
        let [input, weight] = ["input", "weight"].map(|role| inputs.matrix(case, role));
        let scale = f64::from(self.settings(case).0.logit_scale);
        let logits = input
            .times(&weight, inputs.get("bias"))
            .map(|it| it * scale);
        match self.has_epilogue(case) {
            true => logits.map(|it| it.loosened(0.0, EXPONENT_ERROR)),
            false => logits.rounded_to(case.dtype),
        }
    }

    /// With the gradient of the logits.
    fn loss(self, case: &Case, inputs: &Inputs) -> (Expected, Vec<Approx>) {
        let definition = LossDefinition {
            options: case.settings::<LinearCrossEntropy>().loss_options,
            classes: case.columns,
            class_weights: inputs.get("class_weights"),
        };
        let targets = Vec::from_iter(inputs.values["targets"].iter().map(|&it| it as i64));
        let divisor = inputs.get("divisor").map_or(1.0, |it| it[0]);
        let denominator = definition.denominator(&targets) * divisor;
        let (logits, mut losses, mut gradient) = (self.logits(case, inputs), vec![], vec![]);
        for (row, &target) in targets.iter().enumerate() {
            let upstream = inputs.get("upstream").map_or(1.0, |it| it[row % it.len()]);
            let row = definition.row(logits.row(row), target, upstream, denominator);
            losses.push(row.loss / divisor);
            gradient.extend(row.gradient);
        }
        let mut expected = Expected::default();
        expected.add("loss", definition.reduce(&losses, &targets));
        (expected, gradient)
    }

    fn log_probs(
        self,
        case: &Case,
        inputs: &Inputs,
        has_gradient: bool,
    ) -> (Expected, Vec<Approx>) {
        let (logits, (_, definition)) = (self.logits(case, inputs), self.settings(case));
        let (mut expected, mut gradient) = (Expected::default(), vec![]);
        for (at, &target) in inputs.values["targets"].iter().enumerate() {
            let row = Row::new(definition, None, logits.row(at), target);
            let mut saved = row.forward();
            if target == definition.ignore_index as f64 || saved[0].value.is_nan() {
                saved = [saved[0]; 4];
            }
            expected.add("is_top1", [f64::from(row.is_top1(saved[0]))]);
            for (role, value) in SAVED.into_iter().zip(saved) {
                expected.add(role, [value]);
            }
            if has_gradient {
                let given = |role| inputs.get(role).map_or(0.0, |it| it[at]);
                gradient
                    .extend(row.backward(SAVED.map(given), ["dlog_prob", "dentropy"].map(given)));
            }
        }
        (expected, gradient)
    }
}

/// From the gradient of the logits. The input of a row that is not `counted` may hold anything.
fn expect_gradients(
    expected: &mut Expected,
    (case, inputs): (&Case, &Inputs),
    (head, is_factored): (HeadOptions, bool),
    gradient: Dense,
    counted: &[usize],
) {
    let gradient = gradient.map(|it| it * f64::from(head.logit_scale));
    // A loss's term is rounded before it meets its factor, which also makes up for the rounding of
    // the target's. For the parameters, that factor is rounded together with the input.
    let after = |roundings| match is_factored {
        true => gradient.map(|it| it.loosened((1.0 + ROUNDING).powi(roundings) - 1.0, 0.0)),
        false => gradient.rounded_to(case.dtype),
    };
    let weight = inputs.matrix(case, "weight").transposed();
    expected.add("dinput", after(2).times(&weight, None).values);

    let by_class = after(3).picked(counted).transposed();
    let ones = Dense::from_fn([1, counted.len()], |_, _| 1.0);
    expected.add("dbias", by_class.times(&ones, None).values);
    // Between two chunks the remainder is rounded, and in f16 it may be subnormal.
    let joints = (counted.len() / head.chunk_rows.unwrap_or(2048)) as f64;
    let underflow = if case.dtype == F16 {
        0.5f64.powi(25)
    } else {
        0.0
    };
    let by_class = by_class.map(|it| it.loosened(joints * ROUNDING * ROUNDING, 0.0));
    let input = inputs.matrix(case, "input").picked(counted).transposed();
    let dweight = by_class.times(&input, None);
    expected.add(
        "dweight",
        dweight
            .map(|it| it.loosened(0.0, joints * underflow))
            .values,
    );
}
