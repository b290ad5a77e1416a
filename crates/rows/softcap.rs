//! The softcap of logits: `cap * tanh(logit / cap)`.

use crate::{Float, Precision, Specialiser, Vector};
use core::f32::consts::LOG2_E;
use rowfuse_device::math;

/// Up to here, the quick formula is within 2e-5 of the true logit.
const LARGEST_QUICK_CAP: f32 = 64.0;

/// How a cap is computed. The GPU's own tanh has only 11 good bits, and the cap multiplies its error.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Capping {
    None,
    /// From an exponential alone, whose absolute error is far below the step of a 16-bit logit.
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
        }
    }

    pub fn apply<T: Float>(self, logits: Vector<T>) -> Vector<T> {
        // tanh is 1 minus twice this.
        let lack =
            |logit: f32| math::reciprocal(math::exp2(logit * (2.0 * LOG2_E * self.inverse)) + 1.0);
        let far = |logit| math::fma(-2.0 * self.cap, lack(logit), self.cap);
        match self.capping {
            Capping::None => logits,
            Capping::Quick => logits.map(far),
            Capping::Exact => logits.map(|logit| {
                let x = logit * self.inverse;
                let series = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
                let (near, far) = (logit * math::polynomial(series, x * x), far(logit));
                if x.abs() < 0.3 { near } else { far }
            }),
        }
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
