//! The matrices of a product as a kernel takes them, and their tensor maps.

use crate::{Device, Error, Matrix, Result};
use rowfuse_device::tma::{MAX_MAPS, Mapped, TensorMap};
use rowfuse_tiles::{Fragment, PANEL, Placed};

/// The most rows, and the most columns. Kernels count both in 32 bits, and look some way ahead.
const LIMIT: usize = 1 << 30;

/// The tensor maps of one launch. They travel with it by value, so a graph may capture them.
#[derive(Clone, Copy, Debug, Default)]
pub struct TensorMaps {
    maps: [Mapped; MAX_MAPS],
    len: usize,
}

impl TensorMaps {
    /// Whether TMA can read a matrix: 16-bit values, in rising rows that start on multiples of 16 bytes.
    #[inline]
    pub fn can_map(matrix: &Matrix) -> bool {
        let flat = matrix.flattened();
        let is_spaced =
            flat.rows == 1 || (1..1 << 39).contains(&flat.row_stride) && flat.row_stride % 8 == 0;
        flat.dtype.size() == 2
            && (flat.slabs, flat.column_stride) == (1, 1)
            && (1..=LIMIT).contains(&flat.rows)
            && (1..=LIMIT).contains(&flat.columns)
            && flat.address.is_multiple_of(16)
            && is_spaced
    }

    /// Adds a map with boxes of `box_rows`, from 1 to 256, of a matrix that [can have one](Self::can_map).
    pub fn add(
        &mut self,
        argument: &'static str,
        matrix: &Matrix,
        box_rows: u32,
    ) -> Result<TensorMap> {
        if !Self::can_map(matrix) || !(1..=256).contains(&box_rows) {
            return Err(Error::invalid(argument, "TMA cannot take it"));
        }
        let Some(free) = self.maps.get_mut(self.len) else {
            let reason = format!("a launch has at most {MAX_MAPS} tensor maps");
            return Err(Error::invalid(argument, reason));
        };
        let flat = matrix.flattened();
        let stride = match flat.rows {
            1 => flat.columns.next_multiple_of(8) as u64,
            _ => flat.row_stride as u64,
        };
        *free = Mapped {
            address: flat.address,
            rows: flat.rows as u32,
            columns: flat.columns as u32,
            stride_bytes: 2 * stride,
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
        matrix: &Matrix,
    ) -> Result<Placed> {
        let placed = Self::unmapped(argument, matrix)?;
        self.with_map(device, placed, argument, matrix, PANEL)
    }

    /// The same for an [`Output`](rowfuse_tiles::Output).
    pub fn output(
        &mut self,
        device: &Device,
        argument: &'static str,
        matrix: &Matrix,
    ) -> Result<Placed> {
        match Self::unmapped(argument, matrix)? {
            // TMA is given only whole packets to write.
            placed if placed.alignment < 16 => Ok(placed),
            placed => self.with_map(device, placed, argument, matrix, Fragment::ROWS),
        }
    }

    /// For either, where no map is wanted.
    pub fn unmapped(argument: &'static str, matrix: &Matrix) -> Result<Placed> {
        let flat = matrix.flattened();
        if (flat.slabs, flat.column_stride) != (1, 1) && !flat.is_empty() {
            let reason = "its rows must be evenly spaced, and its column stride 1";
            return Err(Error::invalid(argument, reason));
        }
        if flat.total_rows().max(flat.columns) > LIMIT {
            return Err(Error::invalid(
                argument,
                "it has more than 2^30 rows or columns",
            ));
        }
        let size = flat.dtype.size();
        let stride_bytes = flat.row_stride.wrapping_mul(size as i64);
        let bits = flat.address | stride_bytes as u64 | (flat.columns * size) as u64 | 16;
        Ok(Placed {
            address: flat.address,
            stride_bytes,
            rows: flat.total_rows() as u32,
            columns: flat.columns as u32,
            alignment: 1 << bits.trailing_zeros(),
            has_map: false,
            // SAFETY: it is never used.
            map: unsafe { TensorMap::new(0) },
        })
    }

    fn with_map(
        &mut self,
        device: &Device,
        mut placed: Placed,
        argument: &'static str,
        matrix: &Matrix,
        box_rows: u32,
    ) -> Result<Placed> {
        if device.info().has_wgmma() && Self::can_map(matrix) {
            (placed.map, placed.has_map) = (self.add(argument, matrix, box_rows)?, true);
        }
        Ok(placed)
    }

    pub(crate) fn as_slice(&self) -> &[Mapped] {
        &self.maps[..self.len]
    }
}
