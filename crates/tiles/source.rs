//! Where a product's factors come from.

use crate::{Bf16, F16, Input, PANEL, Scales, Tile};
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
    /// Only [`Scaled`](crate::Scaled) is.
    #[doc(hidden)]
    const IS_SCALED: bool = false;

    #[doc(hidden)]
    fn scales(&self) -> Option<Scales> {
        None
    }

    /// For `a` and for `b`: whether K runs down a panel's columns, and not along its rows.
    fn transposed(&self) -> [bool; 2];
    /// Whether [`Input::is_aligned`] holds of every panel's matrix, and each panel starts on a
    /// multiple of eight columns. [`Mma`](crate::Mma) is far slower if not, and panics on a false yes.
    fn is_aligned(&self) -> bool;
    /// A panel of the left factor.
    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element>;
    /// A panel of the right factor.
    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element>;

    /// Until this step, each panel from `step` on is followed by the next along K in its matrix. An
    /// engine need not ask for those, and a long run saves it the time.
    fn end_of_run(&self, step: u32) -> u32 {
        step + 1
    }
}

/// The plain source: `a` of M x K and `b` of N x K. If `b` is a stack, a tile takes its group's.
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

    fn end_of_run(&self, _: u32) -> u32 {
        u32::MAX
    }

    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        Panel::of(self.a, self.transposed[0], tile.row + index * PANEL, step)
    }

    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        Panel::of(
            self.b.of_group(tile.group),
            self.transposed[1],
            tile.column + index * PANEL,
            step,
        )
    }
}

/// The sum of two products, as one that has the steps of both. They have the same layouts.
#[derive(Clone, Copy)]
pub struct Chained<First, Second> {
    /// The source of the first steps.
    pub first: First,
    /// Their number.
    pub steps: u32,
    /// The source of the others, such as an adapter of low rank.
    pub second: Second,
}

impl<First: Source, Second: Source<Element = First::Element>> Source for Chained<First, Second> {
    type Element = First::Element;
    const IS_SCALED: bool = {
        assert!(
            !First::IS_SCALED && !Second::IS_SCALED,
            "put `Scaled` around the chain"
        );
        false
    };

    fn transposed(&self) -> [bool; 2] {
        self.first.transposed()
    }

    fn is_aligned(&self) -> bool {
        self.first.is_aligned() && self.second.is_aligned()
    }

    fn end_of_run(&self, step: u32) -> u32 {
        match step.checked_sub(self.steps) {
            None => self.first.end_of_run(step).min(self.steps),
            Some(step) => self.second.end_of_run(step).saturating_add(self.steps),
        }
    }

    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element> {
        match step.checked_sub(self.steps) {
            None => self.first.a(tile, index, step),
            Some(step) => self.second.a(tile, index, step),
        }
    }

    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<Self::Element> {
        match step.checked_sub(self.steps) {
            None => self.first.b(tile, index, step),
            Some(step) => self.second.b(tile, index, step),
        }
    }
}
