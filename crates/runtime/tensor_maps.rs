//! The matrices of a product as a kernel takes them, and their tensor maps.

use crate::{Device, Error, Matrix, Result};
use rowfuse_device::tma::{MAX_MAPS, Mapped, TensorMap};
use rowfuse_tiles::{Fragment, PANEL, Placed};

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
const LIMIT: usize = 1 << 30;

/// Matrices of one size, such as the weights of some experts. A tile never reaches from one into the next.
#[derive(Clone, Copy, Debug)]
pub struct Stack {
    /// The first of them.
    pub first: Matrix,
    /// Their number.
    pub count: usize,
    /// The elements from one to the next.
    pub stride: i64,
}

impl From<&Matrix> for Stack {
    #[inline]
    fn from(matrix: &Matrix) -> Self {
        Self {
            first: matrix.flattened(),
            count: 1,
            stride: 0,
        }
    }
}

/// The tensor maps of one launch. They travel with it by value, so a graph may capture them.
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMaps {
    maps: [Mapped; MAX_MAPS],
    len: usize,
}

impl TensorMaps {
    /// Whether TMA can read it: 16-bit values, in rising rows that start on multiples of 16 bytes.
    #[inline]
    pub fn can_map(stack: impl Into<Stack>) -> bool {
        let stack = stack.into();
        let flat = stack.first.flattened();
        let is_spaced = |count: usize, stride: i64| {
            count == 1
                || (2..=LIMIT).contains(&count) && (1..1 << 39).contains(&stride) && stride % 8 == 0
        };
        flat.dtype.size() == 2
            && (flat.slabs, flat.column_stride) == (1, 1)
            && (1..=LIMIT).contains(&flat.columns)
            && flat.address.is_multiple_of(16)
            && is_spaced(flat.rows, flat.row_stride)
            && is_spaced(stack.count, stack.stride)
    }

    /// Adds a map with boxes of `box_rows`, from 1 to 256, of what [can have one](Self::can_map).
    pub fn add(
        &mut self,
        argument: &'static str,
        stack: impl Into<Stack>,
        box_rows: u32,
    ) -> Result<TensorMap> {
        let stack = stack.into();
        if !Self::can_map(stack) || !(1..=256).contains(&box_rows) {
            return Err(Error::invalid(argument, "TMA cannot take it"));
        }
        let Some(free) = self.maps.get_mut(self.len) else {
            let reason = format!("a launch has at most {MAX_MAPS} tensor maps");
            return Err(Error::invalid(argument, reason));
        };
        let flat = stack.first.flattened();
        // The driver checks even a stride that is never stepped over.
        let bytes = |count, stride: i64| match count {
            1 => 2 * flat.columns.next_multiple_of(8) as u64,
            _ => 2 * stride as u64,
        };
        *free = Mapped {
            address: flat.address,
            rows: flat.rows as u32,
            columns: flat.columns as u32,
            stride_bytes: bytes(flat.rows, flat.row_stride),
            slabs: stack.count as u32,
            slab_bytes: bytes(stack.count, stack.stride),
            box_rows,
        };
        self.len += 1;
        // SAFETY: it reaches a kernel only through a launch whose caller vouches for the maps.
        Ok(unsafe { TensorMap::new(self.len - 1) })
    }

    /// For an [`Input`](rowfuse_tiles::Input). It has a map if the device and the matrix allow.
    pub fn input(
        &mut self,
        device: &Device,
        argument: &'static str,
        stack: impl Into<Stack>,
    ) -> Result<Placed> {
        let stack = stack.into();
        let placed = Self::unmapped(argument, stack)?;
        self.with_map(device, placed, argument, stack, PANEL)
    }

    /// The same for an [`Output`](rowfuse_tiles::Output).
    pub fn output(
        &mut self,
        device: &Device,
        argument: &'static str,
        stack: impl Into<Stack>,
    ) -> Result<Placed> {
        let stack = stack.into();
        match Self::unmapped(argument, stack)? {
            // TMA is given only whole packets to write.
            placed if placed.alignment < 16 => Ok(placed),
            placed => self.with_map(device, placed, argument, stack, Fragment::ROWS),
        }
    }

    /// For either, where no map is wanted.
    pub fn unmapped(argument: &'static str, stack: impl Into<Stack>) -> Result<Placed> {
        let stack = stack.into();
        let flat = stack.first.flattened();
        if (flat.slabs, flat.column_stride) != (1, 1) && !flat.is_empty() {
            let reason = "its rows must be evenly spaced, and its column stride 1";
            return Err(Error::invalid(argument, reason));
        }
        if flat.total_rows().max(flat.columns).max(stack.count) > LIMIT {
            return Err(Error::invalid(
                argument,
                "it has more than 2^30 rows or columns",
            ));
        }
        let size = flat.dtype.size();
        let [stride_bytes, slab_bytes] =
            [flat.row_stride, stack.stride].map(|stride| stride.wrapping_mul(size as i64));
        let bits = flat.address | (stride_bytes | slab_bytes) as u64 | (flat.columns * size) as u64;
        Ok(Placed {
            address: flat.address,
            stride_bytes,
            slab_bytes,
            slabs: stack.count as u32,
            rows: if stack.count == 0 {
                0
            } else {
                flat.total_rows() as u32
            },
            columns: flat.columns as u32,
            alignment: 1 << (bits | 16).trailing_zeros(),
            ..Placed::EMPTY
        })
    }

    fn with_map(
        &mut self,
        device: &Device,
        mut placed: Placed,
        argument: &'static str,
        stack: Stack,
        box_rows: u32,
    ) -> Result<Placed> {
        if device.info().has_wgmma() && Self::can_map(stack) {
            (placed.map, placed.has_map) = (self.add(argument, stack, box_rows)?, true);
        }
        Ok(placed)
    }

    pub(crate) fn as_slice(&self) -> &[Mapped] {
        &self.maps[..self.len]
    }
}
