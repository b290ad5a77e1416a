//! The checks of a product's operands. Other operations that multiply use some of them.

use super::{Extras, raw::Linear};
use rowfuse_ops::{checks, product::Product};
use rowfuse_runtime::{Array, DType, Error, Matrix, Result, TensorMaps};
use rowfuse_tiles::PANEL;

/// An operand with its name.
pub type Argument = (&'static str, Option<Matrix>);

pub const HALVES: [DType; 2] = [DType::F16, DType::Bf16];

/// If it is there, it has this type and size, and its rows start and end on multiples of 16 bytes.
pub fn in_packets(
    (name, matrix): Argument,
    dtypes: &[DType],
    [rows, columns]: [usize; 2],
) -> Result<()> {
    let Some(matrix) = matrix else {
        return Ok(());
    };
    checks::dtype(name, matrix.dtype, dtypes)?;
    checks::size(name, &matrix, rows, columns)?;
    let is_rising =
        matrix.total_rows() < 2 || (1..1 << 39).contains(&matrix.flattened().row_stride);
    match matrix.is_empty() || TensorMaps::unmapped(name, &matrix)?.alignment == 16 && is_rising {
        true => Ok(()),
        false => Err(Error::invalid(
            name,
            "its rows must rise, and start and end on multiples of 16 bytes",
        )),
    }
}

/// If it is there, it has one of these types, and this length.
pub fn check_array(
    name: &'static str,
    array: Option<Array>,
    dtypes: &[DType],
    len: usize,
) -> Result<()> {
    array.map_or(Ok(()), |array| {
        checks::dtype(name, array.dtype, dtypes)?;
        checks::length(name, array.len, len)
    })
}

/// The K of a product with an adapter of this rank, which starts on a step of its own.
pub fn depth_with(depth: usize, rank: usize) -> usize {
    if rank == 0 {
        depth
    } else {
        let padded = depth.checked_next_multiple_of(PANEL as usize);
        padded.map_or(usize::MAX, |it| it.saturating_add(rank))
    }
}

/// The rows and columns of some matrices together, which lie along this axis.
pub fn joined_size(parts: [Argument; 3], axis: usize, dtype: DType) -> Result<[usize; 2]> {
    let mut whole: Option<[usize; 2]> = None;
    for (place, (name, part)) in parts.into_iter().enumerate() {
        let Some(part) = part else {
            continue;
        };
        checks::dtype(name, part.dtype, &[dtype])?;
        TensorMaps::unmapped(name, &part)?;
        let mut size = [part.total_rows(), part.columns];
        if let Some(before) = whole {
            checks::present(
                parts[place - 1].0,
                parts[place - 1].1,
                "a later part is given",
            )?;
            if !before[axis].is_multiple_of(PANEL as usize) {
                return Err(Error::invalid(name, "it must start at a multiple of 64"));
            }
            size[1 - axis] = before[1 - axis];
            checks::size(name, &part, size[0], size[1])?;
            size[axis] += before[axis];
        }
        whole = Some(size);
    }
    Ok(whole.unwrap_or_default())
}

fn has_size(argument: &'static str, found: [usize; 2], expected: [usize; 2]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let [expected, found] = [expected, found].map(|[rows, columns]| format!("{rows} x {columns}"));
    Err(Error::Shape {
        argument,
        expected,
        found,
    })
}

impl Linear {
    pub(super) fn xs(&self) -> [Argument; 3] {
        [
            ("x", Some(self.x)),
            ("second_x", self.second_x),
            ("third_x", self.third_x),
        ]
    }

    pub(super) fn weights(&self) -> [Argument; 3] {
        let (second, third) = (self.second_weight, self.third_weight);
        [
            ("weight", Some(self.weight)),
            ("second_weight", second),
            ("third_weight", third),
        ]
    }

    pub(super) fn ys(&self) -> [Argument; 3] {
        [
            ("y", Some(self.y)),
            ("second_y", self.second_y),
            ("third_y", self.third_y),
        ]
    }

    /// M, N and K without the adapter, if the factors are sound.
    pub(super) fn size(&self) -> Result<[usize; 3]> {
        let dtype = self.x.dtype;
        checks::dtype("x", dtype, &HALVES)?;
        let [m, k] = stored(joined_size(self.xs(), 1, dtype)?, self.transposed_x);
        let weight = joined_size(self.weights(), 0, dtype)?;
        let [n, _] = stored(weight, self.transposed_weight);
        has_size("weight", weight, stored([n, k], self.transposed_weight))?;
        Ok([m, n, k])
    }

    pub(crate) fn checked(&self, extras: &Extras) -> Result<Product> {
        let ([m, n, k], dtype, y) = (self.size()?, self.x.dtype, &self.y);
        checks::dtype(
            "y",
            y.dtype,
            &[dtype, DType::F32][usize::from(self.accumulate)..],
        )?;
        has_size(
            "y",
            joined_size(self.ys(), usize::from(!extras.is_y_joined_down), y.dtype)?,
            [m, n],
        )?;
        check_array("bias", self.bias, &[dtype], n)?;
        if self.accumulate {
            checks::absent("residual", self.residual, "`y` is added to")?;
        }
        let reads_matrix = self.accumulate || self.residual.is_some();
        if reads_matrix {
            checks::absent(
                "second_y",
                self.second_y,
                "a `y` that is added to is in one piece",
            )?;
        }
        in_packets(("residual", self.residual), &[y.dtype], [m, n])?;

        let low_rank = [("low_x", self.low_x), ("low_weight", self.low_weight)];
        let rank = (self.low_x.or(self.low_weight)).map_or(0, |it| {
            stored([it.total_rows(), it.columns], self.transposed_x)[1]
        });
        if self.low_x.or(self.low_weight).is_some() {
            let sizes = [
                stored([m, rank], self.transposed_x),
                stored([n, rank], self.transposed_weight),
            ];
            for ((name, matrix), [rows, columns]) in low_rank.into_iter().zip(sizes) {
                let matrix = checks::present(name, matrix, "an adapter has two factors")?;
                checks::dtype(name, matrix.dtype, &[dtype])?;
                checks::size(name, &matrix, rows, columns)?;
            }
        }
        let mut product = Product::new(m, n, depth_with(k, rank));
        let factors = self.xs().into_iter().chain(self.weights()).chain(low_rank);
        product.is_mapped = factors
            .filter_map(|it| it.1)
            .all(|it| TensorMaps::can_map(&it));
        (product.may_cut, product.reads_matrix) = (true, reads_matrix);
        product.engine = extras.engine();
        Ok(product)
    }
}

/// The rows and columns of a matrix as it is stored, or the other way round.
pub fn stored([rows, columns]: [usize; 2], is_transposed: bool) -> [usize; 2] {
    if is_transposed {
        [columns, rows]
    } else {
        [rows, columns]
    }
}
