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

    /// Says that a strip of so many fragments will be finished at `place`. It is the time to
    /// [prefetch](crate::Input::prefetch).
    fn expect(&self, _place: [u32; 2], _fragments: u32) {}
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
    /// Where the strip that starts `down` rows into the tile lies in the result, if it is the tile's.
    #[inline(always)]
    pub(crate) fn place_of(&self, down: u32) -> Option<[u32; 2]> {
        let row = self.row + down;
        (row < self.end_row).then_some([row.wrapping_add(self.shift), self.column])
    }

    /// Hands that strip to the epilogue.
    #[inline(always)]
    pub(crate) fn finish<const PANELS: usize>(
        &self,
        down: u32,
        sums: &[Sums; PANELS],
        epilogue: &impl Epilogue,
        writer: &mut Writer,
    ) {
        if let Some([row, column]) = self.place_of(down) {
            let strip = array::from_fn::<_, PANELS, _>(|panel| Fragment {
                values: sums[panel],
                place: [row, column + panel as u32 * PANEL],
            });
            epilogue.finish(self, strip, writer);
        }
    }
}
