//! Matrices in global memory. They own their edges, their alignment and their 64-bit offsets.

use crate::Fragment;
use core::{array, hint::select_unpredictable, marker::PhantomData};
use rowfuse_device::{Packet, global, hint, tma::TensorMap, wgmma::Sums};
use rowfuse_rows::Float;

/// Where a matrix lies, whatever its type. The runtime's `TensorMaps` makes one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Placed {
    pub address: u64,
    /// From one row to the next.
    pub stride_bytes: i64,
    /// From one matrix of a stack to the next, and their number.
    pub slab_bytes: i64,
    pub slabs: u32,
    pub rows: u32,
    pub columns: u32,
    /// A power of two, up to 16, that divides the address, the strides and the bytes of a row.
    pub alignment: u32,
    pub has_map: bool,
    pub map: TensorMap,
}

/// A matrix that a kernel reads. A launch makes one of a `View`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Input<T>(pub(crate) Placed, PhantomData<T>);

/// A matrix that a kernel writes, and may read. A launch makes one of a `ViewMut`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Output<T>(pub(crate) Placed, PhantomData<T>);

impl<T: Float> Input<T> {
    /// # Safety
    /// While a kernel has it, `placed` is true of live elements of type `T`. Its map, if it has one,
    /// is of that matrix, with boxes of 64 rows.
    pub unsafe fn new(placed: Placed) -> Self {
        Self(placed, PhantomData)
    }

    /// Matrix `group` of a stack, which is empty if there is no such one. One matrix serves every group.
    #[inline(always)]
    pub fn of_group(self, group: u32) -> Self {
        Self(self.0.of_group(group), PhantomData)
    }

    /// `other` if the condition holds. An `if` would choose between their addresses, which puts a kernel's
    /// arguments in local memory.
    #[inline(always)]
    pub fn unless(self, condition: bool, other: Self) -> Self {
        Self(self.0.unless(condition, other.0), PhantomData)
    }

    /// The same bits as another type of their size.
    #[inline(always)]
    pub fn cast<U: Float>(self) -> Input<U> {
        const { assert!(T::BYTES == U::BYTES) }
        Input(self.0, PhantomData)
    }

    /// The rows and the columns.
    pub fn size(&self) -> [u32; 2] {
        [self.0.rows, self.0.columns]
    }

    /// One value, or 0 beyond the edges.
    #[inline(always)]
    pub fn get(&self, place: [u32; 2]) -> f32 {
        T::unpack(self.load_bits(place), 0)
    }

    /// The fragment at `place`, with zeros beyond the edges.
    #[inline(always)]
    pub fn load(&self, place: [u32; 2]) -> Fragment {
        self.add_to(Fragment::zeros(place))
    }

    /// `sums` plus what this has at their place. It takes fewer registers than a load and an addition.
    #[inline(always)]
    pub fn add_to(&self, mut sums: Fragment) -> Fragment {
        let rows = self.0.lane_rows::<T>(sums.place);
        if !self.0.takes_pairs::<T>(sums.place) {
            one_by_one::<T>(rows, &mut sums.values, |address, value| {
                // SAFETY: the element is in bounds.
                *value += T::unpack(unsafe { load(T::BYTES, address) }[0], 0);
            });
            return sums;
        }
        for (first, half) in [0, 32].iter().zip(sums.values.as_chunks_mut::<16>().0) {
            // Every load is under way before the first is unpacked.
            let pairs: [Packet; 8] = array::from_fn(|index| {
                let address = rows[index % 2].address_of::<T>(first + index as u32 / 2 * 8);
                // SAFETY: the pair is in bounds and aligned.
                address.map_or([0; 4], |address| unsafe { load(2 * T::BYTES, address) })
            });
            for (index, value) in half.iter_mut().enumerate() {
                let side = index % 2;
                *value += T::unpack(pairs[index / 2][side / T::PER_WORD], side % T::PER_WORD);
            }
        }
        sums
    }

    /// As [`load`](Self::load), of an aligned matrix. Nothing in it waits for a load.
    #[inline(always)]
    pub(crate) fn start_loading(&self, place: [u32; 2]) -> Fragment {
        assert!(self.0.takes_pairs::<T>(place) && T::BYTES == 4);
        let rows = self.0.lane_rows::<T>(place);
        let pairs: [Packet; 16] = array::from_fn(|index| {
            let address = rows[index % 2].address_of::<T>(index as u32 / 2 * 8);
            // SAFETY: the pair is in bounds and aligned.
            address.map_or([0; 4], |address| unsafe { load(8, address) })
        });
        let values = array::from_fn(|index| f32::from_bits(pairs[index / 2][index % 2]));
        Fragment { values, place }
    }

    /// A fragment whose every row has the values of this matrix's first, as for a bias.
    #[inline(always)]
    pub fn load_first_row(&self, place: [u32; 2]) -> Fragment {
        let row = self
            .0
            .row_from::<T>([0, Fragment::zeros(place).place_of(0)[1]]);
        let own: [u32; 16] = array::from_fn(|index| {
            let address = row.address_of::<T>(index as u32 / 2 * 8 + index as u32 % 2);
            // SAFETY: the element is in bounds.
            address.map_or(0, |address| unsafe { load(T::BYTES, address) }[0])
        });
        let values = array::from_fn(|index| T::unpack(own[index / 4 * 2 + index % 2], 0));
        Fragment { values, place }
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.0.rows == 0 || self.0.columns == 0
    }

    /// Whether its rows start and end on multiples of 16 bytes.
    pub fn is_aligned(&self) -> bool {
        self.0.alignment == 16
    }

    /// The bits of a value, or 0 beyond the edges.
    #[inline(always)]
    pub(crate) fn load_bits(&self, place: [u32; 2]) -> u32 {
        match self.0.row_from::<T>(place).address_of::<T>(0) {
            // SAFETY: the element is in bounds.
            Some(address) => unsafe { load(T::BYTES, address)[0] },
            None => 0,
        }
    }
}

impl<T: Float> Output<T> {
    /// # Safety
    /// As for [`Input::new`] with boxes of 16 rows, and the kernel may write the elements.
    pub unsafe fn new(placed: Placed) -> Self {
        Self(placed, PhantomData)
    }

    /// As [`Input::of_group`].
    #[inline(always)]
    pub fn of_group(self, group: u32) -> Self {
        Self(self.0.of_group(group), PhantomData)
    }

    /// As [`Input::unless`].
    #[inline(always)]
    pub fn unless(self, condition: bool, other: Self) -> Self {
        Self(self.0.unless(condition, other.0), PhantomData)
    }

    /// As [`Input::cast`].
    #[inline(always)]
    pub fn cast<U: Float>(self) -> Output<U> {
        const { assert!(T::BYTES == U::BYTES) }
        Output(self.0, PhantomData)
    }

    /// To read it. That is no factor: its map has other boxes.
    #[inline(always)]
    pub fn as_input(&self) -> Input<T> {
        let has_map = false;
        Input(Placed { has_map, ..self.0 }, PhantomData)
    }

    /// Rounds one value and writes it, unless it is beyond the edges.
    #[inline(always)]
    pub fn set(&self, place: [u32; 2], value: f32) {
        if let Some(address) = self.0.row_from::<T>(place).address_of::<T>(0) {
            // SAFETY: the element is in bounds.
            unsafe { store(T::BYTES, address, [T::pack(&[value, 0.0]), 0, 0, 0]) };
        }
    }

    /// Stores from the registers.
    #[inline(always)]
    pub(crate) fn store(&self, fragment: &Fragment) {
        let (rows, mut values) = (self.0.lane_rows::<T>(fragment.place), fragment.values);
        if self.0.takes_pairs::<T>(fragment.place) {
            for (index, pair) in values.as_chunks::<2>().0.iter().enumerate() {
                if let Some(address) = rows[index % 2].address_of::<T>(index as u32 / 2 * 8) {
                    let packet = [T::pack(pair), pair[1].to_bits(), 0, 0];
                    // SAFETY: the pair is in bounds and aligned.
                    unsafe { store(2 * T::BYTES, address, packet) };
                }
            }
        } else {
            one_by_one::<T>(rows, &mut values, |address, value| {
                // SAFETY: the element is in bounds.
                unsafe { store(T::BYTES, address, [T::pack(&[*value, 0.0]), 0, 0, 0]) };
            });
        }
    }
}

/// One of a lane's two rows of a fragment, from the lane's first column on.
#[derive(Clone, Copy)]
struct LaneRow {
    address: u64,
    /// The elements that the matrix has from there on.
    len: u32,
}

impl LaneRow {
    #[inline(always)]
    fn address_of<T: Float>(self, column: u32) -> Option<u64> {
        let address = self
            .address
            .wrapping_add(u64::from(column) * T::BYTES as u64);
        (column < self.len).then_some(address)
    }
}

/// Visits a lane's values that are in the matrix. Unrolled, this rare way would be half of a kernel's
/// code, and registers cannot be indexed. So it is a loop that takes four values, and rotates them all.
#[inline(always)]
fn one_by_one<T: Float>(rows: [LaneRow; 2], values: &mut Sums, visit: impl Fn(u64, &mut f32)) {
    for block in 0..hint::unhoisted(8) {
        for (index, value) in (0..4).zip(&mut *values) {
            if let Some(address) = rows[index as usize / 2].address_of::<T>(8 * block + index % 2) {
                visit(address, value);
            }
        }
        *values = array::from_fn(|index| values[(index + 4) % values.len()]);
    }
}

impl Placed {
    /// One with no element.
    pub const EMPTY: Self = Self {
        address: 0,
        stride_bytes: 0,
        slab_bytes: 0,
        slabs: 1,
        rows: 0,
        columns: 0,
        alignment: 16,
        has_map: false,
        // SAFETY: it is never used.
        map: unsafe { TensorMap::new(0) },
    };

    #[inline(always)]
    fn of_group(self, group: u32) -> Self {
        let slab = if self.slabs == 1 { 0 } else { group };
        Self {
            address: (self.address).wrapping_add_signed(self.slab_bytes.wrapping_mul(slab.into())),
            slabs: 1,
            rows: if slab < self.slabs { self.rows } else { 0 },
            map: self.map.slab(slab),
            ..self
        }
    }

    #[inline(always)]
    fn unless(self, condition: bool, other: Self) -> Self {
        macro_rules! each {
            ($($field:ident),*) => {
                Self {
                    $($field: select_unpredictable(condition, other.$field, self.$field),)*
                    map: self.map.unless(condition, other.map),
                }
            };
        }
        each!(
            address,
            stride_bytes,
            slab_bytes,
            slabs,
            rows,
            columns,
            alignment,
            has_map
        )
    }

    #[inline(always)]
    pub(crate) fn unchecked_address<T: Float>(&self, [row, column]: [u32; 2]) -> u64 {
        let start = (self.address).wrapping_add_signed(self.stride_bytes.wrapping_mul(row.into()));
        start.wrapping_add(u64::from(column) * T::BYTES as u64)
    }

    #[inline(always)]
    fn row_from<T: Float>(&self, [row, column]: [u32; 2]) -> LaneRow {
        LaneRow {
            address: hint::settled(self.unchecked_address::<T>([row, column])),
            len: if row < self.rows {
                self.columns.saturating_sub(column)
            } else {
                0
            },
        }
    }

    #[inline(always)]
    fn lane_rows<T: Float>(&self, place: [u32; 2]) -> [LaneRow; 2] {
        let [row, column] = Fragment::zeros(place).place_of(0);
        [row, row + 8].map(|row| self.row_from::<T>([row, column]))
    }

    /// Whether a lane's two neighbouring values can move in one access.
    #[inline(always)]
    fn takes_pairs<T: Float>(&self, [_, column]: [u32; 2]) -> bool {
        self.alignment >= 2 * T::BYTES as u32 && column.is_multiple_of(2)
    }
}

/// # Safety
/// As for [`global::load`].
#[inline(always)]
unsafe fn load(bytes: usize, address: u64) -> Packet {
    // SAFETY: the caller makes the same promise.
    unsafe {
        match bytes {
            2 => global::load::<2>(address),
            4 => global::load::<4>(address),
            _ => global::load::<8>(address),
        }
    }
}

/// # Safety
/// As for [`global::store`].
#[inline(always)]
unsafe fn store(bytes: usize, address: u64, packet: Packet) {
    // SAFETY: the caller makes the same promise.
    unsafe {
        match bytes {
            2 => global::store::<2>(address, packet),
            4 => global::store::<4>(address, packet),
            _ => global::store::<8>(address, packet),
        }
    }
}
