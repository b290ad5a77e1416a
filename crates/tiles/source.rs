//! Where a product's factors come from.

use crate::{Bf16, F16, Input, PANEL, Tile};
use rowfuse_device::mma::Half;
use rowfuse_rows::Float;

/// A type that the tensor cores multiply.
pub trait Factor: Float {
    /// Its name in the device layer.
    const HALF: Half;
}

impl Factor for F16 {
    const HALF: Half = Half::F16;
}

impl Factor for Bf16 {
    const HALF: Half = Half::Bf16;
}

/// 64 x 64 elements of a matrix, with zeros for those beyond its edges.
#[derive(Clone, Copy)]
pub struct Panel<T> {
    /// Any matrix: the panels of one tile may come from several.
    pub matrix: Input<T>,
    /// The first row and column.
    pub place: [u32; 2],
}

impl<T> Panel<T> {
    /// Step `step` along K, of the 64 rows of a factor from `first` on. The matrix holds that factor,
    /// or its transpose.
    #[inline(always)]
    pub fn of(matrix: Input<T>, is_transposed: bool, first: u32, step: u32) -> Self {
        let k = step * PANEL;
        let place = if is_transposed {
            [k, first]
        } else {
            [first, k]
        };
        Self { matrix, place }
    }
}

/// Gives the panels that each step of a tile multiplies. Panel `index` of `a` makes 64 rows of the
/// tile, and that of `b` 64 columns.
pub trait Source {
    /// The type of both factors.
    type Element: Factor;

    /// For `a` and for `b`: whether K runs down a panel's columns, and not along its rows.
    fn transposed(&self) -> [bool; 2];
    /// Whether [`Input::is_aligned`] holds of every panel's matrix, and each panel starts on a
    /// multiple of eight columns. [`Mma`](crate::Mma) is far slower if not, and panics on a false yes.
    fn is_aligned(&self) -> bool;
    /// A panel of the left factor.
    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element>;
    /// A panel of the right factor.
    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element>;
}

/// The plain source: `a` of M x K and `b` of N x K.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Factors<T> {
    a: Input<T>,
    b: Input<T>,
    transposed: [bool; 2],
}

impl<T> Factors<T> {
    /// For `a · bᵀ`.
    #[inline(always)]
    pub fn new(a: Input<T>, b: Input<T>) -> Self {
        let transposed = [false; 2];
        Self { a, b, transposed }
    }

    /// Says whether `a` is stored as K x M, and whether `b` is stored as K x N.
    #[inline(always)]
    pub fn with_transposed(self, transposed: [bool; 2]) -> Self {
        Self { transposed, ..self }
    }
}

impl<T: Factor> Source for Factors<T> {
    type Element = T;

    fn transposed(&self) -> [bool; 2] {
        self.transposed
    }

    fn is_aligned(&self) -> bool {
        self.a.is_aligned() && self.b.is_aligned()
    }

    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        Panel::of(self.a, self.transposed[0], tile.row + index * PANEL, step)
    }

    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        Panel::of(
            self.b,
            self.transposed[1],
            tile.column + index * PANEL,
            step,
        )
    }
}
