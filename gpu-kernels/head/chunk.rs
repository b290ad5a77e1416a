//! What a head does for each slot of a chunk, before and after its products. A warp has a slot.

use super::epilogues::{Logits, ordered};
use crate::routing::{self, Either, Indices, NONE, Routes};
use rowfuse_device::{SliceMut, warp};
use rowfuse_rows::{Float, Vector};
use rowfuse_tiles::{Bf16, F32, Input, Output, Piece, Raster};

/// The most parts that the classes are cut into, for the gradient of the input.
pub const MOST_PARTS: u32 = 32;

/// The lists of [`Piece`]s of a chunk's products.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lists {
    pub logits: SliceMut<u32>,
    pub again: SliceMut<u32>,
    pub dinput: SliceMut<u32>,
    pub dweight: SliceMut<u32>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Chunk {
    /// Its first slot. It has as many as `gathered` has rows.
    pub first: u32,
    pub routes: Routes,
    pub targets: Indices,
    pub bad_target: SliceMut<i32>,
    pub input: Input<Bf16>,
    /// `logits.x`: each slot's input, and later that times its factor.
    pub gathered: Output<Bf16>,
    pub logits: Logits,
    pub references: SliceMut<i32>,
    pub terms: Output<Bf16>,
    pub parts: Input<F32>,
    /// What multiplies each slot's terms. The second is a column, for the gradient of the bias.
    pub factors: SliceMut<f32>,
    pub rounded_factors: Output<Bf16>,
    pub lists: Lists,
    /// The product for the gradient of the input, its clusters, and room for its parts.
    pub dinput_tiles: Raster,
    pub clusters: u32,
    pub most_parts: u32,
    pub dinput_parts: Input<F32>,
    pub dinput: Either,
}

/// A slot of the chunk that has a token.
#[derive(Clone, Copy)]
pub struct Slot {
    pub row: usize,
    pub token: u32,
    /// None if the target is out of range.
    pub class: Option<u32>,
}

/// What the gradient of a slot's logits needs, besides the terms that the product has stored.
pub struct Gradient {
    pub at_target: Option<f32>,
    pub factor: f32,
}

/// What is wanted of the logits. All the lanes of a warp make each call together.
pub trait Goal {
    /// Gives the results of a token that is ignored.
    fn ignore(&self, token: u32);
    /// Gives the reference of a slot's terms. Padding has no slot, and only a row.
    fn prepare<T: Float>(&self, chunk: &Chunk, row: usize, slot: Option<Slot>) -> f32;
}

/// A goal that needs no more than a warp after the product.
pub trait Finish {
    fn finish<T: Float>(&self, chunk: &Chunk, slot: Slot) -> Gradient;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args<G> {
    pub chunk: Chunk,
    pub goal: G,
}

impl Chunk {
    /// Those of its slots that are in use, with their padding.
    #[inline(always)]
    pub(super) fn used(&self) -> u32 {
        let capacity = self.gathered.as_input().size()[0];
        self.routes
            .used
            .get(0)
            .saturating_sub(self.first)
            .min(capacity)
    }

    #[inline(always)]
    pub(super) fn slot(&self, row: u32) -> Option<Slot> {
        let token =
            (row < self.used()).then(|| self.routes.entries.get((self.first + row) as usize));
        let token = token.filter(|token| *token != NONE)?;
        let class = u32::try_from(self.targets.get(token)).ok();
        let class = class.filter(|class| *class < self.logits.weight.size()[0]);
        Some(Slot {
            row: row as usize,
            token,
            class,
        })
    }

    /// A warp copies a token's input to a slot that is in use. Padding gets zeros.
    #[inline(always)]
    pub(super) fn copy_row(&self, token: u32, input: Input<Bf16>, row: u32, slots: Output<Bf16>) {
        if row < self.used() {
            for column in routing::packets(input.size()[1]) {
                slots.set_packet([row, column], input.packet([token, column]));
            }
        }
    }

    #[inline(always)]
    pub(super) fn set_factor<T: Float>(&self, row: u32, factor: f32) {
        self.factors.set(row as usize, factor);
        self.rounded_factors.cast::<T>().set([row, 0], factor);
    }

    /// So many parts of the classes make the fewest turns of the clusters, for rows this few.
    #[inline(always)]
    fn parts_of_dinput(&self, rows: u32) -> u32 {
        const STEPS_OF_AN_EPILOGUE: u32 = 16;
        let (turns, steps) = (
            self.dinput_tiles.turns_of(rows) as u32,
            self.dinput_tiles.steps_per_tile(),
        );
        let most = (self.dinput_parts.size()[0] / rows.max(1)).min(self.most_parts);
        let cost = |parts: u32| {
            let each = steps.div_ceil(parts) + STEPS_OF_AN_EPILOGUE;
            (turns * parts).div_ceil(self.clusters.max(1)) as f32 * each as f32
        };
        (2..most + 1).fold(1, |best, parts| {
            if cost(parts) < cost(best) {
                parts
            } else {
                best
            }
        })
    }

    #[inline(always)]
    fn list_pieces(&self) {
        let (end_row, lists) = (self.used(), &self.lists);
        let rows = Piece {
            end_row,
            ..Piece::ALL
        };
        rows.write(lists.logits, 0);
        Piece::END.write(lists.again, 0);
        // The first chunk writes the gradient, so it runs even with no step.
        let all = if self.first == 0 || end_row > 0 {
            Piece::ALL
        } else {
            Piece::END
        };
        Piece {
            steps: end_row / rowfuse_tiles::PANEL,
            ..all
        }
        .write(lists.dweight, 0);
        let parts = self.parts_of_dinput(end_row);
        let steps = self.dinput_tiles.steps_per_tile().div_ceil(parts.max(1));
        for part in 0..parts {
            let (shift, first_step) = (part * end_row, part * steps);
            Piece {
                shift,
                first_step,
                steps,
                ..rows
            }
            .write(lists.dinput, part);
        }
        // A product copies the whole list, so no word is left unwritten.
        (parts..MOST_PARTS + 1).for_each(|at| Piece::END.write(lists.dinput, at));
    }
}

/// Before the product. A warp also sees to the token of its slot's number, if that is ignored.
pub(super) fn gather<T: Float, G: Goal>(Args { chunk, goal }: &Args<G>) {
    let (row, is_first_lane) = (routing::start(), warp::lane_id() == 0);
    let ([tokens, width], token) = (chunk.input.size(), chunk.first + row);
    if row == 0 && is_first_lane {
        chunk.list_pieces();
    }
    if token < tokens && chunk.routes.slots.get(token as usize) == NONE {
        goal.ignore(token);
        for column in routing::packets(width) {
            chunk
                .dinput
                .set_vector([token, column], Vector::<T>::splat(0.0));
        }
    }
    let slot = chunk.slot(row);
    let token = slot.map_or(NONE, |it| it.token);
    chunk.copy_row(token, chunk.input, row, chunk.gathered);
    let reference = goal.prepare::<T>(chunk, row as usize, slot);
    if is_first_lane {
        // A target out of range stays so, and padding gets -1.
        let column = slot.map_or(NONE, |it| it.class.unwrap_or(NONE - 1));
        chunk.logits.columns.set(row as usize, column);
        chunk
            .references
            .set(row as usize, ordered(reference.to_bits() as i32));
        chunk.rounded_factors.set([row, 0], 0.0);
        if column == NONE - 1 {
            chunk.bad_target.raise_flag();
        }
    }
}

/// After the product.
pub(super) fn finish<T: Float, G: Finish>(Args { chunk, goal }: &Args<G>) {
    let row = routing::start();
    let Some(slot) = chunk.slot(row) else {
        return;
    };
    let Gradient { at_target, factor } = goal.finish::<T>(chunk, slot);
    let factor = if slot.class.is_some() {
        factor
    } else {
        f32::NAN
    };
    // Every lane has read what the first now writes.
    warp::sync_warp();
    if warp::lane_id() == 0 {
        chunk.set_factor::<T>(row, factor);
        if let (Some(value), Some(class)) = (at_target, slot.class) {
            chunk.terms.cast::<T>().set([row, class], value);
        }
    }
    let gathered = chunk.gathered.cast::<T>();
    if factor != 1.0 && !chunk.terms.as_input().is_empty() {
        for column in routing::packets(chunk.input.size()[1]) {
            gathered.set_vector(
                [row, column],
                gathered.as_input().vector([row, column]) * factor,
            );
        }
    }
}

/// Adds up the parts of the gradient of each slot's input, and gives it to its token.
pub(super) fn spread<T: Float>(chunk: &Chunk) {
    let row = routing::start();
    let Some(slot) = chunk.slot(row) else {
        return;
    };
    let factor = chunk.factors.get(slot.row);
    for column in routing::packets(chunk.input.size()[1]) {
        let (mut sums, mut part) = (Vector::<T>::splat(0.0), 0);
        while let Some(Piece { shift, .. }) = Piece::read(*chunk.lists.dinput, part) {
            let half = |half: usize| {
                chunk
                    .dinput_parts
                    .packet([shift + row, column + 4 * half as u32])
            };
            (sums, part) = (sums + Vector::unpack_wide(half), part + 1);
        }
        chunk.dinput.set_vector([slot.token, column], sums * factor);
    }
}
