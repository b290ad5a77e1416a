//! The arithmetic that `core` lacks. The approximations are within two units in the last place.

/// `a * b + c`, rounded once. Rust never fuses the two by itself.
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    either!(gpu: fused(a, b, c), host: a.mul_add(b, c))
}

// An operand of `asm!` is an integer to LLVM, so negating one would cost an instruction.
#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.fma.f32"]
    safe fn fused(a: f32, b: f32, c: f32) -> f32;
}

/// The square root, rounded to nearest.
pub fn sqrt(value: f32) -> f32 {
    either!(gpu: compute!("sqrt.rn.f32 {}, {};" -> reg32, reg32 value), host: value.sqrt())
}

/// About `1 / sqrt(value)`.
pub fn rsqrt(value: f32) -> f32 {
    either!(
        gpu: compute!("rsqrt.approx.f32 {}, {};" -> reg32, reg32 value),
        host: f64::from(value).sqrt().recip() as f32,
    )
}

/// About `2^value`. Results below the smallest normal number become 0.
pub fn exp2(value: f32) -> f32 {
    either!(
        gpu: compute!("ex2.approx.ftz.f32 {}, {};" -> reg32, reg32 value),
        host: flush_to_zero(value.exp2()),
    )
}

/// About `log2(value)`. Near 1, the error is absolute: up to 2^-22.
pub fn log2(value: f32) -> f32 {
    either!(gpu: compute!("lg2.approx.f32 {}, {};" -> reg32, reg32 value), host: value.log2())
}

/// As [`log2`], in one instruction and not four, with subnormal numbers taken as 0.
pub fn log2_of_normal(value: f32) -> f32 {
    either!(
        gpu: compute!("lg2.approx.ftz.f32 {}, {};" -> reg32, reg32 value),
        host: flush_to_zero(value).log2(),
    )
}

/// About `1 / value`, with subnormal numbers taken as 0.
pub fn reciprocal(value: f32) -> f32 {
    either!(
        gpu: compute!("rcp.approx.ftz.f32 {}, {};" -> reg32, reg32 value),
        host: flush_to_zero(flush_to_zero(value).recip()),
    )
}

#[cfg(not(target_arch = "nvptx64"))]
fn flush_to_zero(value: f32) -> f32 {
    if value.is_subnormal() {
        0.0 * value
    } else {
        value
    }
}

/// By Horner's rule. The coefficient of the highest power comes first.
pub fn polynomial<const N: usize>(coefficients: [f32; N], x: f32) -> f32 {
    (1..N).fold(coefficients[0], |sum, index| {
        fma(sum, x, coefficients[index])
    })
}

/// The lesser of the two, or NaN if either is.
pub fn min_or_nan(one: f32, other: f32) -> f32 {
    either!(
        gpu: compute!("min.NaN.f32 {}, {}, {};" -> reg32, reg32 one, reg32 other),
        host: if one.is_nan() || one < other { one } else { other },
    )
}

/// The larger of each two f16 in two words. It skips NaN.
pub fn max_f16_pairs(one: u32, other: u32) -> u32 {
    either!(
        gpu: compute!("max.f16x2 {}, {}, {};" -> reg32, reg32 one, reg32 other),
        host: larger_halves(one, other, crate::convert::f16_to_f32),
    )
}

/// The same for bf16.
pub fn max_bf16_pairs(one: u32, other: u32) -> u32 {
    either!(
        gpu: compute!("max.bf16x2 {}, {}, {};" -> reg32, reg32 one, reg32 other),
        host: larger_halves(one, other, |bits| f32::from_bits(u32::from(bits) << 16)),
    )
}

/// The lesser of each two f16 in two words. It skips NaN.
pub fn min_f16_pairs(one: u32, other: u32) -> u32 {
    either!(
        gpu: compute!("min.f16x2 {}, {}, {};" -> reg32, reg32 one, reg32 other),
        host: larger_halves(one, other, |bits| -crate::convert::f16_to_f32(bits)),
    )
}

/// The same for bf16.
pub fn min_bf16_pairs(one: u32, other: u32) -> u32 {
    either!(
        gpu: compute!("min.bf16x2 {}, {}, {};" -> reg32, reg32 one, reg32 other),
        host: larger_halves(one, other, |bits| -f32::from_bits(u32::from(bits) << 16)),
    )
}

#[cfg(not(target_arch = "nvptx64"))]
fn larger_halves(one: u32, other: u32, value: impl Fn(u16) -> f32) -> u32 {
    bytemuck::cast([0, 16].map(|shift| {
        let (one, other) = ((one >> shift) as u16, (other >> shift) as u16);
        let is_larger = value(one) > value(other) || value(other).is_nan();
        if is_larger { one } else { other }
    }))
}

/// Gives `f32` the methods that `std` has and `core` lacks, by the functions here. On the host, and
/// so on the simulator, `std`'s own are called.
#[allow(missing_docs)]
pub trait Real {
    fn sqrt(self) -> Self;
    /// Its relative error grows with the argument, to about `abs() * 2^-23`.
    fn exp(self) -> Self;
    fn exp2(self) -> Self;
    fn ln(self) -> Self;
    fn log2(self) -> Self;
    /// Write this for an FMA: `a * b + c` rounds twice, as everywhere in Rust.
    fn mul_add(self, factor: Self, term: Self) -> Self;
}

impl Real for f32 {
    fn sqrt(self) -> f32 {
        sqrt(self)
    }

    fn exp(self) -> f32 {
        exp2(self * core::f32::consts::LOG2_E)
    }

    fn exp2(self) -> f32 {
        exp2(self)
    }

    fn ln(self) -> f32 {
        log2(self) * core::f32::consts::LN_2
    }

    fn log2(self) -> f32 {
        log2(self)
    }

    fn mul_add(self, factor: f32, term: f32) -> f32 {
        fma(self, factor, term)
    }
}
