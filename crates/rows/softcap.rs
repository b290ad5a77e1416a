//! The softcap of logits: `cap * tanh(logit / cap)`.

use crate::{Float, Precision, Specialiser, Vector, softmax::exp};
use core::{
    array,
    f32::consts::{LN_2, LOG2_E},
};
use rowfuse_device::{hint, math};

/// Up to here, the quick formulas are within 5e-5 of the true logit.
const LARGEST_QUICK_CAP: f32 = 64.0;
/// Under this cap, the polynomial's coefficients could overflow.
const LEAST_NEAR_CAP: f32 = 0.01;
/// `tanh(x) / x` as a polynomial of x², for x up to 1. It leaves tanh an error of 3.3e-7.
const NEAR: [f32; 6] = [
    -0.002_983_052_4,
    0.016_532_748,
    -0.051_425_3,
    0.132_756_14,
    -0.333_286_7,
    1.0,
];

/// How a cap is computed. The GPU's own tanh has only 11 good bits, and the cap multiplies its error.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Capping {
    None,
    /// From an exponential or a polynomial, whose absolute errors are far below the step of a 16-bit logit.
    Quick,
    /// With a series near 0, where that formula cancels.
    Exact,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Softcap {
    capping: Capping,
    cap: f32,
    inverse: f32,
    /// `NEAR` to base 2 and for a logit's own square, and the largest such square.
    near: [f32; 6],
    largest_near: f32,
}

/// The compiler drops the fields that are not used.
#[derive(Clone, Copy)]
pub struct Terms<T> {
    pub capped: Vector<T>,
    /// `exp(capped - base)`.
    pub terms: Vector<T>,
    /// Those times the cap's slope, and a gain.
    pub sloped: Vector<T>,
}

impl Softcap {
    #[inline]
    pub fn new(cap: Option<f32>, precision: Precision) -> Self {
        let capping = match cap {
            None => Capping::None,
            Some(..=LARGEST_QUICK_CAP) if precision != Precision::F32 => Capping::Quick,
            Some(_) => Capping::Exact,
        };
        let cap = cap.unwrap_or(1.0);
        Self {
            capping,
            cap,
            inverse: 1.0 / cap,
            near: array::from_fn(|at| {
                (at + 1..NEAR.len()).fold(NEAR[at] * LOG2_E, |it, _| it / (cap * cap))
            }),
            largest_near: if cap < LEAST_NEAR_CAP {
                -1.0
            } else {
                cap * cap
            },
        }
    }

    pub fn is_present(self) -> bool {
        self.capping != Capping::None
    }

    fn is_quick(self) -> bool {
        self.capping == Capping::Quick
    }

    pub fn apply<T: Float>(self, logits: Vector<T>) -> Vector<T> {
        let capped = |reciprocal| self.capped(reciprocal);
        let far = |logit| capped(math::reciprocal(math::exp2(self.power(logit)) + 1.0));
        match self.capping {
            Capping::None => logits,
            Capping::Quick => self.reciprocals(logits).map(capped),
            Capping::Exact => logits.map(|logit| {
                let x = logit * self.inverse;
                let series = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
                let (near, far) = (logit * math::polynomial(series, x * x), far(logit));
                if x.abs() < 0.3 { near } else { far }
            }),
        }
    }

    /// tanh is `1 - 2 / (exp2(power) + 1)`.
    fn capped(self, reciprocal: f32) -> f32 {
        math::fma(-2.0 * self.cap, reciprocal, self.cap)
    }

    fn power(self, logit: f32) -> f32 {
        logit * (2.0 * LOG2_E * self.inverse)
    }

    /// `1 / (exp2(power) + 1)`. A GPU has few units for reciprocals, so two lanes share that of their product.
    fn reciprocals<T: Float>(self, logits: Vector<T>) -> Vector<T> {
        let sums = logits.map(|logit| math::exp2(math::min_or_nan(self.power(logit), 60.0)) + 1.0);
        let shared = |lane: usize| math::reciprocal(sums.lane(lane & !1) * sums.lane(lane | 1));
        Vector::from_fn(|lane| shared(lane) * sums.lane(lane ^ 1))
    }

    /// What a softmax that is relative to `base` makes of the logits.
    #[inline(always)]
    pub fn terms<T: Float>(self, logits: Vector<T>, base: f32, gain: f32) -> Terms<T> {
        if !self.is_quick() {
            let capped = self.apply(logits);
            let terms = (capped - base).map(exp);
            return Terms {
                capped,
                terms,
                sloped: self.backward(capped, terms) * gain,
            };
        }
        // Most logits are within the cap, and there tanh needs none of the units for special functions.
        let squares = logits * logits;
        if squares.max() <= self.largest_near {
            let factors = squares.map(|square| math::polynomial(self.near, square));
            let (powers, unit) = (logits * factors, LN_2 * self.inverse);
            let terms = logits
                .mul_add(factors, Vector::splat(-base * LOG2_E))
                .map(math::exp2);
            return Terms {
                capped: powers * LN_2,
                terms,
                sloped: terms * powers.map(|it| math::fma(it * it, -unit * unit * gain, gain)),
            };
        }
        hint::rarely();
        let (reciprocals, scale) = (self.reciprocals(logits), self.cap * LOG2_E);
        let level = math::fma(-base, LOG2_E, scale);
        let terms = reciprocals.map(|it| math::exp2(math::fma(-2.0 * scale, it, level)));
        // A slope is `4 r (1 - r)` of the reciprocal.
        let sloped = terms * reciprocals.map(|it| 4.0 * gain * math::fma(-it, it, it));
        let capped = reciprocals.map(|it| self.capped(it));
        Terms {
            capped,
            terms,
            sloped,
        }
    }

    /// For one logit of type `T`. Unlike a lane's, its last bits do not depend on a neighbour.
    pub fn apply_to<T: Float>(self, logit: f32) -> f32 {
        self.apply(Vector::<T>::splat(logit)).lane(0)
    }

    /// The gradient of the logits, from that of the `capped` ones.
    pub fn backward<T: Float>(self, capped: Vector<T>, gradient: Vector<T>) -> Vector<T> {
        match self.capping {
            Capping::None => gradient,
            _ => gradient * (capped * self.inverse).map(|tanh| math::fma(-tanh, tanh, 1.0)),
        }
    }
}

impl Specialiser {
    /// The entry takes a cap to be computed in this way, if one is given.
    #[inline(always)]
    pub fn capping(&mut self, softcap: &mut Softcap, capping: Option<Capping>) {
        self.fix_some(&mut softcap.capping, capping);
    }
}
