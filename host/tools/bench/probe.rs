//! Reads samples of a cell's operands back to the host.

use super::failure::Failure;
use crate::{
    Buffer, DType, Stream,
    raw::{Array, Matrix},
    spec::{
        reference::{decode, decode_one},
        tables::{as_row, flat, table, thread_for_each},
    },
};
use rowfuse_ops::launch_entry;
use rowfuse_runtime::timing::Pool;
use tool_kernels::bench::data::{COLUMN, ColumnArgs};

/// The longest row or column for which the host can be expected to hold the reference.
pub const MAX_LINE: usize = 1 << 25;
const CHUNK_BYTES: usize = 16 << 20;

/// Its matrices have no gaps, and lie in the pool.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub stream: &'a Stream,
    pub pool: &'a Pool,
}

impl Probe<'_> {
    pub fn array(self, array: Array) -> Result<Vec<f64>, Failure> {
        let bytes = array.len * array.dtype.size();
        let bytes = self.pool.read(self.stream, array.address, bytes)?;
        Ok(decode(array.dtype, &bytes))
    }

    pub fn element(self, array: Array, index: usize) -> Result<f64, Failure> {
        Ok(self.array(part(array, index, 1))?[0])
    }

    pub fn row(self, matrix: Matrix, row: usize) -> Result<Vec<f64>, Failure> {
        self.array(part(flat(matrix), row * matrix.columns, matrix.columns))
    }

    /// The columns, gathered on the device so that the rest of the matrix stays there.
    pub fn columns(self, matrix: Matrix, columns: &[usize]) -> Result<Vec<Vec<f64>>, Failure> {
        let size = matrix.dtype.size();
        assert!(self.pool.contains(matrix.address, flat(matrix).len * size));
        let gathered = Buffer::<u8>::uninitialized(self.stream.device(), matrix.rows * size)?;
        let out = table(as_row(Array::new(
            gathered.as_raw().address,
            matrix.dtype,
            matrix.rows,
        )));
        let grid = thread_for_each(out.columns);
        let gather = |&column: &usize| {
            let args = ColumnArgs {
                table: table(matrix),
                out,
                column: column as u32,
            };
            // SAFETY: the pool holds the matrix, and `gathered` holds one column of it.
            unsafe { launch_entry(self.stream, &COLUMN, DType::F32, &grid, args) }?;
            Ok(decode(matrix.dtype, &gathered.to_vec(self.stream)?))
        };
        columns.iter().map(gather).collect()
    }

    /// The largest magnitude in a whole FP8 matrix, or NaN if it holds one.
    pub fn largest_fp8(self, matrix: Matrix) -> Result<f64, Failure> {
        const SIGNS: u64 = u64::from_ne_bytes([0x80; 8]);
        let (len, mut largest) = (flat(matrix).len, 0_u8);
        for start in (0..len).step_by(CHUNK_BYTES) {
            let address = matrix.address + start as u64;
            let bytes = self
                .pool
                .read(self.stream, address, CHUNK_BYTES.min(len - start))?;
            let (words, rest) = bytes.as_chunks::<8>();
            let raise =
                |largest, bytes: &[u8]| bytes.iter().fold(largest, |a: u8, b| a.max(b & 0x7F));
            for word in words {
                // Eight bytes at a time: only a magnitude above `largest` carries into its sign.
                let gaps = u64::from_ne_bytes([0x7F - largest; 8]);
                if ((u64::from_ne_bytes(*word) & !SIGNS) + gaps) & SIGNS != 0 {
                    largest = raise(largest, word);
                }
            }
            largest = raise(largest, rest);
        }
        Ok(decode_one(matrix.dtype, &[largest]))
    }
}

/// `len` elements from `start` on.
pub fn part(array: Array, start: usize, len: usize) -> Array {
    Array::new(
        array.address + (start * array.dtype.size()) as u64,
        array.dtype,
        len,
    )
}
