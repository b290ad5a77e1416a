//! f32 to FP8 for GPUs with no such instruction. It gives the bytes that sm_90 gives: rounded to
//! nearest even, saturated, and NaN as `0x7F`.

pub fn e4m3_pair(low: f32, high: f32) -> u16 {
    u16::from_le_bytes([low, high].map(|value| encode(value, 3, 7, 448.0)))
}

pub fn e5m2_pair(low: f32, high: f32) -> u16 {
    u16::from_le_bytes([low, high].map(|value| encode(value, 2, 15, 57344.0)))
}

fn encode(value: f32, mantissa_bits: u32, bias: u32, max: f32) -> u8 {
    let dropped_bits = 23 - mantissa_bits;
    let smallest_normal = (128 - bias) << 23;
    let magnitude = value.abs().min(max);
    let bits = magnitude.to_bits();
    let code = if bits < smallest_normal {
        // The last place of this number is FP8's subnormal step, so the addition does the rounding.
        let aligner = f32::from_bits(smallest_normal + (dropped_bits << 23));
        (magnitude + aligner).to_bits() - aligner.to_bits()
    } else {
        let half_to_even = (1 << (dropped_bits - 1)) - 1 + ((bits >> dropped_bits) & 1);
        ((bits + half_to_even) >> dropped_bits) - ((127 - bias) << mantissa_bits)
    };
    let sign = (value.to_bits() >> 24) & 0x80;
    if value.is_nan() {
        0x7F
    } else {
        (sign | code) as u8
    }
}
