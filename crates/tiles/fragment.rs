//! What an epilogue computes on.

use core::{array, marker::PhantomData, ops::Add};
use rowfuse_device::{hint, warp::lane_id, wgmma::Sums};
use rowfuse_rows::{Float, Vector};

/// 16 rows and 64 columns of f32, in the registers of a warp. Four neighbouring lanes share a row.
#[derive(Clone, Copy)]
pub struct Fragment {
    /// This lane's. [`place_of`](Self::place_of) says where each lies.
    pub values: Sums,
    /// The first row and column of the whole fragment. It is stored there.
    pub place: [u32; 2],
}

impl Fragment {
    /// The number of rows.
    pub const ROWS: u32 = 16;

    /// One that is all 0.
    #[inline(always)]
    pub fn zeros(place: [u32; 2]) -> Self {
        let values = [0.0; _];
        Self { values, place }
    }

    /// The row and the column of this lane's value `index`.
    #[inline(always)]
    pub fn place_of(&self, index: usize) -> [u32; 2] {
        // What follows from the lane would otherwise hold registers all through the main loop.
        let (lane, index) = (hint::unhoisted(lane_id()), index as u32);
        [
            self.place[0] + lane / 4 + index / 2 % 2 * 8,
            self.place[1] + lane % 4 * 2 + index / 4 * 8 + index % 2,
        ]
    }

    /// Changes each value.
    #[inline(always)]
    pub fn map(self, change: impl Fn(f32) -> f32) -> Self {
        self.zip(self, |value, _| change(value))
    }

    /// Combines each value with that of `other` at the same offset. The result keeps this one's place.
    #[inline(always)]
    pub fn zip(self, other: Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        let values = array::from_fn(|index| combine(self.values[index], other.values[index]));
        Self { values, ..self }
    }

    /// The same, eight values at a time, for formulas that are written for rows.
    #[inline(always)]
    pub fn map_vectors<T: Float>(self, change: impl Fn(Vector<T>) -> Vector<T>) -> Self {
        let mut values = self.values;
        for part in values.chunks_exact_mut(T::LANES) {
            let changed = change(Vector::from_fn(|lane| part[lane]));
            (0..T::LANES).for_each(|lane| part[lane] = changed.lane(lane));
        }
        Self { values, ..self }
    }

    /// Each pair of neighbouring values, rounded to 16 bits.
    #[inline(always)]
    pub(crate) fn pack<T: Float>(&self) -> [u32; 16] {
        array::from_fn(|word| T::pack(&self.values[2 * word..]))
    }

    /// The same values at another place.
    #[inline(always)]
    pub fn at(self, place: [u32; 2]) -> Self {
        Self { place, ..self }
    }
}

impl Add for Fragment {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, f32::add)
    }
}

/// A fragment in 16 bits. An epilogue that is short of registers fills it a square at a time.
#[derive(Clone, Copy)]
pub struct Rounded<T> {
    pub(crate) words: [u32; 16],
    pub(crate) place: [u32; 2],
    element: PhantomData<T>,
}

impl<T: Float> Rounded<T> {
    /// One that is all 0.
    #[inline(always)]
    pub fn zeros(place: [u32; 2]) -> Self {
        let (words, element) = ([0; _], PhantomData);
        Self {
            words,
            place,
            element,
        }
    }

    /// The whole of a fragment.
    #[inline(always)]
    pub fn of(fragment: Fragment) -> Self {
        Self {
            words: fragment.pack::<T>(),
            ..Self::zeros(fragment.place)
        }
    }

    /// Sets this lane's eight values from `8 * at` on, which lie in 16 of the columns.
    #[inline(always)]
    pub fn set_square(&mut self, at: usize, values: Vector<T>) {
        self.words.as_chunks_mut().0[at] = values.pack::<T>(0);
    }

    /// Those values, as they were rounded.
    #[inline(always)]
    pub fn square(&self, at: usize) -> Vector<T> {
        Vector::unpack(self.words.as_chunks().0[at])
    }
}
