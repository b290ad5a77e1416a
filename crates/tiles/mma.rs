//! The main loop on any GPU from sm_80. Every warp both fetches, with `cp.async`, and multiplies.

use crate::{Engine, Epilogue, Factor, Fragment, PANEL, Panel, Scheduler, Source, Tile, Writer};
use core::array;
use rowfuse_device::{
    WARP_SIZE, copy, grid, hint, mma, shared, thread,
    tma::swizzled,
    wgmma::{PANEL_BYTES, Sums},
};

const STAGES: u32 = 3;
/// The rows between the four packets that a thread fetches of a panel.
const APART: u32 = Mma::THREADS / 8;
/// Two panels of `a`, and then two of `b`.
const STAGE_BYTES: u32 = 4 * PANEL_BYTES;

/// What a warp sums: one panel's columns of its own two strips, and of its neighbour's. A square
/// takes the fewest reads of shared memory, which bound the speed.
type Square = [[Sums; 2]; 2];

/// The portable engine, for tiles of 128 x 128. It takes any factor, and is fastest if their rows
/// start and end on multiples of 16 bytes.
pub struct Mma;

impl Mma {
    /// The rows and the columns of a tile.
    pub const SIDE: u32 = 2 * PANEL;
    /// The threads of a block.
    pub const THREADS: u32 = 128;
    /// Its shared memory.
    pub const SHARED_BYTES: u32 = STAGES * STAGE_BYTES;
}

impl Engine for Mma {
    #[inline(always)]
    fn multiply(source: &impl Source, scheduler: &impl Scheduler, epilogue: &impl Epilogue) {
        assert!(source.scales().is_none(), "this engine has no FP8");
        assert!(
            thread::block_dim_x() == Self::THREADS && shared::size() >= Self::SHARED_BYTES,
            "the block does not suit the engine"
        );
        grid::wait_for_producers();
        grid::launch_dependents();
        let mut writer = Writer::DIRECT;
        for tile in scheduler.tiles(shared::slice().split_at(0).0) {
            // The layouts are part of the instructions.
            let sums = match source.transposed() {
                _ if !source.is_aligned() => sum_unaligned(source, &tile),
                [false, false] => sum::<_, false, false>(source, &tile),
                [false, true] => sum::<_, false, true>(source, &tile),
                [true, false] => sum::<_, true, false>(source, &tile),
                [true, true] => sum::<_, true, true>(source, &tile),
            };
            let [upper, lower] = regroup(sums);
            let top = top(thread::thread_idx_x());
            tile.finish(top, &upper, epilogue, &mut writer);
            tile.finish(top + Fragment::ROWS, &lower, epilogue, &mut writer);
            thread::sync_threads();
        }
    }
}

/// Panel `place` of a stage.
#[inline(always)]
fn panel<S: Source>(source: &S, tile: &Tile, place: u32, step: u32) -> Panel<S::Element> {
    match place {
        0 | 1 => source.a(tile, place, tile.first_step + step),
        _ => source.b(tile, place - 2, tile.first_step + step),
    }
}

/// A warp's sums of a tile. Fetching runs two steps ahead of multiplying.
#[inline(always)]
fn sum<S: Source, const A_TRANSPOSED: bool, const B_TRANSPOSED: bool>(
    source: &S,
    tile: &Tile,
) -> Square {
    const AHEAD: u32 = STAGES - 1;
    let mut sums = Square::default();
    let Some(last) = tile.steps.checked_sub(1) else {
        return sums;
    };
    // Or every layout's addresses would be worked out ahead of the tiles, and held in registers.
    let me = hint::unhoisted(thread::thread_idx_x());
    let stage = |step: u32| shared::base() + step % STAGES * STAGE_BYTES;
    let fetch_panel = |me, step: u32, place| {
        fetch(
            me,
            stage(step) + place * PANEL_BYTES,
            panel(source, tile, place, step.min(last)),
            step <= last,
        )
    };
    for fetched in 0..tile.steps + AHEAD {
        copy::wait(AHEAD - 1);
        thread::sync_threads();
        // Sixteen addresses cost less to work out again than to keep.
        let fetcher = hint::unhoisted(me);
        let is_aligned = (0..4).fold(true, |all, place| {
            all & fetch_panel(fetcher, fetched, place)
        });
        copy::commit();
        if !is_aligned || fetched < AHEAD {
            assert!(is_aligned, "a source that says it is aligned is not");
            continue;
        }
        for quarter in 0..4 {
            add_quarter::<S::Element>(
                stage(fetched - AHEAD),
                [A_TRANSPOSED, B_TRANSPOSED],
                [me, 16 * quarter],
                &mut sums,
            );
        }
    }
    copy::wait(0);
    sums
}

/// Starts this thread's packets of a panel, which it lays out as TMA would, or zeros if they are not
/// `wanted`. Returns whether the panel is aligned, and reads nothing if it is not.
#[inline(always)]
fn fetch<T: Factor>(me: u32, to: u32, Panel { matrix, place }: Panel<T>, wanted: bool) -> bool {
    let (row, packet) = (me / 8, me % 8);
    let (to, [top, column]) = (
        to + swizzled(row, packet),
        [place[0] + row, place[1] + 8 * packet],
    );
    let is_aligned = matrix.is_aligned() & place[1].is_multiple_of(8);
    let is_read = wanted & is_aligned & (column < matrix.0.columns);
    let rows_left = if is_read {
        matrix.0.rows.saturating_sub(top)
    } else {
        0
    };
    // Even an address that is not read must be aligned.
    let mut from = matrix.0.unchecked_address::<T>([top, column]) & !15;
    let apart = matrix.0.stride_bytes.wrapping_mul(APART.into());
    for down in (0..PANEL / APART).map(|turn| turn * APART) {
        // SAFETY: a packet is aligned, and all inside the matrix or all outside. The slot is in the stage.
        unsafe { copy::start_predicated(to + swizzled(down, 0), from, down < rows_left) };
        from = from.wrapping_add_signed(apart);
    }
    is_aligned
}

/// The same sums from any factors. It fetches value by value, and puts K along every panel's rows.
#[inline(always)]
fn sum_unaligned<S: Source>(source: &S, tile: &Tile) -> Square {
    let (stage, mut sums) = (shared::base(), Square::default());
    let me = hint::unhoisted(thread::thread_idx_x());
    let (first, packet) = (me / 8, me % 8);
    for step in 0..tile.steps {
        thread::sync_threads();
        for place in 0..4 {
            let Panel {
                matrix,
                place: [row, column],
            } = panel(source, tile, place, step);
            // Loops that are not unrolled keep this rare way short.
            for line in (0..hint::unhoisted(PANEL / APART)).map(|turn| first + turn * APART) {
                let value = |at: u32| match source.transposed()[place as usize / 2] {
                    true => [row + 8 * packet + at, column + line],
                    false => [row + line, column + 8 * packet + at],
                };
                let words = [0, 2, 4, 6]
                    .map(|at| matrix.load_bits(value(at)) | matrix.load_bits(value(at + 1)) << 16);
                // SAFETY: the slot is in the stage.
                unsafe {
                    shared::store(stage + place * PANEL_BYTES + swizzled(line, packet), words)
                };
            }
        }
        thread::sync_threads();
        for quarter in 0..hint::unhoisted(4) {
            add_quarter::<S::Element>(stage, [false; 2], [me, 16 * quarter], &mut sums);
        }
    }
    sums
}

/// Adds 16 steps along K, from `k` on. `me` is the thread's place in its block.
#[inline(always)]
fn add_quarter<T: Factor>(stage: u32, transposed: [bool; 2], [me, k]: [u32; 2], sums: &mut Square) {
    // The halves of a square that this lane names, in the order in which an instruction takes them.
    let (lane, [second, fourth]) = (me % 8, [me / 8 % 2, me / 16 % 2]);
    let panels_of_b = stage + (2 + side(me)) * PANEL_BYTES;
    let b: [_; 4] = array::from_fn(|across| {
        square(
            panels_of_b,
            transposed[1],
            [16 * across as u32, k],
            lane,
            [fourth, second],
        )
    });
    for (strip, sums) in (0..).zip(sums.as_flattened_mut()) {
        let a = square(
            stage,
            transposed[0],
            [top(me) ^ (strip * Fragment::ROWS), k],
            lane,
            [second, fourth],
        );
        for (sums, b) in sums
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(b.as_flattened().as_chunks().0)
        {
            *sums = mma::multiply_add(T::HALF, a, *b, *sums);
        }
    }
}

/// Gives each warp whole strips: it swaps the sums of its neighbour's rows for those of its own.
#[inline(always)]
fn regroup([own, others]: Square) -> [[Sums; 2]; 2] {
    let me = hint::unhoisted(thread::thread_idx_x());
    let slot = |thread: u32, packet: u32| shared::base() + 16 * (packet * Mma::THREADS + thread);
    thread::sync_threads();
    for packet in 0..16 {
        let words = array::from_fn(|at| others[packet / 8][packet % 8 * 4 + at].to_bits());
        // SAFETY: the slot is in the first stage.
        unsafe { shared::store(slot(me, packet as u32), words) };
    }
    thread::sync_threads();
    let (mut strips, is_left) = (Square::default(), side(me) == 0);
    for packet in 0..16 {
        // SAFETY: as above.
        let words = unsafe { shared::load(slot(me ^ WARP_SIZE, packet as u32)) };
        for (index, &word) in words.iter().enumerate() {
            let (strip, at) = (packet / 8, packet % 8 * 4 + index);
            let (own, taken) = (own[strip][at], f32::from_bits(word));
            strips[strip][0][at] = if is_left { own } else { taken };
            strips[strip][1][at] = if is_left { taken } else { own };
        }
    }
    strips
}

/// The panel of `b` that a thread's warp multiplies by.
#[inline(always)]
fn side(me: u32) -> u32 {
    me / WARP_SIZE % 2
}

/// The first of the 32 rows of a tile that a thread's warp finishes.
#[inline(always)]
fn top(me: u32) -> u32 {
    me / WARP_SIZE * 2 * Fragment::ROWS
}

/// 16 rows from `first` on, and 16 steps along K from `k` on, of a factor's two panels. This lane
/// names line `lane` of the half `far` of the rows, and the half `deep` of the steps.
#[inline(always)]
fn square(
    panels: u32,
    is_transposed: bool,
    [first, k]: [u32; 2],
    lane: u32,
    [far, deep]: [u32; 2],
) -> [u32; 4] {
    let line = first % PANEL;
    // Whole groups of eight rows stay apart, so that they become constants in the instructions.
    let offset = match is_transposed {
        true => swizzled(lane + 8 * deep, line / 8 + far) + swizzled(k, 0),
        false => swizzled(lane + 8 * far, k / 8 + deep) + swizzled(line, 0),
    };
    // SAFETY: the packet is in one of the panels.
    unsafe { mma::load_matrices(panels + first / PANEL * PANEL_BYTES + offset, is_transposed) }
}
