//! Arithmetic that carries an error bound along, so that tolerances follow from the formula.

use super::round;
use rowfuse_runtime::DType;
use std::ops::{Add, AddAssign, Div, Mul, Sub};

/// The relative error of one f32 step. It is twice that of a rounding, which lets a kernel regroup
/// the formula.
const STEP: f64 = f32::EPSILON as f64;

/// A GPU's elementary functions flush what is smaller to zero.
const UNDERFLOW: f64 = f32::MIN_POSITIVE as f64;

/// A true value, and the distance from it within which a correct f32 computation ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Approx {
    pub value: f64,
    pub error: f64,
}

impl Approx {
    pub const NAN: Self = Self::exact(f64::NAN);

    /// A value that allows no error.
    #[inline]
    pub const fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    /// The result of `steps` f32 steps on operands whose own errors add `inherited`.
    #[inline]
    pub fn computed(value: f64, inherited: f64, steps: f64) -> Self {
        if !value.is_finite() {
            return Self::exact(value);
        }
        let error = inherited + steps * STEP * value.abs() + UNDERFLOW;
        Self { value, error }
    }

    /// Anything from `low` to `high`.
    pub fn between(low: f64, high: f64) -> Self {
        if low == high {
            return Self::exact(low);
        }
        let (value, error) = ((low + high) / 2.0, (high - low) / 2.0);
        Self { value, error }
    }

    /// Anything that either allows.
    pub fn or(self, other: Self) -> Self {
        let low = (self.value - self.error).min(other.value - other.error);
        Self::between(
            low,
            (self.value + self.error).max(other.value + other.error),
        )
    }

    /// With a further error, of which one part is relative.
    pub fn loosened(self, relative: f64, absolute: f64) -> Self {
        let more = relative * (self.value.abs() + self.error) + absolute;
        Self::computed(self.value, self.error + more, 0.0)
    }

    /// The least and the greatest value that a correct kernel stores as `dtype`.
    pub fn stored_range(self, dtype: DType) -> (f64, f64) {
        let stored = |error: f64| round(dtype, self.value + error);
        (stored(-self.error), stored(self.error))
    }

    /// An intermediate rounding. Near a tie it may go either way.
    pub fn rounded_to(self, dtype: DType) -> Self {
        let (low, high) = self.stored_range(dtype);
        Self::between(low, high)
    }

    pub fn rsqrt(self) -> Self {
        let value = self.value.sqrt().recip();
        let largest = (self.value - self.error).max(0.0).sqrt().recip();
        Self::computed(value, largest - value, 2.0)
    }

    pub fn exp(self) -> Self {
        let value = self.value.exp();
        Self::computed(value, (self.value + self.error).exp() - value, 2.0)
    }

    /// Near 1, the hardware's logarithm has an absolute error.
    pub fn ln(self) -> Self {
        Self::computed(self.value.ln(), self.error / self.value + 2.0 * STEP, 2.0)
    }

    /// A logit after a softcap, and the softcap's slope there.
    pub fn softcapped(logit: impl Into<Self>, cap: Option<f32>) -> (Self, Self) {
        let logit = logit.into();
        let Some(cap) = cap.map(f64::from) else {
            // One step, for the change of base that a GPU's exponential needs.
            return (
                Self::computed(logit.value, logit.error, 1.0),
                Self::exact(1.0),
            );
        };
        let tanh = (logit / cap).tanh();
        (tanh * cap, Self::exact(1.0) - tanh * tanh)
    }

    /// Made from an exponential, it has an absolute error too.
    fn tanh(self) -> Self {
        let value = self.value.tanh();
        Self::computed(value, self.error * (1.0 - value * value) + 2.0 * STEP, 1.0)
    }
}

impl From<f64> for Approx {
    #[inline]
    fn from(value: f64) -> Self {
        Self::exact(value)
    }
}

impl<T: Into<Approx>> Add<T> for Approx {
    type Output = Self;

    #[inline]
    fn add(self, other: T) -> Self {
        let other = other.into();
        Self::computed(self.value + other.value, self.error + other.error, 1.0)
    }
}

impl<T: Into<Approx>> Sub<T> for Approx {
    type Output = Self;

    #[inline]
    fn sub(self, other: T) -> Self {
        let other = other.into();
        Self::computed(self.value - other.value, self.error + other.error, 1.0)
    }
}

impl<T: Into<Approx>> Mul<T> for Approx {
    type Output = Self;

    #[inline]
    fn mul(self, other: T) -> Self {
        let other = other.into();
        let inherited =
            self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        Self::computed(self.value * other.value, inherited, 1.0)
    }
}

/// A kernel may multiply by an approximate reciprocal, hence two steps.
impl<T: Into<Approx>> Div<T> for Approx {
    type Output = Self;

    #[inline]
    fn div(self, other: T) -> Self {
        let other = other.into();
        let value = self.value / other.value;
        let inherited = (self.error + other.error * value.abs()) / other.value.abs();
        Self::computed(value, inherited, 2.0)
    }
}

/// An f32 sum of terms that come in any order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    value: f64,
    magnitude: f64,
    inherited: f64,
    terms: f64,
}

impl Sum {
    /// The sum of all `terms`.
    pub fn of(terms: impl IntoIterator<Item = Approx>) -> Approx {
        let mut sum = Self::default();
        for term in terms {
            sum += term;
        }
        sum.total()
    }

    /// The sum so far. The steps are those of a tree over the threads, and of each thread's own
    /// chain, whose errors grow as a random walk.
    pub fn total(&self) -> Approx {
        if self.terms == 0.0 {
            return Approx::exact(0.0);
        }
        let steps = (6.0 + self.terms.sqrt() / 4.0).min(self.terms - 1.0);
        let error = self.inherited + steps * STEP * self.magnitude;
        Approx::computed(self.value, error, 0.0)
    }
}

impl AddAssign<Approx> for Sum {
    #[inline]
    fn add_assign(&mut self, term: Approx) {
        self.value += term.value;
        self.magnitude += term.value.abs();
        self.inherited += term.error;
        self.terms += 1.0;
    }
}
