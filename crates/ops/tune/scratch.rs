//! Copies of an operation on memory of the tuner's own.
//!
//! Operands whose address ranges meet form a region, which moves as one and by a multiple of 256
//! bytes. That keeps every stride, alignment, interleaving and in-place alias.

use crate::{AnyOperation, Extent, Indexing, Plan};
use rand::{RngCore, SeedableRng, rngs::SmallRng};
use rowfuse_runtime::{
    Buffer, Error, Matrix, Result, Stream,
    timing::{ALIGNMENT, Footprint, Pool, rotation},
};
use std::ops::Range;

/// The bytes after which the values repeat. Constant ones would make the memory and the arithmetic
/// draw less power than real data does, and so run at higher clocks.
const NOISE_BYTES: usize = 1 << 24;

/// Sets of buffers, each with the operation that works on it. They share one workspace.
pub struct Scratch {
    operations: Vec<Box<dyn AnyOperation>>,
    call_bytes: usize,
    _pool: Pool,
    _workspace: Buffer<u8>,
}

impl Scratch {
    /// As many sets as move `rotation_bytes`, or as fit in half the free memory, and at least one.
    /// The operation has passed its checks.
    pub fn new(
        operation: &dyn AnyOperation,
        stream: &Stream,
        workspace_bytes: usize,
        rotation_bytes: usize,
    ) -> Result<Self> {
        let device = stream.device();
        let operands = operation.operands();
        let moved = |&(operand, matrix): &(crate::Operand, Option<Matrix>)| {
            matrix.filter(|matrix| operand.extent != Extent::Workspace && !matrix.is_empty())
        };
        let touched = operands.iter().filter_map(moved).map(touched_bytes);
        let call_bytes = touched.fold(0, usize::saturating_add);
        let (footprint, regions) = place(operands.iter().filter_map(moved).map(byte_range))?;

        let workspace = Buffer::<u8>::uninitialized(device, workspace_bytes)?;
        let room = device.free_bytes()? / 2 / footprint.bytes().max(1);
        let sets = if call_bytes < rotation_bytes {
            rotation(call_bytes, rotation_bytes).min(room).max(1)
        } else {
            1
        };
        let mut pool = Pool::new(device, footprint, sets)?;
        let noise = noise(footprint.bytes().min(NOISE_BYTES));
        for set in 0..sets {
            for start in (0..footprint.bytes()).step_by(NOISE_BYTES) {
                let len = noise.len().min(footprint.bytes() - start);
                pool.write(stream, pool.base(set) + start as u64, &noise[..len])?;
            }
        }

        let mut operations = vec![operation.boxed(); sets];
        for (set, operation) in operations.iter_mut().enumerate() {
            for (index, listed @ (operand, _)) in operands.iter().enumerate() {
                if operand.extent == Extent::Workspace {
                    operation.put_operand(index, workspace.as_raw().into());
                }
                let Some(mut matrix) = moved(listed) else {
                    continue;
                };
                let region = regions
                    .iter()
                    .rfind(|it| it.start <= byte_range(matrix).start);
                let shift = region.map_or(0, |region| region.offset as i128 - region.start);
                matrix.address = pool.base(set) + (matrix.address as i128 + shift) as u64;
                operation.put_operand(index, matrix);
                if let Some(indexing) = operand.indexing {
                    pool.write(stream, matrix.address, &scattered(matrix, indexing))?;
                }
            }
        }
        Ok(Self {
            operations,
            call_bytes,
            _pool: pool,
            _workspace: workspace,
        })
    }

    pub fn sets(&self) -> usize {
        self.operations.len()
    }

    /// About how much one call reads and writes.
    pub fn call_bytes(&self) -> usize {
        self.call_bytes
    }

    /// Queues one call on the stream that made this.
    pub fn launch(&self, stream: &Stream, set: usize, plan: Plan) -> Result<()> {
        let operation = self.operations[set].with_plan(Some(plan));
        // SAFETY: every operand is memory of `self`, which only this stream uses. Freeing it waits
        // for the kernels.
        unsafe { operation.launch(stream) }
    }
}

/// Bytes that are a positive, normal number below 2 in f32, f16 and bf16 alike.
fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(0).fill_bytes(&mut bytes);
    (bytes.iter_mut().skip(1).step_by(2)).for_each(|high| *high = 0x3C | *high & 3);
    bytes
}

fn touched_bytes(matrix: Matrix) -> usize {
    let counts = matrix.axes().map(|(count, _)| count);
    counts
        .into_iter()
        .fold(matrix.dtype.size(), usize::saturating_mul)
}

/// From the lowest byte to past the highest, however far off the strides are.
fn byte_range(matrix: Matrix) -> Range<i128> {
    let size = matrix.dtype.size() as i128;
    let mut range = matrix.address as i128..matrix.address as i128 + size;
    for (count, stride) in matrix.axes() {
        let reach = (count.saturating_sub(1) as i128).saturating_mul(stride as i128 * size);
        range = range.start.saturating_add(reach.min(0))..range.end.saturating_add(reach.max(0));
    }
    range
}

/// The caller's addresses from `start` on lie at `offset` in each set.
#[derive(Debug, PartialEq)]
struct Region {
    start: i128,
    offset: u64,
}

/// The regions in order of address, and the footprint of a set that holds them.
fn place(ranges: impl Iterator<Item = Range<i128>>) -> Result<(Footprint, Vec<Region>)> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, region| {
        let meets = later.start < region.end;
        if meets {
            region.end = region.end.max(later.end);
        }
        meets
    });
    let mut footprint = Footprint::default();
    let mut regions = Vec::new();
    for Range { start, end } in ranges {
        let lead = start.rem_euclid(ALIGNMENT as i128);
        let bytes = usize::try_from(end.saturating_sub(start).saturating_add(lead));
        let bytes = bytes.map_err(|_| Error::OutOfMemory { bytes: usize::MAX })?;
        let offset = footprint.reserve(bytes).saturating_add(lead as u64);
        regions.push(Region { start, offset });
    }
    Ok((footprint, regions))
}

/// Valid indices that jump about, and that repeat only once all have been used.
fn scattered(array: Matrix, indices: Indexing) -> Vec<u8> {
    const PRIME: u128 = 2_654_435_761;
    let size = array.dtype.size();
    let largest = i64::MAX as u128 >> (64 - 8 * size);
    let limit = (indices.limit as u128).clamp(1, largest);
    let values = (0..array.columns as u128).map(|row| match row * PRIME % limit {
        index if Some(index as i64) == indices.ignored => (index + 1) % limit,
        index => index,
    });
    let bytes = values.flat_map(|value| value.to_le_bytes().into_iter().take(size));
    bytes.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rowfuse_runtime::DType;

    #[test]
    fn the_values_vary_and_are_ordinary() {
        let words = noise(4000)
            .as_chunks()
            .0
            .iter()
            .map(|word| f32::from_le_bytes(*word))
            .collect::<Vec<_>>();
        assert!(words.iter().all(|value| (0.007..2.0).contains(value)));
        assert!(words.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn negative_strides_reach_below_the_address() {
        let rows = Matrix::new(1000, DType::F16, 3, 4).with_row_stride(-10);
        let slabs = rows.with_slabs(2, 100);
        assert_eq!((byte_range(slabs), touched_bytes(slabs)), (960..1208, 48));
    }

    #[test]
    fn ranges_that_meet_move_together_and_keep_their_alignment() {
        let ranges = [9002..9010, 514..1000, 600..700, 900..1100];
        let (footprint, regions) = place(ranges.into_iter()).unwrap();
        let regions: Vec<_> = regions.iter().map(|r| (r.start, r.offset)).collect();
        assert_eq!(regions, [(514, 2), (9002, 768 + 9002 % 256)]);
        assert_eq!(footprint.bytes(), 1024);
    }

    #[test]
    fn indices_are_in_range_and_never_ignored() {
        let values = |dtype, ignored| {
            let bytes = scattered(
                Matrix::new(0, dtype, 1, 10),
                Indexing { limit: 10, ignored },
            );
            assert_eq!(bytes.len(), 10 * dtype.size());
            let sum = |value: &[u8]| value.iter().sum::<u8>();
            let mut values: Vec<_> = bytes.chunks(dtype.size()).map(sum).collect();
            values.sort();
            values
        };
        assert_eq!(values(DType::I32, None), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
        assert_eq!(values(DType::I64, Some(9)), [0, 0, 1, 2, 3, 4, 5, 6, 7, 8]);
    }
}
