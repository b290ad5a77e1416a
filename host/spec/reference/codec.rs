//! Elements of any type as f64. Floats go through f32, as a kernel's do.

use bytemuck::pod_read_unaligned as read;
use float8::{F8E4M3, F8E5M2};
use rowfuse_runtime::DType;
use rowfuse_runtime::{bf16, f16};

/// Writes the `dtype` nearest to `value` into one element's `bytes`. FP8 saturates.
#[inline]
pub fn encode_one(dtype: DType, value: f64, bytes: &mut [u8]) {
    let single = value as f32;
    match dtype {
        DType::F32 => bytes.copy_from_slice(&single.to_ne_bytes()),
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(single).to_ne_bytes()),
        DType::Bf16 => bytes.copy_from_slice(&bf16::from_f32(single).to_ne_bytes()),
        DType::E4M3 => bytes[0] = F8E4M3::from_f32(single).to_bits(),
        DType::E5M2 => bytes[0] = F8E5M2::from_f32(single).to_bits(),
        DType::I32 => bytes.copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::I64 => bytes.copy_from_slice(&(value as i64).to_ne_bytes()),
        DType::U8 => bytes[0] = value as u8,
        other => unimplemented!("the reference cannot write {other}"),
    }
}

/// The value of one element's `bytes`.
#[inline]
pub fn decode_one(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F32 => read::<f32>(bytes).into(),
        DType::F16 => read::<f16>(bytes).into(),
        DType::Bf16 => read::<bf16>(bytes).to_f32().into(),
        DType::E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
        DType::E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
        DType::I32 => read::<i32>(bytes).into(),
        DType::I64 => read::<i64>(bytes) as f64,
        DType::U8 => bytes[0].into(),
        other => unimplemented!("the reference cannot read {other}"),
    }
}

/// `values` as consecutive elements.
pub fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    for (element, &value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
        encode_one(dtype, value, element);
    }
    bytes
}

/// The values of consecutive elements.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    let elements = bytes.chunks_exact(dtype.size());
    elements.map(|element| decode_one(dtype, element)).collect()
}

/// What `value` becomes when it is stored as `dtype`.
#[inline]
pub fn round(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 8][..dtype.size()];
    encode_one(dtype, value, bytes);
    decode_one(dtype, bytes)
}
