//! The gradients of the gate and of up, from `dy · weight`, which is that of their product.

use crate::activation::Activation;
use core::{array, marker::PhantomData};
use rowfuse_device::warp;
use rowfuse_rows::Vector;
use rowfuse_tiles::{
    Bf16, Chained, Engine, Epilogue, F32, Factor, Factors, Fragment, Input, Listed, Output, PANEL,
    Packets, Tile, Writer,
};

/// Each pair is the gate's and up's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub activation: Activation,
    pub limit: f32,
    pub factors: [Input<Bf16>; 2],
    pub is_transposed: bool,
    /// The steps of those two. Any further ones are those of the adapter.
    pub steps: u32,
    pub low_rank: [Input<Bf16>; 2],
    pub sides: [Input<Bf16>; 2],
    pub gradients: [Output<Bf16>; 2],
    /// Then the first of `gradients` gets both, in alternate columns.
    pub is_interleaved: bool,
    /// Gets the forward's result again, unless it is empty.
    pub product: Output<Bf16>,
    /// A column that multiplies the rows of all three, unless it is empty.
    pub row_weights: Input<F32>,
    /// Then gets the gradients of those, in a part for each column of tiles.
    pub parts: Output<F32>,
    pub tiles: Listed,
}

struct Ungating<'a, T>(&'a Args, PhantomData<T>);

/// A fragment of each: the gate, up, and the gradient of their product before the row's weight.
type Operands = [Packets; 3];

impl<T: Factor> Ungating<'_, T> {
    /// One stretch of code with no branch, if the first two are constants. The `usual` strip has no
    /// weights and no interleaving.
    #[inline(always)]
    fn ungate(
        &self,
        activation: Activation,
        is_usual: bool,
        (left, right): &(Operands, Packets),
        part: u32,
    ) {
        let (args, row) = (self.0, right.place[0]);
        let rows = [0, 1, 2, 3].map(|index| row + index * Packets::APART);
        let is_weighted = !is_usual && !args.row_weights.is_empty();
        let weights = rows.map(|row| {
            if is_weighted {
                args.row_weights.get([row, 0])
            } else {
                1.0
            }
        });
        let mut dots = [0.0; 4];
        let found = self.gradients(activation, *left, weights, &mut dots);
        // A load would wait behind the stores.
        let [gates, ups] = self.sides(right.place);
        self.store(is_usual, found);
        self.store(
            is_usual,
            self.gradients(activation, [gates, ups, *right], weights, &mut dots),
        );
        if is_weighted {
            let add_neighbour = |sum, &apart| sum + warp::warp_shuffle_xor(sum, apart);
            let dots = dots.map(|dot| [1, 2, 4].iter().fold(dot, add_neighbour));
            if warp::lane_id().is_multiple_of(8) {
                (0..4).for_each(|index| args.parts.set([rows[index], part], dots[index]));
            }
        }
    }

    #[inline(always)]
    fn sides(&self, place: [u32; 2]) -> [Packets; 2] {
        [
            self.0.sides[0].packets(place),
            self.0.sides[1].packets(place),
        ]
    }

    /// Those of the gate and of up, and their product. `dots` get those of the weights.
    #[inline(always)]
    fn gradients(
        &self,
        activation: Activation,
        operands: Operands,
        weights: [f32; 4],
        dots: &mut [f32; 4],
    ) -> [Packets; 3] {
        let (args, mut results) = (self.0, operands);
        for index in 0..4 {
            let [gate, up, dy] = operands.map(|it| Vector::<T>::unpack(it.packets[index]));
            let [gate, up] = activation.factors(args.limit, [gate, up]);
            let product = gate.value * up.value;
            dots[index] += product.dot(dy);
            let (product, dy) = (product * weights[index], dy * weights[index]);
            let found = [
                dy * up.value * gate.slope,
                dy * gate.value * up.slope,
                product,
            ];
            (0..3).for_each(|at| results[at].packets[index] = found[at].pack::<T>(0));
        }
        results
    }

    #[inline(always)]
    fn store(&self, is_usual: bool, [dgate, dup, product]: [Packets; 3]) {
        let args = self.0;
        args.product.set_packets(product);
        if is_usual || !args.is_interleaved {
            args.gradients[0].set_packets(dgate);
            args.gradients[1].set_packets(dup);
        } else {
            args.gradients[0].set_packets(zipped(dgate, dup, 0));
            args.gradients[0].set_packets(zipped(dgate, dup, 1));
        }
    }
}

/// The left or the right `half` of some gates and their ups, in alternate columns.
#[inline(always)]
fn zipped(gates: Packets, ups: Packets, half: usize) -> Packets {
    let word = |index: usize, at: usize| {
        let [gate, up] = [gates, ups].map(|it| it.packets[index][2 * half + at / 2]);
        match at % 2 {
            0 => gate & 0xFFFF | up << 16,
            _ => gate >> 16 | up & 0xFFFF_0000,
        }
    };
    Packets {
        packets: array::from_fn(|index| array::from_fn(|at| word(index, at))),
        place: [gates.place[0], 2 * gates.place[1] + 8 * half as u32],
    }
}

impl<T: Factor> Epilogue for Ungating<'_, T> {
    const ROUNDS_FIRST: bool = true;

    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        tile: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        const { assert!(PANELS == 2) }
        let (args, part) = (self.0, tile.column / (2 * PANEL));
        // The loads are under way while the sums are laid out.
        let [gates, ups] = self.sides(Packets::place_in(strip[0].place));
        let strip = &(
            [gates, ups, writer.packets::<T>(strip[0])],
            writer.packets::<T>(strip[1]),
        );
        match (
            args.activation,
            args.row_weights.is_empty() && !args.is_interleaved,
        ) {
            (Activation::Silu, true) => self.ungate(Activation::Silu, true, strip, part),
            (Activation::Silu, _) => self.ungate(Activation::Silu, false, strip, part),
            (Activation::GeluTanh, _) => self.ungate(Activation::GeluTanh, false, strip, part),
            (Activation::Gelu, _) => self.ungate(Activation::Gelu, false, strip, part),
            (Activation::Clamped, _) => self.ungate(Activation::Clamped, false, strip, part),
        }
    }

    #[inline(always)]
    fn expect(&self, place: [u32; 2], fragments: u32) {
        for side in &self.0.sides {
            side.prefetch(place, fragments);
        }
    }
}

#[inline(always)]
pub(super) fn run<E: Engine, T: Factor>(args: &Args) {
    let factors = |[a, b]: [Input<Bf16>; 2]| {
        Factors::<T>::new(a.cast(), b.cast()).with_transposed([false, args.is_transposed])
    };
    let factors = Chained {
        first: factors(args.factors),
        steps: args.steps,
        second: factors(args.low_rank),
    };
    E::multiply(&factors, &args.tiles, &Ungating::<T>(args, PhantomData));
}
