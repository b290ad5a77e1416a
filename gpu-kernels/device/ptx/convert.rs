//! Conversions between f32 and the narrow types, two at a time. They round to nearest even.

#[cfg(not(target_feature = "sm_90"))]
pub use crate::device::soft_fp8::{e4m3_pair, e5m2_pair};

pub fn f16_to_f32(bits: u16) -> f32 {
    compute!("cvt.f32.f16 {}, {};" -> reg32, reg16 bits)
}

pub fn f16_pair(low: f32, high: f32) -> u32 {
    compute!("cvt.rn.f16x2.f32 {}, {}, {};" -> reg32, reg32 high, reg32 low)
}

pub fn bf16_pair(low: f32, high: f32) -> u32 {
    compute!("cvt.rn.bf16x2.f32 {}, {}, {};" -> reg32, reg32 high, reg32 low)
}

/// Saturates at 448, and keeps NaN.
#[cfg(target_feature = "sm_90")]
pub fn e4m3_pair(low: f32, high: f32) -> u16 {
    compute!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};" -> reg16, reg32 high, reg32 low)
}

/// Saturates at 57344, and keeps NaN.
#[cfg(target_feature = "sm_90")]
pub fn e5m2_pair(low: f32, high: f32) -> u16 {
    compute!("cvt.rn.satfinite.e5m2x2.f32 {}, {}, {};" -> reg16, reg32 high, reg32 low)
}

/// Picks four of the eight bytes of `low` and `high`, one for each hexadecimal digit of `selector`.
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    compute!("prmt.b32 {}, {}, {}, {};" -> reg32, reg32 low, reg32 high, reg32 selector)
}
