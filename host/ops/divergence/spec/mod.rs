//! The divergences' reference, cases and benchmarks.

mod cases;
pub(crate) mod reference;

use super::{raw::Divergence, settings::DivergenceOptions};
use crate::spec::{
    Call, Case, Dice, Expected, Inputs, Kind, Role, Roles, Spec, Table,
    benchmark::{Benchmark, Calls, Setting},
    reference::Approx,
};

pub static KINDS: &[Kind] = &[KIND];

const KIND: Kind = &Divergences;

static BENCHMARKS: [Benchmark; 3] = [
    Benchmark::forward("kl", &["divergence"], |it| timed(it, 0.0)),
    Benchmark::forward("reverse_kl", &["divergence"], |it| timed(it, 1.0)),
    Benchmark::forward("jsd", &["divergence"], |it| timed(it, 0.5)),
];

fn timed(setting: &Setting, beta: f32) -> Calls {
    Calls::of(with_beta(setting.usual(KIND), beta))
}

struct Divergences;

impl Spec for Divergences {
    fn name(&self) -> &'static str {
        "divergence"
    }

    fn blank(&self) -> Call {
        Box::new(Divergence::new(
            Case::PLACEHOLDER,
            Case::PLACEHOLDER,
            Case::ARRAY,
        ))
    }

    fn expect(&self, case: &Case, inputs: &Inputs) -> Expected {
        let (options, mut expected) = (
            case.settings::<Divergence>().definition,
            Expected::default(),
        );
        for ((row, student), (_, teacher)) in
            inputs.rows_of("student").zip(inputs.rows_of("teacher"))
        {
            let given = |role| inputs.get(role).map_or(1.0, |all| all[row % all.len()]);
            if given("mask") == 0.0 {
                expected.add("divergence", [0.0]);
                expected.add("gradient", vec![0.0; student.len()]);
                continue;
            }
            let (divergence, gradient) = reference::divergence(options, student, teacher);
            let scale = Approx::exact(given("upstream")) / given("divisor");
            expected.add("divergence", [divergence]);
            expected.add("gradient", gradient.into_iter().map(|it| it * scale));
        }
        expected
    }

    fn roles(&self) -> Roles {
        Roles {
            usual: &["gradient"],
            unusual: &["mask", "upstream", "divisor"],
            ..Roles::default()
        }
    }

    fn draw(&self, role: Role, _: &mut Dice) -> Option<(f64, f64)> {
        (role == "divisor").then_some((4.0, 2.0))
    }

    fn cases(&'static self, table: &mut Table) {
        cases::add(table, self);
    }

    fn randomise(&self, mut case: Case, dice: &mut Dice, is_plain: bool) -> Case {
        if !case.has("gradient") {
            case = case.without("upstream").without("divisor");
        } else if case.has("upstream") && dice.one_in(2) {
            case = case.per_row("upstream");
        }
        let caps = [None, Some(2.0), Some(100.0)];
        let options = DivergenceOptions {
            beta: dice.pick(&[0.0, 1.0, 0.5, 0.1]),
            temperature: dice.pick(&[1.0, 0.3, 2.5]),
            student_softcap: dice.pick(&caps).filter(|_| !is_plain),
            teacher_softcap: dice.pick(&caps).filter(|_| !is_plain),
        };
        case.setting(|it: &mut Divergence| it.definition = options)
    }

    fn with_every_term(&self, case: Case) -> Case {
        case.setting(|it: &mut Divergence| {
            it.definition = DivergenceOptions {
                beta: 0.3,
                temperature: 0.7,
                student_softcap: Some(5.0),
                teacher_softcap: Some(8.0),
            }
        })
    }

    fn benchmarks(&self) -> &'static [Benchmark] {
        &BENCHMARKS
    }
}

fn with_beta(case: Case, beta: f32) -> Case {
    case.setting(|it: &mut Divergence| it.definition.beta = beta)
}
