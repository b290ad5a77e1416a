//! The functions that gates apply, each with its slope.

use core::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use rowfuse_device::math::{exp2, fma, min_or_nan, polynomial, reciprocal};
use rowfuse_rows::{Float, Vector};

/// The compiler drops the slope where it is not used.
#[derive(Clone, Copy)]
pub struct Activated<T> {
    pub value: Vector<T>,
    pub slope: Vector<T>,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    /// gpt-oss's, which also clamps `up` and adds 1 to it.
    Clamped,
}

impl Activation {
    /// The gradients of the gate and of up, from that of their product, and that product.
    #[inline(always)]
    pub(crate) fn gradients<T: Float>(
        self,
        limit: f32,
        [gate, up, dy]: [Vector<T>; 3],
    ) -> [Vector<T>; 3] {
        let [gate, up] = self.factors(limit, [gate, up]);
        [
            dy * up.value * gate.slope,
            dy * gate.value * up.slope,
            gate.value * up.value,
        ]
    }

    /// The two things that a gated unit multiplies.
    #[inline(always)]
    pub(crate) fn factors<T: Float>(
        self,
        limit: f32,
        [gate, up]: [Vector<T>; 2],
    ) -> [Activated<T>; 2] {
        let as_it_is = Activated {
            value: up,
            slope: Vector::splat(1.0),
        };
        match self {
            Self::Silu => [silu(gate), as_it_is],
            Self::Gelu => [gelu(gate), as_it_is],
            Self::GeluTanh => [gelu_tanh(gate), as_it_is],
            Self::Clamped => clamped(gate, up, limit),
        }
    }
}

#[inline(always)]
fn clamped<T: Float>(gate: Vector<T>, up: Vector<T>, limit: f32) -> [Activated<T>; 2] {
    let Activated { value, slope } = swish(gate.map(|it| min_or_nan(it, limit)), 1.702);
    let slope = slope.zip(gate, |slope, gate| if gate > limit { 0.0 } else { slope });
    let of_up = Activated {
        value: up.map(|it| 1.0 - min_or_nan(-min_or_nan(it, limit), limit)),
        slope: up.map(|it| if it.abs() <= limit { 1.0 } else { 0.0 }),
    };
    [Activated { value, slope }, of_up]
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn silu<T: Float>(x: Vector<T>) -> Activated<T> {
    swish(x, 1.0)
}

/// `x * sigmoid(steepness * x)`.
#[inline(always)]
pub fn swish<T: Float>(x: Vector<T>, steepness: f32) -> Activated<T> {
    let steepness = Vector::splat(steepness);
    times_sigmoid(x, steepness, steepness)
}

/// GELU's approximation: `(1 + tanh(u)) / 2` is `sigmoid(2 u)`, which keeps its digits in the tail.
#[inline(always)]
pub fn gelu_tanh<T: Float>(x: Vector<T>) -> Activated<T> {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let of_square = |cubic: f32| x.map(|x| fma(x * x, cubic * LINEAR, LINEAR));
    times_sigmoid(x, of_square(0.044715), of_square(3.0 * 0.044715))
}

/// `x * sigmoid(x * factor)`, where `x * factor` has the slope `steepness`.
#[inline(always)]
fn times_sigmoid<T: Float>(x: Vector<T>, factor: Vector<T>, steepness: Vector<T>) -> Activated<T> {
    let sigmoid = (x * (factor * -LOG2_E)).map(|power| reciprocal(1.0 + exp2(power)));
    let value = x * sigmoid;
    Activated {
        value,
        slope: (value * sigmoid.map(|it| 1.0 - it)).mul_add(steepness, sigmoid),
    }
}

/// `x` times the probability that a standard normal value is below it.
#[inline(always)]
pub fn gelu<T: Float>(x: Vector<T>) -> Activated<T> {
    let below = x.map(|x| match normal_tail(x.abs()) {
        tail if x < 0.0 => tail,
        tail => 1.0 - tail,
    });
    let density = x.map(|x| exp2(x * x * (-0.5 * LOG2_E)) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2));
    Activated {
        value: x * below,
        slope: x.mul_add(density, below),
    }
}

/// The probability of a value above `x`, by the Chebyshev fit of erfc in Numerical Recipes. Its
/// error of 1.2e-7 is relative, where that of `1 - erf` would be absolute.
#[inline(always)]
fn normal_tail(x: f32) -> f32 {
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_2,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let t = reciprocal(fma(x, 0.5 * FRAC_1_SQRT_2, 1.0));
    let power = fma(x * x, -0.5, polynomial(FIT, t));
    t * exp2(fma(power, LOG2_E, -1.0))
}
