//! The softcap of logits: `cap * tanh(logit / cap)`.

use crate::{Float, Precision, Specialiser, Vector, softmax::exp};
use core::f32::consts::{LN_2, LOG2_E};
use rowfuse_device::{hint, math, warp};

/// Up to here, the quick formulas are within 5e-5 of the true logit.
const LARGEST_QUICK_CAP: f32 = 64.0;
/// Under this cap, the coefficients of the near formula could overflow.
const LEAST_NEAR_CAP: f32 = 0.01;
/// Up to this x, `tanh(x) / x` is `a + b u + c / u`, where u is `x² + POLE`. That leaves tanh an error of 1.6e-7.
const NEAR: f32 = 1.1;
const POLE: f32 = 2.47445;
const NEAR_COEFFICIENTS: [f32; 3] = [0.192_785_28, -0.003_548_723_8, 2.019_138];

/// How a cap is computed. The GPU's own tanh has only 11 good bits, and the cap multiplies its error.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Capping {
    None,
    /// From an exponential or a rational function, whose absolute errors are far below the step of a 16-bit logit.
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
    /// The near formula to base 2 and for a logit itself, and its largest u.
    pole: f32,
    near: [f32; 3],
    largest_near: f32,
    /// Whether the entry has passes of their own for logits that are all near.
    has_near_passes: bool,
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

/// A factor of [`Terms::sloped`], made ready for one base. The default is 0.
#[derive(Clone, Copy, Default)]
pub struct Gain {
    value: f32,
    /// Its product with the slope is this quadratic of a near logit's power relative to `centre`.
    near: [f32; 3],
    centre: f32,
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
        let ([a, b, c], square) = (NEAR_COEFFICIENTS.map(|it| it * LOG2_E), cap * cap);
        Self {
            capping,
            cap,
            inverse: 1.0 / cap,
            pole: POLE * square,
            near: [a, b / square, c * square],
            largest_near: if cap < LEAST_NEAR_CAP {
                -1.0
            } else {
                (NEAR * NEAR + POLE) * square
            },
            has_near_passes: false,
        }
    }

    pub fn is_present(self) -> bool {
        self.capping != Capping::None
    }

    fn is_quick(self) -> bool {
        self.capping == Capping::Quick
    }

    /// Whether it is worth asking [`Self::are_near`].
    pub fn has_near_passes(self) -> bool {
        self.has_near_passes
    }

    /// Whether no logit of the warp needs the far formula. Each thread brings its largest magnitude.
    pub fn are_near(self, magnitude: f32) -> bool {
        warp::warp_vote_all(math::fma(magnitude, magnitude, self.pole) <= self.largest_near)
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

    /// For [`Self::terms`] with the same `base`.
    pub fn gain(self, value: f32, base: f32) -> Gain {
        // The quadratic would cancel around a base beyond the cap.
        let (centre, unit) = (base.min(self.cap), LN_2 * self.inverse);
        let (factor, tanh) = (value * exp(centre - base), centre * self.inverse);
        let slope = [
            -unit * unit,
            -2.0 * tanh * unit,
            math::fma(-tanh, tanh, 1.0),
        ];
        // The compiler would otherwise work them out again for each span.
        let near = slope.map(|it| f32::from_bits(hint::unhoisted((it * factor).to_bits())));
        Gain {
            value,
            near,
            centre,
        }
    }

    /// What a softmax that is relative to `base` makes of the logits. To know that they `are_near`
    /// spares a test, and changes no bit.
    #[inline(always)]
    pub fn terms<T: Float>(
        self,
        logits: Vector<T>,
        base: f32,
        gain: Gain,
        are_near: bool,
    ) -> Terms<T> {
        if !self.is_quick() {
            let capped = self.apply(logits);
            let terms = (capped - base).map(exp);
            return Terms {
                capped,
                terms,
                sloped: self.backward(capped, terms) * gain.value,
            };
        }
        // Most logits are within the cap, and there tanh needs one special function in place of two.
        let (squares, [a, b, c]) = (logits.mul_add(logits, Vector::splat(self.pole)), self.near);
        if are_near || squares.max() <= self.largest_near {
            let factors = squares.map(|u| math::fma(c, math::reciprocal(u), math::fma(b, u, a)));
            let powers = |base: f32| logits.mul_add(factors, Vector::splat(-base * LOG2_E));
            return Terms {
                capped: logits * factors * LN_2,
                terms: powers(base).map(math::exp2),
                sloped: powers(gain.centre)
                    .map(|it| math::exp2(it) * math::polynomial(gain.near, it)),
            };
        }
        hint::rarely();
        let (reciprocals, scale) = (self.reciprocals(logits), self.cap * LOG2_E);
        let level = math::fma(-base, LOG2_E, scale);
        let terms = reciprocals.map(|it| math::exp2(math::fma(-2.0 * scale, it, level)));
        // A slope is `4 r (1 - r)` of the reciprocal.
        let sloped = terms * reciprocals.map(|it| 4.0 * gain.value * math::fma(-it, it, it));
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
        self.ignore(
            &mut softcap.has_near_passes,
            capping == Some(Capping::Quick),
        );
    }
}
