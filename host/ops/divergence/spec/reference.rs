//! The divergences and their gradients, in f64.

use crate::{
    DivergenceOptions,
    spec::reference::{Approx, Sum},
};

const ZERO: Approx = Approx::exact(0.0);

/// One row's divergence, and its gradient along the student's logits.
pub fn divergence<T: Into<Approx> + Copy>(
    options: DivergenceOptions,
    student: &[T],
    teacher: &[T],
) -> (Approx, Vec<Approx>) {
    let (beta, temperature) = (f64::from(options.beta), f64::from(options.temperature));
    let log_q = log_softmax(student, options.student_softcap, temperature);
    let log_p = log_softmax(teacher, options.teacher_softcap, temperature);
    if log_q.iter().chain(&log_p).any(|it| it.value.is_nan()) {
        return (Approx::NAN, vec![Approx::NAN; student.len()]);
    }

    // Each class's term, and that term's slope along ln q, less any multiple of q.
    let class = |(&log_q, &log_p): (&Approx, &Approx)| match beta {
        0.0 => (kl(log_p, log_q), ZERO - log_p.exp()),
        1.0 => (kl(log_q, log_p), weighted(log_q, log_q - log_p)),
        _ => {
            let log_m = log_mixture([(log_p, beta), (log_q, 1.0 - beta)]);
            let of_student = weighted(log_q, log_q - log_m) * (1.0 - beta);
            (
                weighted(log_p, log_p - log_m) * beta + of_student,
                of_student,
            )
        }
    };
    let (terms, slopes): (Vec<_>, Vec<_>) = log_q.iter().zip(&log_p).map(class).unzip();
    let total = Sum::of(slopes.iter().copied());
    let gradient = (0..student.len()).map(|at| match total.value.is_finite() {
        true => {
            let (_, of_cap) = Approx::softcapped(student[at], options.student_softcap);
            (slopes[at] - log_q[at].exp() * total) / temperature * of_cap
        }
        false => Approx::NAN,
    });
    (Sum::of(terms), gradient.collect())
}

fn log_softmax(
    logits: &[impl Into<Approx> + Copy],
    softcap: Option<f32>,
    temperature: f64,
) -> Vec<Approx> {
    let score = |&logit| Approx::softcapped(logit, softcap).0 / temperature;
    let scores: Vec<_> = logits.iter().map(score).collect();
    let peak = scores
        .iter()
        .fold(f64::NEG_INFINITY, |peak, it| peak.max(it.value));
    let log_sum = Sum::of(scores.iter().map(|&score| (score - peak).exp())).ln();
    scores.iter().map(|&score| score - peak - log_sum).collect()
}

/// `a ln(a / b) - a + b`, from the logarithms.
fn kl(log_a: Approx, log_b: Approx) -> Approx {
    weighted(log_a, log_a - log_b) - log_a.exp() + log_b.exp()
}

/// A probability times `value`. One that is 0 in f32 gives 0, whatever the value.
fn weighted(log: Approx, value: Approx) -> Approx {
    let least = f64::from(f32::MIN_POSITIVE);
    match log.exp() {
        it if it.value < least => Approx::between(-1e3 * least, 1e3 * least),
        it => it * value,
    }
}

/// From the logarithm and the weight of each part.
fn log_mixture(mut parts: [(Approx, f64); 2]) -> Approx {
    parts.sort_by(|one, other| one.0.value.total_cmp(&other.0.value));
    let [(low, of_low), (high, of_high)] = parts;
    high + ((low - high).exp() * of_low + of_high).ln()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::reference::slopes::*;
    use proptest::{option, prelude::*, sample::select};

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn the_gradient_is_the_slope(student in row(), teacher in row(), beta in select(&[0.0, 0.3, 1.0_f32][..]), student_softcap in option::of(0.5..5.0_f32)) {
            let options = DivergenceOptions { beta, temperature: 0.7, student_softcap, teacher_softcap: None };
            let of = |student: &[f64]| divergence(options, student, &teacher);
            prop_assert!(agree(&of(&student).1, &slopes(&student, |at| of(at).0.value)));
        }
    }
}
