//! Up to three matrices that a product takes for one, as those of q, k and v.

use core::marker::PhantomData;
use rowfuse_device::hint;
use rowfuse_tiles::{Bf16, Factor, Input, PANEL, Panel, Source, Tile};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Joined<M> {
    pub parts: [M; 3],
    /// Where the second and the third start: multiples of a panel, or `u32::MAX` for one that is absent.
    pub starts: [u32; 2],
}

impl<M: Copy> Joined<M> {
    /// The part that has `place`, and the place in it. The parts lie below each other, or side by side.
    /// `first` stands for the first, and `unless` is the matrices' own.
    #[inline(always)]
    pub fn find(
        &self,
        first: M,
        unless: impl Fn(M, bool, M) -> M,
        is_down: bool,
        [row, column]: [u32; 2],
    ) -> (M, [u32; 2]) {
        let (at, [second, third]) = (if is_down { row } else { column }, self.starts);
        let part = unless(
            unless(first, at >= second, self.parts[1]),
            at >= third,
            self.parts[2],
        );
        let start = match at {
            _ if at >= third => third,
            _ if at >= second => second,
            _ => 0,
        };
        match is_down {
            true => (part, [row - start, column]),
            false => (part, [row, column - start]),
        }
    }
}

/// As they are stored, the parts of `x` lie side by side, and those of `weight` below each other.
pub struct JoinedFactors<'a, T> {
    pub x: &'a Joined<Input<Bf16>>,
    pub weight: &'a Joined<Input<Bf16>>,
    pub transposed: [bool; 2],
    pub element: PhantomData<T>,
}

impl<T: Factor> Source for JoinedFactors<'_, T> {
    type Element = T;

    fn transposed(&self) -> [bool; 2] {
        self.transposed
    }

    fn is_aligned(&self) -> bool {
        self.x
            .parts
            .iter()
            .chain(&self.weight.parts)
            .all(Input::is_aligned)
    }

    /// The next joint along K.
    fn end_of_run(&self, step: u32) -> u32 {
        let joints = [
            (self.x.starts, !self.transposed[0]),
            (self.weight.starts, self.transposed[1]),
        ];
        let [of_x, of_weight] = joints.map(|(starts, is_along_k)| {
            match starts.map(|start| hint::unhoisted(start) / PANEL) {
                [second, _] if is_along_k && step < second => second,
                [_, third] if is_along_k && step < third => third,
                _ => u32::MAX,
            }
        });
        of_x.min(of_weight)
    }

    #[inline(always)]
    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        let whole = Panel::of(
            self.x.parts[0],
            self.transposed[0],
            tile.row + index * PANEL,
            step,
        );
        let (matrix, place) = self.x.find(whole.matrix, Input::unless, false, whole.place);
        Panel {
            matrix: matrix.cast(),
            place,
        }
    }

    #[inline(always)]
    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        let first = self.weight.parts[0].of_group(tile.group);
        let whole = Panel::of(first, self.transposed[1], tile.column + index * PANEL, step);
        let (matrix, place) = self.weight.find(first, Input::unless, true, whole.place);
        Panel {
            matrix: matrix.cast(),
            place,
        }
    }
}
