//! Factors in E4M3, and their products.

use super::{Approx, Dense, round};
use crate::{DType, Scaling};

const BLOCK: usize = 128;

/// A factor whose values are known, or lie in a range.
pub struct Scaled {
    /// Each times its scale.
    pub values: Dense,
    /// For each row and each 128 columns. Of two that are possible, it is the greater.
    pub scales: Dense<f64>,
}

/// The least power of two, from 2^-126, that brings `largest` within 448.
fn scale_for(largest: f64) -> f64 {
    (largest / 448.0).log2().ceil().max(-126.0).exp2()
}

impl Scaled {
    /// What a cast makes of `matrix`.
    pub fn of<T: Copy + Into<Approx>>(matrix: &Dense<T>, scaling: Scaling) -> Self {
        let (matrix, [rows, columns]) = (matrix.map(Into::<Approx>::into), matrix.size);
        let height = if scaling == Scaling::Rows { 1 } else { BLOCK };
        let size = [rows.div_ceil(height), columns.div_ceil(BLOCK)];
        let possible = Dense::from_fn(size, |down, across| {
            let first = [down * height, across * BLOCK];
            let block = matrix.part(
                first,
                [height.min(rows - first[0]), BLOCK.min(columns - first[1])],
            );
            [-1.0, 1.0].map(|side| {
                let magnitudes = block
                    .values
                    .iter()
                    .map(|it| it.value.abs() + side * it.error);
                scale_for(magnitudes.fold(0.0, f64::max))
            })
        });
        let values = Dense::from_fn(matrix.size, |row, at| {
            let (own, scales) = (matrix.at(row, at), possible.at(row / height, at / BLOCK));
            let [one, other] = scales.map(|scale| {
                let end = |error: f64| scale * round(DType::E4M3, (own.value + error) / scale);
                Approx::between(end(-own.error), end(own.error))
            });
            one.or(other)
        });
        let scales = Dense::from_fn([rows, size[1]], |row, step| {
            possible.at(row / height, step)[1]
        });
        Self { values, scales }
    }

    /// One that a cast has made.
    pub fn given(values: &Dense<f64>, scales: &Dense<f64>, scaling: Scaling) -> Self {
        let height = if scaling == Scaling::Rows { 1 } else { BLOCK };
        let size = [values.size[0], scales.size[0]];
        let scales = Dense::from_fn(size, |row, step| scales.at(step, row / height));
        let values = Dense::from_fn(values.size, |row, at| {
            Approx::exact(values.at(row, at) * scales.at(row, at / BLOCK))
        });
        Self { values, scales }
    }

    /// What a cast stores of it: the values and the scales, each with its padding.
    pub fn stored(&self, scaling: Scaling) -> [Dense; 2] {
        let ([rows, columns], [size, of_scales]) =
            (self.values.size, scaling.sizes(self.values.size));
        let values = Dense::from_fn(size, |row, at| match at < columns {
            true => {
                let (it, scale) = (self.values.at(row, at), self.scales.at(row, at / BLOCK));
                let value = if it.value == 0.0 {
                    0.0
                } else {
                    it.value / scale
                };
                Approx {
                    value,
                    error: it.error / scale,
                }
            }
            false => Approx::exact(0.0),
        });
        let (height, padding) = match scaling {
            Scaling::Rows => (1, scale_for(0.0)),
            Scaling::Blocks => (BLOCK, 1.0),
        };
        let scale = |step, at| match at * height {
            row if row < rows => self.scales.at(row, step),
            _ => padding,
        };
        [values, Dense::from_fn(of_scales, scale).map(Approx::exact)]
    }

    /// `self · otherᵀ + bias`. A tensor core adds 32 products to its sum at a time, and cuts each to the
    /// 14 bits of the largest. It takes a subnormal factor to be as large as the least normal one.
    pub fn times(&self, other: &Self, bias: Option<&[f64]>) -> Dense {
        let (depth, cut) = (self.values.size[1], 35.0 * (-13.0_f64).exp2());
        Dense::from_fn([self.values.size[0], other.values.size[0]], |row, at| {
            let mut total = Approx::exact(bias.map_or(0.0, |bias| bias[at]));
            for first in (0..depth).step_by(BLOCK) {
                let [one, two] = [(self, row), (other, at)].map(|(it, row)| {
                    (
                        &it.values.row(row)[first..depth.min(first + BLOCK)],
                        it.scales.at(row, first / BLOCK) / 64.0,
                    )
                });
                let (mut sum, mut error) = (0.0_f64, 0.0);
                for (ones, twos) in one.0.chunks(32).zip(two.0.chunks(32)) {
                    let mut largest = sum.abs() + error;
                    for (a, b) in ones.iter().zip(twos) {
                        let [most_a, most_b] = [a, b].map(|it| it.value.abs() + it.error);
                        largest = largest.max(most_a.max(one.1) * most_b.max(two.1));
                        sum += a.value * b.value;
                        error += a.error * most_b + b.error * a.value.abs();
                    }
                    error += cut * largest.max(sum.abs());
                }
                total = total + Approx::computed(sum, error, 2.0);
            }
            total
        })
    }
}
