//! A divergence between two heads. Each product stores its logits and leaves their softmax in parts,
//! so the rows then stream through a block and need no room on chip.

use super::{
    chunk::{Args, Chunk, Goal, Slot},
    epilogues::{self, across_row, now, rows_of},
};
use crate::{
    divergence::{Formula, Softmax},
    routing::{self, NONE},
};
use core::array;
use rowfuse_device::{Slice, SliceMut, hint, thread, warp};
use rowfuse_rows::{
    Softcap, Vector,
    reduce::{Combine, Sum, over_block},
};
use rowfuse_tiles::{
    Bf16, Engine, Epilogue, F32, Fragment, Input, Output, PANEL, Rounded, Tile, Writer,
};

/// What a tile leaves for each row: its largest logit, and its sum relative to that.
pub const PART_VALUES: u32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Teacher {
    pub input: Input<Bf16>,
    pub gathered: Output<Bf16>,
    pub logits: Input<Bf16>,
    pub parts: Input<F32>,
    pub softcap: Softcap,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Divergence {
    pub teacher: Teacher,
    pub formula: Formula,
    /// Whether the student's logits become their gradient.
    pub has_gradient: bool,
    /// One value, one for each token, or none for 1.
    pub upstream: Slice<f32>,
    pub divergence: SliceMut<f32>,
}

impl Goal for Divergence {
    fn ignore(&self, token: u32) {
        if warp::lane_id() == 0 {
            self.divergence.set(token as usize, 0.0);
        }
    }

    #[inline(always)]
    fn prepare<T>(&self, chunk: &Chunk, row: usize, slot: Option<Slot>) -> f32 {
        let token = slot.map_or(NONE, |it| it.token);
        chunk.copy_row(token, self.teacher.input, row as u32, self.teacher.gathered);
        0.0
    }
}

/// Minus infinity for the values whose columns are not classes.
#[inline(always)]
fn of_classes(values: Vector<Bf16>, classes: u32, column: impl Fn(usize) -> u32) -> Vector<Bf16> {
    Vector::from_fn(|index| match column(index) < classes {
        true => values.lane(index),
        false => f32::NEG_INFINITY,
    })
}

/// Stores the logits. The softmax is that of their rounded values, which are the ones that are read again.
struct Softmaxes<'a>(&'a epilogues::Args);

impl Epilogue for Softmaxes<'_> {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        let (args, logits, rows) = (self.0, &self.0.logits, rows_of(&strip[0]));
        let (mut own, classes) = (
            [Softmax::new(logits.inverse_temperature); 2],
            logits.weight.size()[0],
        );
        for &sums in &strip {
            let (sums, mut stored) = (logits.biased(sums), Rounded::zeros(sums.place));
            let mut squares = [Vector::splat(0.0); 4];
            for (at, square) in squares.iter_mut().enumerate() {
                stored.set_square(at, logits.uncapped(&sums, at));
                *square = logits.softcap.apply(stored.square(at));
            }
            if sums.place[1] + PANEL > classes {
                for (at, square) in squares.iter_mut().enumerate() {
                    *square = of_classes(*square, classes, |it| sums.place_of(8 * at + it)[1]);
                }
            }
            writer.send(&args.terms, stored);
            for (half, own) in own.iter_mut().enumerate() {
                let of_row = |at: usize| squares[at / 4].lane(at / 2 % 2 * 4 + 2 * half + at % 2);
                *own = own.with(array::from_fn::<_, 16, _>(of_row));
                own.sum = now(own.sum);
            }
        }
        for half in 0..2 {
            let Softmax { max, sum, .. } = own[half].under(across_row(own[half].max, f32::max));
            let (sum, place) = (
                across_row(sum, |one, other| one + other),
                warp::lane_id() % 4,
            );
            if place < PART_VALUES {
                let column = PART_VALUES * (tile.column / (PANELS as u32 * PANEL)) + place;
                let value = if place == 0 { max } else { sum };
                args.parts.set([rows[half] as u32, column], value);
            }
        }
    }
}

#[inline(always)]
pub(super) fn logits<E: Engine>(args: &epilogues::Args) {
    args.logits.multiply::<E>(&args.tiles, &Softmaxes(args));
}

/// This thread's share of `0..end`.
#[inline(always)]
fn threads(end: u32) -> impl Iterator<Item = u32> {
    (thread::thread_idx_x()..end).step_by(thread::block_dim_x().max(1) as usize)
}

impl Divergence {
    /// Visits this thread's packets of a row, with the capped logits of the student and of the teacher.
    /// A second pass goes `backwards`, and so starts on what L2 still has.
    #[inline(always)]
    fn each_packet(
        &self,
        chunk: &Chunk,
        backwards: bool,
        mut visit: impl FnMut([u32; 2], [Vector<Bf16>; 2]),
    ) {
        let (row, classes) = (thread::block_idx_x(), chunk.logits.weight.size()[0]);
        let apart = 8 * thread::block_dim_x();
        let steps = classes.div_ceil(apart.max(1));
        let (first, stride) = match backwards {
            true => (steps - 1, apart.wrapping_neg()),
            false => (0, apart),
        };
        let load = |column| {
            [chunk.terms.as_input(), self.teacher.logits].map(|it| it.packet([row, column]))
        };
        let mut column = first * apart + 8 * thread::thread_idx_x();
        let mut ahead = load(column);
        for _ in 0..steps {
            let ([student, teacher], next) = (ahead, column.wrapping_add(stride));
            ahead = load(next);
            let mut sides = [
                chunk.logits.softcap.apply(Vector::unpack(student)),
                self.teacher.softcap.apply(Vector::unpack(teacher)),
            ];
            if column + 8 > classes {
                hint::rarely();
                sides = sides.map(|it| of_classes(it, classes, |at| column + at as u32));
            }
            visit([row, column], sides);
            column = next;
        }
    }
}

/// A block for each slot. The forward KL takes one pass, and the other gradients a second.
pub(super) fn compare(Args { chunk, goal }: &Args<Divergence>) {
    routing::start();
    let (row, formula) = (thread::block_idx_x(), goal.formula);
    let Some(slot) = chunk.slot(row) else {
        // The backward's products read the padding.
        if goal.has_gradient && row < chunk.used() {
            for packet in threads(chunk.terms.as_input().size()[1] / 8) {
                chunk.terms.set_packet([row, 8 * packet], [0; 4]);
            }
        }
        return;
    };
    let (sides, inverse_temperature) = (
        [chunk.parts, goal.teacher.parts],
        chunk.logits.inverse_temperature,
    );
    let mut own = [Softmax::new(inverse_temperature); 2];
    for part in threads(chunk.parts.size()[1] / PART_VALUES) {
        let parts = sides.map(|it| [0, 1].map(|at| it.get([row, PART_VALUES * part + at])));
        own = [0, 1].map(|side| own[side].with_part(parts[side]));
    }
    let [q, p] = Softmax::merged(own, over_block, over_block);
    let nan_or_zero = 0.0 * (q.log_sum() + p.log_sum());
    let upstream = routing::of_token(goal.upstream, slot.token);
    let scale = upstream * inverse_temperature * chunk.logits.scale + nan_or_zero;
    let store = |place, capped: Vector<Bf16>, slope| {
        // Beyond the classes it may be NaN, where no product reads.
        let gradient = chunk.logits.softcap.backward(capped, slope);
        chunk.terms.set_vector(place, gradient);
    };

    let mut sums = Sum::IDENTITY;
    goal.each_packet(chunk, false, |place, [s, t]| {
        let terms = formula.terms(q.logs(s), p.logs(t));
        sums = sums.combine(Sum([terms.divergence.sum(), terms.slope.sum()]));
        if formula.has_centred_slopes() && goal.has_gradient {
            store(place, s, terms.slope * scale);
        }
    });
    let Sum([divergence, slopes]) = over_block(sums);
    if thread::thread_idx_x() == 0 {
        goal.divergence
            .set(slot.token as usize, divergence.max(0.0) + nan_or_zero);
        chunk.set_factor::<Bf16>(row, 1.0);
    }
    if goal.has_gradient && !formula.has_centred_slopes() {
        goal.each_packet(chunk, true, |place, [s, t]| {
            store(
                place,
                s,
                formula.gradient(q.logs(s), p.logs(t), slopes, scale),
            );
        });
    }
}
