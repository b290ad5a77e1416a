//! Sorts tokens into *slots* on the device, for products that then run only on the rows that count.
//!
//! An *entry* is a token, or one of its choices of an expert. A group's slots keep the order of its
//! entries, and are padded to a whole step of a product.

use rowfuse_device::{Slice, SliceMut, WARP_SIZE, grid, shared, thread, warp};
use rowfuse_rows::{Float, Vector, entries};
use rowfuse_tiles::{Bf16, F32, Output, Piece};

/// The entry of a slot that is padding, and the slot of an entry that is skipped.
pub const NONE: u32 = u32::MAX;
/// The slot of an entry whose index is out of range.
pub const BAD: u32 = NONE - 1;
/// The columns that a warp moves in one access.
pub const WARP_COLUMNS: u32 = 8 * WARP_SIZE;

/// i64 or i32. The other is empty. If both are, every index is 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Indices(pub Slice<i64>, pub Slice<i32>);

impl Indices {
    #[inline(always)]
    pub fn get(&self, at: u32) -> i64 {
        match self.0.is_empty() {
            true => or_else(self.1, at, 0),
            false => self.0.get(at as usize),
        }
    }
}

/// A matrix in 16 bits or in f32. The other is empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Either(pub Output<Bf16>, pub Output<F32>);

impl Either {
    /// `T` is the 16-bit type.
    #[inline(always)]
    pub fn get<T: Float>(&self, place: [u32; 2]) -> Option<f32> {
        match (self.0.cast::<T>().as_input(), self.1.as_input()) {
            (narrow, _) if !narrow.is_empty() => Some(narrow.get(place)),
            (_, wide) => (!wide.is_empty()).then(|| wide.get(place)),
        }
    }

    #[inline(always)]
    pub fn set<T: Float>(&self, place: [u32; 2], value: f32) {
        self.0.cast::<T>().set(place, value);
        self.1.set(place, value);
    }

    #[inline(always)]
    pub fn set_vector<T: Float>(&self, place: [u32; 2], values: Vector<T>) {
        self.0.cast::<T>().set_vector(place, values);
        self.1.set_vector(place, values);
    }
}

/// What the sort finds.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routes {
    /// The entry of each slot, and the slot of each entry.
    pub entries: SliceMut<u32>,
    pub slots: SliceMut<u32>,
    /// One word: the slots in use, with their padding.
    pub used: SliceMut<u32>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub indices: Indices,
    /// With several groups, it is none of theirs.
    pub skipped: i64,
    /// Whether all other indices make one group.
    pub is_one_group: bool,
    /// The slots in a step: a power of two.
    pub step: u32,
    pub routes: Routes,
    /// Lists of [`Piece`]s, which may be empty: each group's slots as rows, and as steps along K.
    pub by_rows: SliceMut<u32>,
    pub by_depth: SliceMut<u32>,
    pub bad_index: SliceMut<i32>,
}

impl Args {
    /// Visits a warp's share of the entries, a lane each, with their indices and whether they are the block's.
    #[inline(always)]
    fn each_entry(&self, mut visit: impl FnMut(u32, u64, bool)) {
        const AHEAD: usize = 6;
        const STRETCH: u32 = AHEAD as u32 * WARP_SIZE;
        let len = self.routes.slots.len() as u32;
        let share = len
            .div_ceil(warps_in_block().max(1))
            .next_multiple_of(STRETCH);
        let start = thread::thread_idx_x() / WARP_SIZE * share;
        // Every block passes over all the entries twice, so each instruction here counts.
        let key = if self.is_one_group {
            self.skipped
        } else {
            thread::block_idx_x().into()
        };
        for first in (start..len.min(start + share)).step_by(STRETCH as usize) {
            let entries: [u32; AHEAD] =
                core::array::from_fn(|at| first + at as u32 * WARP_SIZE + warp::lane_id());
            let indices = match self.indices {
                Indices(wide, _) if !wide.is_empty() => {
                    entries.map(|at| or_else(wide, at, self.skipped))
                }
                Indices(_, narrow) if narrow.is_empty() => {
                    entries.map(|at| if at < len { 0 } else { self.skipped })
                }
                Indices(_, narrow) => entries.map(|at| or_else(narrow, at, self.skipped)),
            };
            for (&entry, &index) in entries.iter().zip(&indices) {
                visit(entry, index as u64, (index == key) != self.is_one_group);
            }
        }
    }
}

/// An index, or past the end `other`.
#[inline(always)]
fn or_else<I: bytemuck::Pod + Into<i64>>(indices: Slice<I>, at: u32, other: i64) -> i64 {
    match (at as usize) < indices.len() {
        true => indices.get(at as usize).into(),
        false => other,
    }
}

/// A block for each group, with a word of shared memory for each group and each warp. Every block
/// counts all the entries, so none waits for another.
fn sort(args: &Args) {
    let (own, groups) = (thread::block_idx_x(), thread::grid_dim_x());
    let (
        me,
        Routes {
            entries,
            slots,
            used,
        },
    ) = (thread::thread_idx_x(), args.routes);
    let (counts, of_warps) = shared::slice::<u32>().split_at(groups as usize);
    for group in (me..groups).step_by(thread::block_dim_x().max(1) as usize) {
        counts.set(group as usize, 0);
    }
    start();
    thread::sync_threads();
    let mut found = 0;
    args.each_entry(|_, index, is_own| {
        if index < own.into() {
            counts.fetch_add(index as usize, 1);
        }
        found += u32::from(is_own);
    });
    let found = across_warp(found, u32::wrapping_add);
    if warp::lane_id() == 0 {
        of_warps.set((me / WARP_SIZE) as usize, found);
    }
    thread::sync_threads();

    let total = |end: u32, term: &dyn Fn(usize) -> u32| {
        let own = lanes(end).fold(0, |sum, at| sum + term(at as usize));
        across_warp(own, u32::wrapping_add)
    };
    let padded = |count: u32| (count + args.step - 1) & !(args.step - 1);
    let first = total(own, &|group| padded(counts.get(group)));
    let rank = total(own, &|group| counts.get(group).min(1));
    let count = total(warps_in_block(), &|warp| of_warps.get(warp));
    let mut next = first + total(me / WARP_SIZE, &|warp| of_warps.get(warp));
    args.each_entry(|entry, _, is_own| {
        let members = warp::warp_vote_ballot(is_own);
        if is_own {
            let slot = next + (members & ((1 << warp::lane_id()) - 1)).count_ones();
            entries.set(slot as usize, entry);
            slots.set(entry as usize, slot);
        }
        next += members.count_ones();
    });
    let threads = (groups * thread::block_dim_x()).max(1) as usize;
    for entry in (thread::index_1d()..slots.len()).step_by(threads) {
        let index = args.indices.get(entry as u32);
        if index == args.skipped {
            slots.set(entry, NONE);
        } else if !args.is_one_group && index as u64 >= groups.into() {
            slots.set(entry, BAD);
            args.bad_index.raise_flag();
        }
    }
    if me >= WARP_SIZE {
        return;
    }
    let end = first + padded(count);
    lanes(end - first - count).for_each(|at| entries.set((first + count + at) as usize, NONE));
    if me == 0 && own + 1 == groups {
        used.set(0, end);
    }
    if me == 0 && !args.by_rows.is_empty() {
        let (all, [first_step, steps]) = (
            Piece {
                group: own,
                ..Piece::ALL
            },
            [first, end - first].map(|it| it >> args.step.trailing_zeros()),
        );
        Piece {
            first_step,
            steps,
            ..all
        }
        .write(args.by_depth, own);
        if count > 0 {
            Piece {
                row: first,
                end_row: end,
                ..all
            }
            .write(args.by_rows, rank);
        }
    }
    if own + 1 == groups {
        // A product copies the whole list, so no word is left unwritten.
        let (listed, room) = (rank + count.min(1), args.by_rows.len() / Piece::WORDS);
        for at in lanes((room as u32).saturating_sub(listed)) {
            Piece::END.write(args.by_rows, listed + at);
        }
    }
}

entries! {
    // It reads no floats.
    pub static SORT: Args = sort => {
        linear_routes_sort: [Bf16] registers [64, 64];
    }
}

/// Waits for the kernel before, and gives this warp's place in the grid.
#[inline(always)]
pub fn start() -> u32 {
    grid::wait_for_producers();
    grid::launch_dependents();
    (thread::index_1d() / WARP_SIZE as usize) as u32
}

fn warps_in_block() -> u32 {
    thread::block_dim_x() / WARP_SIZE
}

/// This lane's share of `0..end`.
#[inline(always)]
pub fn lanes(end: u32) -> impl Iterator<Item = u32> {
    (warp::lane_id()..end).step_by(WARP_SIZE as usize)
}

/// The first columns of this lane's packets in a row of a matrix of 16-bit values.
#[inline(always)]
pub fn packets(columns: u32) -> impl Iterator<Item = u32> {
    lanes(columns.div_ceil(8)).map(|packet| 8 * packet)
}

/// From one value, one for each token, or none for 1.
#[inline(always)]
pub fn of_token(values: Slice<f32>, token: u32) -> f32 {
    match values.len() {
        0 => 1.0,
        len => values.get((token as usize).min(len - 1)),
    }
}

/// Combines the values of all lanes, and gives each the result.
#[inline(always)]
pub fn across_warp<T: bytemuck::Pod>(value: T, combine: impl Fn(T, T) -> T) -> T {
    let step = |own, apart| combine(own, warp::warp_shuffle_xor(own, apart));
    (0..5).map(|power| 16 >> power).fold(value, step)
}
