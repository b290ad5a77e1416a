//! What happens to the sums.

use crate::{Fragment, PANEL, Tile, Writer};
use core::array;
use rowfuse_device::wgmma::Sums;

/// Takes a tile's sums, while they are still in registers. Any closure of a [`Fragment`] and a
/// [`Writer`] is one.
pub trait Epilogue {
    /// Lets the engine round the sums to the factors' type, which leaves a long epilogue more registers.
    const ROUNDS_FIRST: bool = false;

    /// `strip` is 16 rows of the tile, from left to right: a fragment for each panel of `b`. All the
    /// lanes of a warp call this together. The tile may reach beyond the result's edges.
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    );
}

impl<F: Fn(Fragment, &mut Writer)> Epilogue for F {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        _: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        for fragment in &strip {
            self(*fragment, writer);
        }
    }
}

impl Tile {
    /// Hands the epilogue the strip that starts `down` rows into the tile, if that is the tile's.
    #[inline(always)]
    pub(crate) fn finish<const PANELS: usize>(
        &self,
        down: u32,
        sums: &[Sums; PANELS],
        epilogue: &impl Epilogue,
        writer: &mut Writer,
    ) {
        if self.row + down < self.end_row {
            let (row, column) = ((self.row + down).wrapping_add(self.shift), self.column);
            let strip = array::from_fn::<_, PANELS, _>(|panel| Fragment {
                values: sums[panel],
                place: [row, column + panel as u32 * PANEL],
            });
            epilogue.finish(self, strip, writer);
        }
    }
}
