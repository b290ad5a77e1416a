//! The values of one 16-byte access, widened to f32 and held in registers.

use crate::element::{Element, F32, Float};
use core::{array, marker::PhantomData, ops};
use rowfuse_device::{Packet, math};

/// `T::LANES` values: four for f32, eight for f16 and bf16. The compiler drops the lanes that are
/// not used, and unrolls every loop here, so each lane is a register.
///
/// ```
/// use rowfuse_rows::{Vector, element::Bf16};
///
/// let x = Vector::<Bf16>::from_fn(|lane| lane as f32);
/// assert_eq!((x * 2.0 + 1.0).sum(), 64.0);
/// assert_eq!(Vector::<Bf16>::splat(257.0).rounded().lane(0), 256.0);
/// ```
#[derive(Clone, Copy)]
pub struct Vector<T>([f32; 8], PhantomData<T>);

impl<T: Float> Vector<T> {
    /// How many packets the vector fills in f32.
    pub const WIDE_PACKETS: usize = T::LANES / F32::LANES;

    pub fn from_fn(value: impl Fn(usize) -> f32) -> Self {
        let lanes = array::from_fn(|lane| if lane < T::LANES { value(lane) } else { 0.0 });
        Self(lanes, PhantomData)
    }

    pub fn splat(value: f32) -> Self {
        Self::from_fn(|_| value)
    }

    pub fn lane(self, lane: usize) -> f32 {
        self.0[lane]
    }

    pub fn map(self, function: impl Fn(f32) -> f32) -> Self {
        Self::from_fn(|lane| function(self.0[lane]))
    }

    pub fn zip(self, other: Self, function: impl Fn(f32, f32) -> f32) -> Self {
        Self::from_fn(|lane| function(self.0[lane], other.0[lane]))
    }

    /// `self * factor + term`, one instruction a lane.
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        Self::from_fn(|lane| math::fma(self.0[lane], factor.0[lane], term.0[lane]))
    }

    pub fn dot(self, other: Self) -> f32 {
        let add_product = |sum, lane: usize| math::fma(self.0[lane], other.0[lane], sum);
        (1..T::LANES).fold(self.0[0] * other.0[0], add_product)
    }

    pub fn sum(self) -> f32 {
        (1..T::LANES).fold(self.0[0], |sum, lane| sum + self.0[lane])
    }

    /// The largest lane that is not NaN.
    pub fn max(self) -> f32 {
        (1..T::LANES).fold(self.0[0], |max, lane| max.max(self.0[lane]))
    }

    /// The values as they would be after a store and a load.
    pub fn rounded(self) -> Self {
        Self::unpack(self.pack::<T>(0))
    }

    pub fn unpack(packet: Packet) -> Self {
        Self::from_fn(|lane| T::unpack(packet[lane / T::PER_WORD], lane % T::PER_WORD))
    }

    /// Builds the vector from packets of f32, of which it asks for [`Self::WIDE_PACKETS`].
    pub fn unpack_wide(packet: impl Fn(usize) -> Packet) -> Self {
        let low = packet(0);
        let high = if Self::WIDE_PACKETS > 1 {
            packet(1)
        } else {
            low
        };
        Self::from_fn(|lane| f32::from_bits(if lane < 4 { low[lane] } else { high[lane - 4] }))
    }

    /// Packet number `index` of the values rounded to `E`. FP8 fills only its low end.
    pub fn pack<E: Element>(self, index: usize) -> Packet {
        array::from_fn(|word| match index * E::LANES + word * E::PER_WORD {
            lane if lane < T::LANES => E::pack(&self.0[lane..]),
            _ => 0,
        })
    }
}

macro_rules! lane_by_lane {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Float> ops::$trait for Vector<T> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.zip(other, ops::$trait::$method)
            }
        }

        impl<T: Float> ops::$trait<f32> for Vector<T> {
            type Output = Self;

            fn $method(self, other: f32) -> Self {
                self.zip(Self::splat(other), ops::$trait::$method)
            }
        }
    )*};
}

lane_by_lane!(Add add, Sub sub, Mul mul);
