//! `y = activation(x · gate_weightᵀ) * (x · up_weightᵀ)`. A tile's panels are the gate's and up's in turn.

use crate::{activation::Activation, experts::unzipped};
use core::marker::PhantomData;
use rowfuse_device::{Packet, warp};
use rowfuse_rows::Vector;
use rowfuse_tiles::{
    Bf16, Chained, Engine, Epilogue, Factor, Fragment, Input, Listed, Output, PANEL, Packets,
    Panel, Source, Tile, Writer,
};

/// Each pair is the gate's and up's. Any but `weights` and `y` may be empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub activation: Activation,
    pub limit: f32,
    pub x: Input<Bf16>,
    pub weights: [Input<Bf16>; 2],
    pub biases: [Input<Bf16>; 2],
    pub is_transposed: bool,
    /// Then each pair of weights or biases is one matrix twice, whose columns alternate.
    pub is_interleaved: bool,
    /// The steps of `x`. Any further ones are those of the adapter.
    pub steps: u32,
    pub low_x: Input<Bf16>,
    pub low_weights: [Input<Bf16>; 2],
    pub sides: [Output<Bf16>; 2],
    pub y: Output<Bf16>,
    pub tiles: Listed,
}

impl Args {
    /// The matrix of a pair that the product's panel at `column` is from, and its column there.
    #[inline(always)]
    fn find<T: Factor>(
        &self,
        pair: &[Input<Bf16>; 2],
        tile: &Tile,
        column: u32,
    ) -> (Input<T>, u32) {
        let matrix = pair[0].unless(column & PANEL != 0, pair[1]);
        let apart = column / (2 * PANEL) * PANEL;
        let column = if self.is_interleaved { column } else { apart };
        (matrix.of_group(tile.group).cast(), column)
    }
}

struct Paired<'a, T> {
    args: &'a Args,
    x: Input<T>,
    weights: &'a [Input<Bf16>; 2],
}

impl<T: Factor> Source for Paired<'_, T> {
    type Element = T;

    fn transposed(&self) -> [bool; 2] {
        [false, self.args.is_transposed]
    }

    fn is_aligned(&self) -> bool {
        self.x.is_aligned() && self.weights.iter().all(Input::is_aligned)
    }

    fn end_of_run(&self, _: u32) -> u32 {
        u32::MAX
    }

    fn a(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        Panel::of(self.x, false, tile.row + index * PANEL, step)
    }

    fn b(&self, tile: &Tile, index: u32, step: u32) -> Panel<T> {
        let (weight, first) = self
            .args
            .find(self.weights, tile, tile.column + index * PANEL);
        Panel::of(weight, self.args.is_transposed, first, step)
    }
}

struct Gating<'a, T>(&'a Args, PhantomData<T>);

impl<T: Factor> Gating<'_, T> {
    #[inline(always)]
    fn gated(&self, activation: Activation, mut gates: Packets, ups: Packets) -> Packets {
        for (packet, &up) in gates.packets.iter_mut().zip(&ups.packets) {
            let [gate, up] =
                activation.factors(self.0.limit, [*packet, up].map(Vector::<T>::unpack));
            *packet = (gate.value * up.value).pack::<T>(0);
        }
        gates
    }

    #[inline(always)]
    fn biased(&self, tile: &Tile, sums: Fragment) -> Fragment {
        match self.0.find::<T>(&self.0.biases, tile, sums.place[1]) {
            (bias, _) if bias.is_empty() => sums,
            (bias, column) => sums + bias.load_first_row([0, column]),
        }
    }
}

impl<T: Factor> Epilogue for Gating<'_, T> {
    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        let args = self.0;
        for pair in strip.as_chunks::<2>().0 {
            let place = [pair[0].place[0], pair[0].place[1] / 2];
            let left = writer.packets::<T>(self.biased(tile, pair[0]).at(place));
            let right = writer.packets::<T>(self.biased(tile, pair[1]));
            let [mut gates, mut ups] = [
                left,
                Packets {
                    place: left.place,
                    ..right
                },
            ];
            if args.is_interleaved {
                let lane = warp::lane_id();
                let place = [left.place[0], place[1] + lane % 2 * 32 + lane % 8 / 2 * 8];
                (gates.place, ups.place) = (place, place);
                for (gate, up) in gates.packets.iter_mut().zip(&mut ups.packets) {
                    [*gate, *up] = traded([*gate, *up]);
                }
            }
            args.sides[0].set_packets(gates);
            args.sides[1].set_packets(ups);
            // With the choice outside, each activation is one stretch of code with no branch.
            args.y.set_packets(match args.activation {
                Activation::Silu => self.gated(Activation::Silu, gates, ups),
                Activation::Gelu => self.gated(Activation::Gelu, gates, ups),
                Activation::GeluTanh => self.gated(Activation::GeluTanh, gates, ups),
                Activation::Clamped => self.gated(Activation::Clamped, gates, ups),
            });
        }
    }
}

/// Eight gates and their ups, from alternating columns: an even lane gets those of its own and its
/// neighbour's `left` packets, and an odd one those of their `right` ones.
#[inline(always)]
fn traded([left, right]: [Packet; 2]) -> [Packet; 2] {
    let is_even = warp::lane_id().is_multiple_of(2);
    let taken = if is_even { right } else { left }.map(|word| warp::warp_shuffle_xor(word, 1));
    unzipped(if is_even {
        [left, taken]
    } else {
        [taken, right]
    })
}

#[inline(always)]
pub(super) fn run<E: Engine, T: Factor>(args: &Args) {
    let paired = |x: Input<Bf16>, weights| Paired::<T> {
        args,
        x: x.cast(),
        weights,
    };
    let factors = Chained {
        first: paired(args.x, &args.weights),
        steps: args.steps,
        second: paired(args.low_x, &args.low_weights),
    };
    E::multiply(&factors, &args.tiles, &Gating::<T>(args, PhantomData));
}
