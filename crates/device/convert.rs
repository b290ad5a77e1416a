//! Conversions between f32 and the narrow types, two at a time. They round to nearest even.

#[cfg(not(target_arch = "nvptx64"))]
use half::{bf16, f16};

/// A conversion in software, with the instruction that sm_89 has for it as a comment. The runtime
/// uncomments that for such a GPU, whose assembler then drops the rest. It saves a third build.
#[cfg(not(target_feature = "sm_89"))]
macro_rules! unless_on_ada {
    ($format:literal, $soft:expr, $low:ident, $high:ident) => {
        either!(
            // SAFETY: it is a comment, or else an instruction that only computes.
            gpu: unsafe {
                let mut pair = $soft;
                core::arch::asm!(
                    concat!("// sm_89: cvt.rn.satfinite.", $format, ".f32 {}, {}, {};"),
                    inlateout(reg16) pair, in(reg32) $high, in(reg32) $low,
                    options(pure, nomem, nostack),
                );
                pair
            },
            host: $soft,
        )
    };
}

/// The value of an f16.
pub fn f16_to_f32(bits: u16) -> f32 {
    either!(
        gpu: compute!("cvt.f32.f16 {}, {};" -> reg32, reg16 bits),
        host: f16::from_bits(bits).to_f32(),
    )
}

/// The value of an E4M3, which only the simulator's tensor cores need.
#[cfg(not(target_arch = "nvptx64"))]
pub(crate) fn e4m3_to_f32(bits: u8) -> f32 {
    // With these bits, an f16 is 256 times as small.
    let wide = u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7F) << 7;
    match bits & 0x7F {
        0x7F => f32::NAN,
        _ => 256.0 * f16_to_f32(wide),
    }
}

/// Two f16 in a word.
pub fn f16_pair(low: f32, high: f32) -> u32 {
    either!(
        gpu: compute!("cvt.rn.f16x2.f32 {}, {}, {};" -> reg32, reg32 high, reg32 low),
        host: bytemuck::cast([low, high].map(|value| f16::from_f32(value).to_bits())),
    )
}

/// Two bf16 in a word.
pub fn bf16_pair(low: f32, high: f32) -> u32 {
    either!(
        gpu: compute!("cvt.rn.bf16x2.f32 {}, {}, {};" -> reg32, reg32 high, reg32 low),
        host: bytemuck::cast([low, high].map(|value| bf16::from_f32(value).to_bits())),
    )
}

/// Two FP8 E4M3. It saturates at 448, and keeps NaN.
pub fn e4m3_pair(low: f32, high: f32) -> u16 {
    cfg_select! {
        target_feature = "sm_89" => {
            compute!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};" -> reg16, reg32 high, reg32 low)
        }
        _ => { unless_on_ada!("e4m3x2", crate::soft_fp8::e4m3_pair(low, high), low, high) }
    }
}

/// Two FP8 E5M2. It saturates at 57344, and keeps NaN.
pub fn e5m2_pair(low: f32, high: f32) -> u16 {
    cfg_select! {
        target_feature = "sm_89" => {
            compute!("cvt.rn.satfinite.e5m2x2.f32 {}, {}, {};" -> reg16, reg32 high, reg32 low)
        }
        _ => { unless_on_ada!("e5m2x2", crate::soft_fp8::e5m2_pair(low, high), low, high) }
    }
}

/// Picks four of the eight bytes of `low` and `high`, one for each hexadecimal digit of `selector`.
/// The digits are from 0 to 7.
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    either!(
        gpu: compute!("prmt.b32 {}, {}, {}, {};" -> reg32, reg32 low, reg32 high, reg32 selector),
        host: {
            let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift) as usize & 7]))
        },
    )
}
