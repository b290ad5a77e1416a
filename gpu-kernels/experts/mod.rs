//! What a layer of experts does around its products: it moves rows between tokens and slots.

use crate::activation::Activation;
use crate::routing::{self, BAD, Either, Indices, NONE, Routes, WARP_COLUMNS, across_warp};
use rowfuse_device::{Packet, Slice, WARP_SIZE, shared_array, thread, warp};
use rowfuse_rows::{Float, Vector, entries};
use rowfuse_tiles::{Bf16, F32, Input, Output, PANEL, Piece};

/// The columns of a token that one warp of `combine` has.
pub const COMBINED_COLUMNS: u32 = 2 * WARP_COLUMNS;
/// The warps in a block of `sum_slots`.
pub const SUMMING_WARPS: u32 = 8;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub routes: Routes,
    /// The experts that each token chooses.
    pub choices: u32,
    /// A row for each token, or none for weights of 1.
    pub weights: Either,
    pub source: Input<Bf16>,
    pub target: Output<Bf16>,
    /// A column with the weight of each slot, or empty.
    pub slot_weights: Output<F32>,
}

/// A warp reads a token's row once, and gives it and its weights to its slots. It also gives zeros to the
/// slot of its own number, if that is padding.
fn gather<T: Float>(args: &Args) {
    const AHEAD: usize = 8;
    let (own, [tokens, width], routes) = (routing::start(), args.source.size(), &args.routes);
    if own < routes.used.get(0) && routes.entries.get(own as usize) == NONE {
        routing::packets(width).for_each(|column| args.target.set_packet([own, column], [0; 4]));
        routing::lanes(1).for_each(|_| args.slot_weights.set([own, 0], 0.0));
    }
    if own >= tokens {
        return;
    }
    // An entry that has no slot has one beyond the edges.
    let slot = |choice: u32| routes.slots.get((own * args.choices + choice) as usize);
    for choice in routing::lanes(args.choices) {
        args.slot_weights.set(
            [slot(choice), 0],
            args.weights.get::<T>([own, choice]).unwrap_or(1.0),
        );
    }
    for first in (8 * warp::lane_id()..width).step_by(AHEAD * WARP_COLUMNS as usize) {
        let column = |at: usize| first + at as u32 * WARP_COLUMNS;
        let packets: [_; AHEAD] = core::array::from_fn(|at| args.source.packet([own, column(at)]));
        for slot in (0..args.choices).map(slot) {
            (0..AHEAD).for_each(|at| args.target.set_packet([slot, column(at)], packets[at]));
        }
    }
}

/// A warp adds up some columns of a token's slots, with their weights, in the order of its choices.
fn combine<T: Float>(args: &Args) {
    const AHEAD: usize = 4;
    let (warp, [tokens, width]) = (routing::start(), args.target.as_input().size());
    let across = width.div_ceil(COMBINED_COLUMNS).max(1);
    let (token, first) = (
        warp / across,
        warp % across * COMBINED_COLUMNS + 8 * warp::lane_id(),
    );
    if token >= tokens {
        return;
    }
    let (columns, mut sums) = ([first, first + WARP_COLUMNS], [Vector::<T>::splat(0.0); 2]);
    for first in (0..args.choices).step_by(AHEAD) {
        let choices: [u32; AHEAD] = core::array::from_fn(|at| first + at as u32);
        let slots = choices.map(|choice| match choice < args.choices {
            true => (args.routes.slots).get((token * args.choices + choice) as usize),
            false => NONE,
        });
        let rows = slots.map(|slot| columns.map(|column| args.source.packet([slot, column])));
        for at in 0..AHEAD {
            let weight = match slots[at] {
                NONE => 0.0,
                BAD => f32::NAN,
                _ => args.weights.get::<T>([token, choices[at]]).unwrap_or(1.0),
            };
            let add = |side: usize| {
                Vector::unpack(rows[at][side]).mul_add(Vector::splat(weight), sums[side])
            };
            sums = [add(0), add(1)];
        }
    }
    for (&column, &sums) in columns.iter().zip(&sums) {
        args.target.cast::<T>().set_vector([token, column], sums);
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UngateArgs {
    pub activation: Activation,
    pub limit: f32,
    /// One word: the slots in use.
    pub used: Slice<u32>,
    /// Each slot's gates and its ups, as [`gate_and_up`] takes them.
    pub kept: [Input<Bf16>; 2],
    pub is_kept_interleaved: bool,
    /// Has the gradient of their product before the slot's weight, and gets that product times the weight.
    pub gated: Output<Bf16>,
    /// Gets the gradients of the gates and then the ups, or of the same in alternate columns.
    pub dsides: Output<Bf16>,
    pub is_interleaved: bool,
    /// Columns: each slot's weight, and the product's share of its gradient.
    pub slot_weights: Input<F32>,
    pub dots: Output<F32>,
}

/// A warp finds the gradients of a slot's gates and ups. In a product's epilogue, this traffic would
/// evict the weights that the other blocks have yet to read.
fn ungate<T: Float>(args: &UngateArgs) {
    let (slot, gates) = (
        routing::start(),
        args.kept[0].size()[1] >> u32::from(args.is_kept_interleaved),
    );
    if slot >= args.used.get(0) {
        return;
    }
    let (weight, mut dot) = (args.slot_weights.get([slot, 0]), 0.0);
    let gated = args.gated.cast::<T>();
    for column in routing::packets(gates) {
        let both = gate_and_up(&args.kept, args.is_kept_interleaved, [slot, column]);
        let both = if args.is_kept_interleaved {
            unzipped(both)
        } else {
            both
        };
        let [gate, up] = both.map(Vector::<T>::unpack);
        let dy = gated.as_input().vector([slot, column]);
        let [dgate, dup, product] = args
            .activation
            .gradients(args.limit, [gate, up, dy * weight]);
        dot += product.dot(dy);
        gated.set_vector([slot, column], product * weight);
        let (columns, packets) = match [dgate, dup].map(|it| it.pack::<T>(0)) {
            both if args.is_interleaved => ([2 * column, 2 * column + 8], zipped(both)),
            both => ([column, gates + column], both),
        };
        (0..2).for_each(|at| args.dsides.set_packet([slot, columns[at]], packets[at]));
    }
    let dot = across_warp(dot, |one, other| one + other);
    routing::lanes(1).for_each(|_| args.dots.set([slot, 0], dot));
}

/// Eight gates and their ups, as they lie: in two matrices, or in alternate columns of one.
#[inline(always)]
pub(crate) fn gate_and_up(
    [gates, ups]: &[Input<Bf16>; 2],
    is_interleaved: bool,
    [row, column]: [u32; 2],
) -> [Packet; 2] {
    let first = column << u32::from(is_interleaved);
    [
        gates.packet([row, first]),
        ups.packet([row, first + 8 * u32::from(is_interleaved)]),
    ]
}

/// Eight gates and their ups, from alternate columns.
#[inline(always)]
pub(crate) fn unzipped(pairs: [Packet; 2]) -> [Packet; 2] {
    let pair = |at: usize| pairs[at / 4][at % 4];
    [
        core::array::from_fn(|word| pair(2 * word) & 0xFFFF | pair(2 * word + 1) << 16),
        core::array::from_fn(|word| pair(2 * word) >> 16 | pair(2 * word + 1) & 0xFFFF_0000),
    ]
}

/// The other way round.
fn zipped([gates, ups]: [Packet; 2]) -> [Packet; 2] {
    let pair = |at: usize| match at % 2 {
        0 => gates[at / 2] & 0xFFFF | ups[at / 2] << 16,
        _ => gates[at / 2] >> 16 | ups[at / 2] & 0xFFFF_0000,
    };
    [0, 4].map(|first| core::array::from_fn(|at| pair(first + at)))
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct WeighArgs {
    pub slots: Slice<u32>,
    pub indices: Indices,
    pub choices: u32,
    /// A column: each slot's share from its gated product.
    pub dots: Input<F32>,
    pub dy: Input<Bf16>,
    /// A row for each expert, or empty.
    pub down_bias: Input<Bf16>,
    pub dweights: Either,
}

/// Finds the gradient of an entry's weight: `dy` times what its expert gave. With a bias that takes a
/// warp, and otherwise a thread.
fn weigh<T: Float>(args: &WeighArgs) {
    let (warp, choices, has_bias) = (
        routing::start(),
        args.choices.max(1),
        !args.down_bias.is_empty(),
    );
    let entry = if has_bias {
        warp
    } else {
        warp * WARP_SIZE + warp::lane_id()
    };
    if entry as usize >= args.slots.len() {
        return;
    }
    let (slot, token) = (args.slots.get(entry as usize), entry / choices);
    let mut sum = 0.0;
    if slot < BAD {
        let expert = args.indices.get(entry) as u32;
        for column in routing::packets(args.down_bias.size()[1]) {
            let bias = args.down_bias.cast::<T>().vector([expert, column]);
            sum += bias.dot(args.dy.cast().vector([token, column]));
        }
    }
    if has_bias {
        sum = across_warp(sum, |one, other| one + other);
    }
    if !has_bias || warp::lane_id() == 0 {
        let gradient = if slot == BAD {
            f32::NAN
        } else {
            sum + args.dots.get([slot, 0])
        };
        args.dweights.set::<T>([token, entry % choices], gradient);
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SumArgs {
    pub by_depth: Slice<u32>,
    /// The panels of slots in one of its steps.
    pub step_panels: u32,
    pub rows: Input<Bf16>,
    /// A column, or empty for weights of 1.
    pub slot_weights: Input<F32>,
    pub sums: Either,
}

/// A block adds up some columns of an expert's slots, for the gradient of a bias.
fn sum_slots<T: Float>(args: &SumArgs) {
    let (warp, across) = (
        routing::start(),
        args.rows.size()[1].div_ceil(WARP_COLUMNS).max(1),
    );
    let (expert, share) = (warp / SUMMING_WARPS / across, warp % SUMMING_WARPS);
    let column = warp / SUMMING_WARPS % across * WARP_COLUMNS + 8 * warp::lane_id();
    let piece = Piece::read(args.by_depth, expert).unwrap_or(Piece {
        steps: 0,
        ..Piece::END
    });
    let mut sums = Vector::<T>::splat(0.0);
    for panel in
        args.step_panels * piece.first_step..args.step_panels * (piece.first_step + piece.steps)
    {
        let slots: [u32; (PANEL / SUMMING_WARPS) as usize] =
            core::array::from_fn(|at| panel * PANEL + at as u32 * SUMMING_WARPS + share);
        let packets = slots.map(|slot| args.rows.packet([slot, column]));
        for (&slot, &packet) in slots.iter().zip(&packets) {
            let weight = if args.slot_weights.is_empty() {
                1.0
            } else {
                args.slot_weights.get([slot, 0])
            };
            sums = Vector::unpack(packet).mul_add(Vector::splat(weight), sums);
        }
    }
    let shares = shared_array![f32; (SUMMING_WARPS * WARP_COLUMNS) as usize];
    let place = |share: u32, at: usize| {
        ((share as usize * 8 + at) * WARP_SIZE as usize) + warp::lane_id() as usize
    };
    (0..8).for_each(|at| shares.set(place(share, at), sums.lane(at)));
    thread::sync_threads();
    if share == 0 {
        let total =
            |at| (0..SUMMING_WARPS).fold(0.0, |sum, share| sum + shares.get(place(share, at)));
        args.sums
            .set_vector::<T>([expert, column], Vector::from_fn(total));
    }
}

entries! {
    pub static GATHER: Args = gather::<T> => {
        linear_routes_gather: [F16, Bf16] registers [80, 80];
    }

    pub static COMBINE: Args = combine::<T> => {
        linear_routes_combine: [F16, Bf16] registers [80, 80];
    }

    pub static UNGATE: UngateArgs = ungate::<T> => {
        linear_routes_ungate: [F16, Bf16] registers [96, 96];
    }

    pub static WEIGH: WeighArgs = weigh::<T> => {
        linear_routes_weigh: [F16, Bf16];
    }

    pub static SUM_SLOTS: SumArgs = sum_slots::<T> => {
        linear_routes_sum: [F16, Bf16] registers [96, 96];
    }
}
