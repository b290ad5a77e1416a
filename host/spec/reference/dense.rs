//! Matrices, and their products as the tensor cores sum them.

use super::Approx;
use rowfuse_runtime::DType;

/// A matrix, row after row.
#[derive(Clone, Debug)]
pub struct Dense<T = Approx> {
    pub size: [usize; 2],
    pub values: Vec<T>,
}

impl<T: Copy> Dense<T> {
    pub fn from_fn(size @ [rows, columns]: [usize; 2], at: impl Fn(usize, usize) -> T) -> Self {
        let values = (0..rows * columns).map(|index| at(index / columns, index % columns));
        let values = values.collect();
        Self { size, values }
    }

    pub fn at(&self, row: usize, column: usize) -> T {
        self.values[row * self.size[1] + column]
    }

    pub fn row(&self, row: usize) -> &[T] {
        &self.values[row * self.size[1]..][..self.size[1]]
    }

    pub fn map<U>(&self, change: impl Fn(T) -> U) -> Dense<U> {
        let (size, values) = (self.size, self.values.iter().map(|&it| change(it)));
        let values = values.collect();
        Dense { size, values }
    }

    /// These of its rows.
    pub fn picked(&self, rows: &[usize]) -> Self {
        Self::from_fn([rows.len(), self.size[1]], |row, at| self.at(rows[row], at))
    }

    /// The part of this size whose first element is at `first`.
    pub fn part(&self, first: [usize; 2], size: [usize; 2]) -> Self {
        Self::from_fn(size, |row, at| self.at(first[0] + row, first[1] + at))
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn([self.size[1], self.size[0]], |row, at| self.at(at, row))
    }

    pub fn transposed_if(self, is_wanted: bool) -> Self {
        if is_wanted { self.transposed() } else { self }
    }

    /// With `other` below it, or along axis 1, to its right.
    pub fn joined(self, other: Option<Self>, axis: usize) -> Self {
        let (Some(other), mut size) = (other, self.size) else {
            return self;
        };
        size[axis] += other.size[axis];
        Self::from_fn(size, |row, at| match self.size {
            [rows, _] if row >= rows => other.at(row - rows, at),
            [_, columns] if at >= columns => other.at(row, at - columns),
            _ => self.at(row, at),
        })
    }

    /// `self · otherᵀ + bias`.
    pub fn times(&self, other: &Dense<f64>, bias: Option<&[f64]>) -> Dense
    where
        T: Into<Approx>,
    {
        assert_eq!(self.size[1], other.size[1]);
        let own = self.map(Into::into);
        Dense::from_fn([self.size[0], other.size[0]], |row, at| {
            let sum = dot(own.row(row), other.row(at));
            bias.map_or(sum, |bias| sum + bias[at])
        })
    }
}

impl Dense {
    pub fn rounded_to(&self, dtype: DType) -> Self {
        self.map(|it| it.rounded_to(dtype))
    }
}

/// A tensor core adds 16 exact products to its sum at a time. It cuts off what does not fit, so the
/// errors of those steps need not cancel.
fn dot(one: &[Approx], other: &[f64]) -> Approx {
    let (mut sum, mut magnitudes, mut inherited) = (0.0_f64, 0.0, 0.0);
    for (one, other) in one.chunks(16).zip(other.chunks(16)) {
        magnitudes += sum.abs();
        for (one, other) in one.iter().zip(other) {
            let product = one.value * other;
            sum += product;
            magnitudes += product.abs();
            inherited += one.error * other.abs();
        }
    }
    let error = inherited + 4.0 * f64::from(f32::EPSILON) * magnitudes;
    Approx::computed(sum, error, 1.0)
}
