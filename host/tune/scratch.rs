//! Copies of an operation on memory of the tuner's own.
//!
//! Operands whose address ranges meet form a region, which moves as one and by a multiple of 256
//! bytes. That keeps every stride, alignment, interleaving and in-place alias.

use super::operands::{Indices, Parts, Tunable};
use crate::{
    Buffer, DType, Error, Plan, Result, Stream,
    backend::dispatch,
    raw::{Array, Matrix},
    timing::{ALIGNMENT, Layout, Pool, rotation},
};
use std::ops::Range;

/// Repeated, it is 0.0115 in f32 and bf16, and 1.06 in f16: neither zero nor one, nor subnormal.
const FILLER: u8 = 0x3c;

/// Sets of buffers, each with the operation that works on it. They share one workspace.
pub struct Scratch<T> {
    operations: Vec<T>,
    call_bytes: usize,
    _pool: Pool,
    _workspace: Buffer<u8>,
}

impl<T: Tunable> Scratch<T> {
    /// As many sets as move `rotation_bytes`, or as fit in half the free memory, and at least one.
    /// The operation has passed its checks.
    pub fn new(
        operation: &T,
        stream: &Stream,
        workspace_bytes: usize,
        rotation_bytes: usize,
    ) -> Result<Self> {
        let device = stream.device();
        let mut original = *operation;
        let operands = extents(original.parts());
        let touched = operands.iter().map(|operand| operand.touched);
        let call_bytes = touched.fold(0, usize::saturating_add);
        let (layout, regions) = place(operands.into_iter().map(|operand| operand.range))?;

        let workspace = Buffer::uninitialized(device, workspace_bytes)?;
        let room = device.free_bytes()? / 2 / layout.bytes().max(1);
        let sets = if call_bytes < rotation_bytes {
            rotation(call_bytes, rotation_bytes).min(room).max(1)
        } else {
            1
        };
        let mut pool = Pool::new(device, layout, sets)?;
        pool.fill(stream, FILLER)?;

        let mut operations = vec![*operation; sets];
        for (set, operation) in operations.iter_mut().enumerate() {
            for operand in extents(operation.parts()) {
                let region = regions.iter().rfind(|r| r.start <= operand.range.start);
                let shift = region.map_or(0, |region| region.offset as i128 - region.start);
                *operand.address = pool.base(set) + (*operand.address as i128 + shift) as u64;
            }
            let parts = operation.parts();
            if let Some(slot) = parts.workspace {
                *slot = (workspace_bytes > 0).then(|| workspace.as_raw());
            }
            if let Some(indices) = parts.indices.filter(|indices| indices.array.len > 0) {
                let (address, bytes) = (indices.array.address, scattered(&indices));
                // SAFETY: the array has just been moved into the pool, and has this many bytes.
                dispatch!(device.backend(), gpu => unsafe { gpu.write(stream.handle(), address, &bytes) })?;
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
        let operation = super::with_plan(&self.operations[set], Some(plan));
        // SAFETY: every operand is memory of `self`, which only this stream uses. Freeing it waits
        // for the kernels.
        unsafe { operation.launch(stream) }
    }
}

/// The bytes of one operand.
struct Extent<'a> {
    address: &'a mut u64,
    range: Range<i128>,
    touched: usize,
}

/// Those of the operands that have elements, apart from the workspace.
fn extents(parts: Parts<'_>) -> Vec<Extent<'_>> {
    let indices = parts.indices.map(|indices| indices.array);
    let arrays = parts.arrays.into_iter().chain(indices).map(array_extent);
    let matrices = parts.matrices.into_iter().map(matrix_extent);
    let all = arrays.chain(matrices);
    all.filter(|extent| extent.touched > 0).collect()
}

fn array_extent(array: &mut Array) -> Extent<'_> {
    extent(&mut array.address, array.dtype, &[(array.len, 1)])
}

fn matrix_extent(matrix: &mut Matrix) -> Extent<'_> {
    let axes = [
        (matrix.slabs, matrix.slab_stride),
        (matrix.rows, matrix.row_stride),
        (matrix.columns, matrix.column_stride),
    ];
    extent(&mut matrix.address, matrix.dtype, &axes)
}

/// `axes` holds a count and a stride each.
fn extent<'a>(address: &'a mut u64, dtype: DType, axes: &[(usize, i64)]) -> Extent<'a> {
    let size = dtype.size() as i128;
    let mut range = *address as i128..*address as i128 + size;
    let mut touched = dtype.size();
    for &(count, stride) in axes {
        let reach = (count.saturating_sub(1) as i128).saturating_mul(stride as i128 * size);
        range = range.start.saturating_add(reach.min(0))..range.end.saturating_add(reach.max(0));
        touched = touched.saturating_mul(count);
    }
    Extent {
        address,
        range,
        touched,
    }
}

/// The caller's addresses from `start` on lie at `offset` in each set.
#[derive(Debug, PartialEq)]
struct Region {
    start: i128,
    offset: u64,
}

/// The regions in order of address, and the layout of a set that holds them.
fn place(ranges: impl Iterator<Item = Range<i128>>) -> Result<(Layout, Vec<Region>)> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|later, region| {
        let meets = later.start < region.end;
        if meets {
            region.end = region.end.max(later.end);
        }
        meets
    });
    let mut layout = Layout::default();
    let mut regions = Vec::new();
    for Range { start, end } in ranges {
        let lead = start.rem_euclid(ALIGNMENT as i128);
        let bytes = usize::try_from(end.saturating_sub(start).saturating_add(lead));
        let bytes = bytes.map_err(|_| Error::OutOfMemory { bytes: usize::MAX })?;
        let offset = layout.reserve(bytes).saturating_add(lead as u64);
        regions.push(Region { start, offset });
    }
    Ok((layout, regions))
}

/// Valid indices that jump about, and that repeat only once all have been used.
fn scattered(indices: &Indices) -> Vec<u8> {
    const PRIME: u128 = 2_654_435_761;
    let size = indices.array.dtype.size();
    let largest = i64::MAX as u128 >> (64 - 8 * size);
    let limit = (indices.limit as u128).clamp(1, largest);
    let values = (0..indices.array.len as u128).map(|row| match row * PRIME % limit {
        index if Some(index as i64) == indices.ignored => (index + 1) % limit,
        index => index,
    });
    let bytes = values.flat_map(|value| value.to_le_bytes().into_iter().take(size));
    bytes.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negative_strides_reach_below_the_address() {
        let rows = Matrix::new(1000, DType::F16, 3, 4).with_row_stride(-10);
        let mut slabs = rows.with_slabs(2, 100);
        let extent = matrix_extent(&mut slabs);
        assert_eq!((extent.range, extent.touched), (960..1208, 48));
    }

    #[test]
    fn ranges_that_meet_move_together_and_keep_their_alignment() {
        let ranges = [9002..9010, 514..1000, 600..700, 900..1100];
        let (layout, regions) = place(ranges.into_iter()).unwrap();
        let regions: Vec<_> = regions.iter().map(|r| (r.start, r.offset)).collect();
        assert_eq!(regions, [(514, 2), (9002, 768 + 9002 % 256)]);
        assert_eq!(layout.bytes(), 1024);
    }

    #[test]
    fn indices_are_in_range_and_never_ignored() {
        let values = |dtype, ignored| {
            let array = &mut Array::new(0, dtype, 10);
            let limit = 10;
            let bytes = scattered(&Indices {
                array,
                limit,
                ignored,
            });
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
