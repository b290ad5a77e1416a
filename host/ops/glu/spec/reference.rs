//! The activations, each as its value and its slope.

use crate::{Activation, spec::reference::Approx};
use std::f64::consts::{PI, SQRT_2};

pub fn silu(x: f64) -> [Approx; 2] {
    times_sigmoid(x, Approx::exact(1.0), Approx::exact(1.0))
}

/// The factor from the gate, and that from `up`.
pub fn factors(activation: Activation, gate: f64, up: f64) -> [[Approx; 2]; 2] {
    let constant = |value| Approx::computed(value, 0.0, 1.0);
    let of_gate = match activation {
        Activation::Silu => silu(gate),
        Activation::Gelu => gelu(gate),
        Activation::GeluTanh => {
            let linear = constant((8.0 / PI).sqrt());
            let with_square = |cubic| (constant(cubic) * gate * gate + 1.0) * linear;
            times_sigmoid(gate, with_square(0.044715), with_square(3.0 * 0.044715))
        }
        Activation::Clamped { limit } => {
            let (limit, steepness) = (f64::from(limit), constant(1.702));
            let [value, slope] = times_sigmoid(gate.clamp(f64::MIN, limit), steepness, steepness);
            let of_up = [
                Approx::exact(up.clamp(-limit, limit)) + 1.0,
                f64::from(up.abs() <= limit).into(),
            ];
            return [[value, slope * f64::from(gate <= limit)], of_up];
        }
    };
    [of_gate, [up.into(), 1.0.into()]]
}

/// `x * sigmoid(x * factor)`, where `x * factor` has the slope `steepness`.
fn times_sigmoid(x: f64, factor: Approx, steepness: Approx) -> [Approx; 2] {
    // One more step, for the change of base that a GPU's exponential needs.
    let sigmoid = Approx::exact(1.0) / ((factor * x * -1.0).exp() + 1.0);
    let value = sigmoid * x;
    [
        value,
        value * (Approx::exact(1.0) - sigmoid) * steepness + sigmoid,
    ]
}

fn gelu(x: f64) -> [Approx; 2] {
    // The error of the exponent becomes a relative one.
    let of_exponent = |value| Approx::computed(value, 0.0, 8.0 + 2.0 * x * x);
    let tail = of_exponent(libm::erfc(x.abs() / SQRT_2) / 2.0);
    let below = if x < 0.0 {
        tail
    } else {
        Approx::exact(1.0) - tail
    };
    let density = of_exponent((-x * x / 2.0).exp() / (2.0 * PI).sqrt());
    [below * x, density * x + below]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ops::glu::spec::ACTIVATIONS, spec::reference::slopes::*};

    #[test]
    fn the_slopes_are_those_of_the_values() {
        for activation in ACTIVATIONS {
            for at in [[-3.0, 1.0], [-0.5, -2.5], [0.75, 0.25], [2.5, 2.0]] {
                let product = |at: &[f64]| {
                    let [[gate, _], [up, _]] = factors(activation, at[0], at[1]);
                    gate.value * up.value
                };
                let [gate, up] = factors(activation, at[0], at[1]);
                let formula = [gate[1] * up[0], gate[0] * up[1]];
                assert!(
                    agree(&formula, &slopes(&at, product)),
                    "{activation:?} {at:?}"
                );
            }
        }
    }
}
