//! Factors in FP8, and the scales that travel with their panels.

use crate::{F32, Input, Panel, Source, Tile, ring::Ring};
use rowfuse_device::{hint, shared, tma, warp};

/// The values along K that share a scale. They make one step.
pub const SCALED_BLOCK: u32 = 128;

/// What the values of two factors in E4M3 are multiplied by. Each matrix has a row for each step, and
/// must be [aligned](Input::is_aligned).
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scales {
    /// A column for each row of `a`, padded to a multiple of 128.
    pub a: Input<F32>,
    /// A column for each 128 rows of `b`. If this is a stack, a tile takes its group's.
    pub b: Input<F32>,
}

/// A source for [`Wgmma<4>`](crate::Wgmma), whose steps are in FP8 as far as it has scales. In those,
/// each element of a panel is two values in E4M3. No factor is transposed.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Scaled<S> {
    pub factors: S,
    pub scales: Scales,
}

impl<S: Source> Source for Scaled<S> {
    type Element = S::Element;
    const IS_SCALED: bool = true;

    fn scales(&self) -> Option<Scales> {
        Some(self.scales)
    }

    fn transposed(&self) -> [bool; 2] {
        [false; 2]
    }

    fn is_aligned(&self) -> bool {
        self.factors.is_aligned()
    }

    fn end_of_run(&self, step: u32) -> u32 {
        match (self.factors.end_of_run(step), self.scales.steps()) {
            (end, scaled) if step < scaled => end.min(scaled),
            (end, _) => end,
        }
    }

    #[inline(always)]
    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<S::Element> {
        self.factors.a(tile, index, step)
    }

    #[inline(always)]
    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<S::Element> {
        self.factors.b(tile, index, step)
    }
}

impl Scales {
    const A_BYTES: u32 = 4 * SCALED_BLOCK;
    /// What a stage has beside its panels: the scales of `a`, and a line that starts with four of `b`'s.
    pub(crate) const STAGE_BYTES: u32 = Self::A_BYTES + tma::ROW_BYTES;

    pub(crate) fn steps(&self) -> u32 {
        self.a.size()[0]
    }

    /// What fetcher `index` copies for a tile, from `step` on.
    #[inline(always)]
    pub(crate) fn run(&self, index: u32, tile: &Tile, step: u32) -> ScaleRun {
        let is_b = index == 2;
        let placed = self.a.unless(is_b, self.b.of_group(tile.group)).0;
        let (column, count) = match is_b {
            true => (tile.column / SCALED_BLOCK, 4),
            false => (tile.row, SCALED_BLOCK),
        };
        assert!(
            placed.alignment == 16 && placed.columns >= count && placed.rows >= self.steps(),
            "the scales do not suit the factors"
        );
        // A cluster's second tile may lie beyond the edge.
        let column = (column & !3).min(placed.columns - count);
        ScaleRun {
            address: placed.unchecked_address::<F32>([step, column]),
            stride_bytes: placed.stride_bytes,
            bytes: if index > 0 && step < self.steps() {
                4 * count
            } else {
                0
            },
        }
    }

    /// Where a stage has the scale of this lane's upper row, and that of the tile's first columns.
    #[inline(always)]
    pub(crate) fn offsets(tile: &Tile, top: u32) -> [u32; 2] {
        let row = top + hint::unhoisted(warp::lane_id()) / 4;
        [
            4 * row,
            Self::A_BYTES + 4 * ((tile.column / SCALED_BLOCK) & 2),
        ]
    }

    /// For each half of a tile's columns, the factors of this lane's two rows.
    #[inline(always)]
    pub(crate) fn read(ring: &Ring, [a, b]: [u32; 2]) -> [[f32; 2]; 2] {
        // SAFETY: the offsets are within the stage's scales.
        let scale = |offset| f32::from_bits(unsafe { shared::load_word(ring.scales() + offset) });
        let rows = [a, a + 4 * 8].map(scale);
        [b, b + 4]
            .map(scale)
            .map(|of_b| rows.map(|of_a| of_a * of_b))
    }
}

/// A fetcher's share of the scales, along K.
pub(crate) struct ScaleRun {
    address: u64,
    stride_bytes: i64,
    /// It may be 0.
    pub bytes: u32,
}

impl ScaleRun {
    pub const NONE: Self = Self {
        address: 0,
        stride_bytes: 0,
        bytes: 0,
    };

    /// Starts to fill the stage's, and goes on to the next step.
    #[inline(always)]
    pub fn fetch(&mut self, ring: &Ring) {
        if self.bytes > 0 {
            let to = ring.scales()
                + if self.bytes == Scales::A_BYTES {
                    0
                } else {
                    Scales::A_BYTES
                };
            // SAFETY: `Scales::run` has checked the matrix, and a run ends where its rows do.
            unsafe { tma::load_bytes(self.address, self.bytes, to, ring.full()) };
            self.address = self.address.wrapping_add_signed(self.stride_bytes);
        }
    }
}
