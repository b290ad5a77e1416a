//! The element types. They are a storage format: all arithmetic that rounds is in f32.

use rowfuse_device::{convert, math};

/// An [`Element`] as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Precision {
    F32,
    F16,
    Bf16,
}

/// A way to store floats in 32-bit words.
pub trait Element: Copy + sealed::Sealed {
    const BYTES: usize;
    const PER_WORD: usize = 4 / Self::BYTES;
    /// How many fill one 16-byte access.
    const LANES: usize = 16 / Self::BYTES;

    /// Rounds the first `PER_WORD` values into a word.
    fn pack(values: &[f32]) -> u32;
}

/// An element that kernels also read.
pub trait Float: Element {
    const PRECISION: Precision;
    /// A word of minus infinities.
    const LOWEST: u32;

    /// The larger value at each place of two words. It skips NaN.
    fn larger(one: u32, other: u32) -> u32;

    /// The same for the lesser.
    fn lesser(one: u32, other: u32) -> u32;

    /// The value at place `index` of a word.
    fn unpack(word: u32, index: usize) -> f32;
}

/// The views compute addresses from an element's size, so no other crate may add one.
mod sealed {
    pub trait Sealed {}
    impl Sealed for super::F32 {}
    impl Sealed for super::F16 {}
    impl Sealed for super::Bf16 {}
    impl Sealed for super::E4m3 {}
    impl Sealed for super::E5m2 {}
}

#[derive(Clone, Copy)]
pub struct F32;
#[derive(Clone, Copy)]
pub struct F16;
#[derive(Clone, Copy)]
pub struct Bf16;
#[derive(Clone, Copy)]
pub struct E4m3;
#[derive(Clone, Copy)]
pub struct E5m2;

impl Element for F32 {
    const BYTES: usize = 4;

    fn pack(values: &[f32]) -> u32 {
        values[0].to_bits()
    }
}

impl Float for F32 {
    const PRECISION: Precision = Precision::F32;
    const LOWEST: u32 = 0xFF80_0000;

    fn larger(one: u32, other: u32) -> u32 {
        f32::from_bits(one).max(f32::from_bits(other)).to_bits()
    }

    fn lesser(one: u32, other: u32) -> u32 {
        f32::from_bits(one).min(f32::from_bits(other)).to_bits()
    }

    fn unpack(word: u32, _: usize) -> f32 {
        f32::from_bits(word)
    }
}

impl Element for F16 {
    const BYTES: usize = 2;

    fn pack(values: &[f32]) -> u32 {
        convert::f16_pair(values[0], values[1])
    }
}

impl Float for F16 {
    const PRECISION: Precision = Precision::F16;
    const LOWEST: u32 = 0xFC00_FC00;

    fn larger(one: u32, other: u32) -> u32 {
        math::max_f16_pairs(one, other)
    }

    fn lesser(one: u32, other: u32) -> u32 {
        math::min_f16_pairs(one, other)
    }

    fn unpack(word: u32, index: usize) -> f32 {
        convert::f16_to_f32((word >> (16 * index)) as u16)
    }
}

impl Element for Bf16 {
    const BYTES: usize = 2;

    fn pack(values: &[f32]) -> u32 {
        convert::bf16_pair(values[0], values[1])
    }
}

impl Float for Bf16 {
    const PRECISION: Precision = Precision::Bf16;
    const LOWEST: u32 = 0xFF80_FF80;

    fn larger(one: u32, other: u32) -> u32 {
        math::max_bf16_pairs(one, other)
    }

    fn lesser(one: u32, other: u32) -> u32 {
        math::min_bf16_pairs(one, other)
    }

    /// A bf16 is the upper half of an f32.
    fn unpack(word: u32, index: usize) -> f32 {
        f32::from_bits(if index == 0 {
            word << 16
        } else {
            word & 0xFFFF_0000
        })
    }
}

impl E4m3 {
    pub const MAX: f32 = 448.0;
}

impl Element for E4m3 {
    const BYTES: usize = 1;

    fn pack(values: &[f32]) -> u32 {
        pack_fp8(values, convert::e4m3_pair)
    }
}

impl E5m2 {
    pub const MAX: f32 = 57344.0;
}

impl Element for E5m2 {
    const BYTES: usize = 1;

    fn pack(values: &[f32]) -> u32 {
        pack_fp8(values, convert::e5m2_pair)
    }
}

fn pack_fp8(values: &[f32], pair: impl Fn(f32, f32) -> u16) -> u32 {
    u32::from(pair(values[0], values[1])) | u32::from(pair(values[2], values[3])) << 16
}
