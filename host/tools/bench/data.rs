//! Makes inputs on the device.

use crate::{
    DType, Error, Result, Stream,
    raw::{Array, Matrix},
    spec::tables::thread_for_each,
};
use rowfuse_ops::launch_entry;
use rowfuse_runtime::timing::Footprint;
use tool_kernels::bench::{
    data::{FILL, FillArgs, TARGETS, TargetArgs},
    view::Packets,
};

/// A byte that makes NaN of every float type, so an output that was never written fails its check.
pub const POISON: u8 = 0xFF;

/// Just under 64 GiB, so that a u32 counts the packets of a grid that is rounded up to whole blocks.
pub const MAX_BUFFER_BYTES: usize = (64 << 30) - (1 << 20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Normal {
        deviation: f32,
    },
    Uniform {
        low: f32,
        high: f32,
    },
    Constant(f32),
    /// For an i64 array.
    Targets {
        classes: u32,
    },
}

impl Data {
    /// Queues a fill, which depends on the seed alone.
    ///
    /// # Safety
    /// `array` is live and aligned to 16 bytes, as are the bytes up to the next multiple of 16.
    pub unsafe fn fill(self, stream: &Stream, array: Array, seed: u64) -> Result<()> {
        if array.len == 0 {
            return Ok(());
        }
        let out = packets(array.address, array.len * array.dtype.size())?;
        let grid = thread_for_each(out.len);
        let (normal, offset, scale) = match self {
            Self::Normal { deviation } => (true, 0.0, deviation),
            Self::Uniform { low, high } => (false, low, high - low),
            Self::Constant(value) => (false, value, 0.0),
            Self::Targets { classes } => {
                let args = TargetArgs { out, seed, classes };
                // SAFETY: the caller vouches for these packets.
                return unsafe { launch_entry(stream, &TARGETS, DType::F32, &grid, args) };
            }
        };
        let args = FillArgs {
            out,
            seed,
            offset,
            scale,
            normal,
        };
        // SAFETY: the caller vouches for these packets.
        unsafe { launch_entry(stream, &FILL, array.dtype, &grid, args) }
    }
}

/// Hands out the buffers of one set. From the base 0, it only measures the set.
pub struct Carver {
    base: u64,
    pub footprint: Footprint,
}

impl Carver {
    pub fn new(base: u64) -> Self {
        let footprint = Footprint::default();
        Self { base, footprint }
    }

    pub fn array(&mut self, dtype: DType, len: usize) -> Array {
        Array::new(
            self.base + self.footprint.reserve(len * dtype.size()),
            dtype,
            len,
        )
    }

    pub fn matrix(&mut self, dtype: DType, rows: usize, columns: usize) -> Matrix {
        Matrix::new(
            self.array(dtype, rows * columns).address,
            dtype,
            rows,
            columns,
        )
    }
}

/// The packets that cover `bytes`.
pub fn packets(address: u64, bytes: usize) -> Result<Packets> {
    match u32::try_from(bytes.div_ceil(16)) {
        Ok(len) if bytes <= MAX_BUFFER_BYTES => Ok(Packets { address, len }),
        _ => Err(Error::invalid(
            "shape",
            "the benchmark's buffers must be under 64 GiB",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Architecture, Buffer, Device, spec::reference::decode};

    const LEN: usize = 20_000;

    fn draw(data: Data, dtype: DType, seed: u64) -> Vec<f64> {
        let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
        let buffer = Buffer::from_slice(&stream, &vec![POISON; LEN * dtype.size()]).unwrap();
        let array = Array::new(buffer.as_raw().address, dtype, LEN);
        // SAFETY: the buffer is a whole number of packets.
        unsafe { data.fill(&stream, array, seed) }.unwrap();
        decode(dtype, &buffer.to_vec(&stream).unwrap())
    }

    fn mean(values: &[f64], of: impl Fn(f64) -> f64) -> f64 {
        values.iter().map(|&value| of(value)).sum::<f64>() / values.len() as f64
    }

    /// The bounds are about five standard errors.
    #[test]
    fn normal_data_has_the_moments_of_a_normal_distribution() {
        for dtype in [DType::F32, DType::F16, DType::Bf16] {
            let values = draw(Data::Normal { deviation: 0.1 }, dtype, 1);
            for (power, moment, bound) in [(1, 0.0, 0.035), (2, 1.0, 0.05), (4, 3.0, 0.35)] {
                let found = mean(&values, |value| (10.0 * value).powi(power));
                assert!((found - moment).abs() < bound, "{dtype}, {power}: {found}");
            }
            let neighbours: Vec<_> = values.windows(2).map(|pair| pair[0] * pair[1]).collect();
            assert!(mean(&neighbours, |product| 100.0 * product).abs() < 0.035);
        }
    }

    #[test]
    fn uniform_data_and_targets_cover_their_range_evenly() {
        let uniform = Data::Uniform {
            low: -2.0,
            high: 3.0,
        };
        let shifted = draw(uniform, DType::F32, 2)
            .iter()
            .map(|value| value + 2.0)
            .collect();
        for values in [shifted, draw(Data::Targets { classes: 5 }, DType::I64, 2)] {
            assert!(values.iter().all(|value| (0.0..5.0).contains(value)));
            for bin in 0..5 {
                let share = mean(&values, |value| f64::from(value as i32 == bin));
                assert!((share - 0.2).abs() < 0.015, "{bin}: {share}");
            }
        }
    }

    #[test]
    fn the_seed_decides_the_data() {
        let normal = |seed| draw(Data::Normal { deviation: 1.0 }, DType::Bf16, seed);
        assert!(normal(1) == normal(1) && normal(1) != normal(2));
        assert_eq!(draw(Data::Constant(1.0), DType::F32, 3), [1.0; LEN]);
    }
}
