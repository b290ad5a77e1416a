//! The gradients of the gate and of up, from `dy · weight`, which is that of their product.

use crate::activation::Activation;
use core::marker::PhantomData;
use rowfuse_rows::Vector;
use rowfuse_tiles::{
    Bf16, Chained, Engine, Epilogue, Factor, Factors, Fragment, Input, Output, Packets, Raster,
    Tile, Writer,
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub activation: Activation,
    pub limit: f32,
    pub factors: [Input<Bf16>; 2],
    /// The steps of those two. Any further ones are those of the adapter.
    pub steps: u32,
    pub low_rank: [Input<Bf16>; 2],
    /// The gate and up.
    pub sides: [Input<Bf16>; 2],
    /// Their gradients, and the forward's result again unless that is empty.
    pub results: [Output<Bf16>; 3],
    pub tiles: Raster,
}

struct Ungating<'a, T>(&'a Args, PhantomData<T>);

impl<T: Factor> Ungating<'_, T> {
    /// Each is a fragment of the gate, of up, and of their product's gradient.
    #[inline(always)]
    fn ungate(&self, activation: Activation, strip: &[[Packets; 3]; 2]) {
        for operands in strip {
            let [row, column] = operands[0].place;
            for index in 0..4 {
                let operands = operands.map(|it| Vector::<T>::unpack(it.packets[index]));
                let found = activation.gradients(self.0.limit, operands);
                // Storing each packet at once keeps the assembler from working on more than the registers hold.
                let place = [row + index as u32 * Packets::APART, column];
                (0..3).for_each(|at| self.0.results[at].set_packet(place, found[at].pack::<T>(0)));
            }
        }
    }
}

impl<T: Factor> Epilogue for Ungating<'_, T> {
    const ROUNDS_FIRST: bool = true;

    #[inline(always)]
    fn finish<const PANELS: usize>(
        &self,
        _: &Tile,
        strip: [Fragment; PANELS],
        writer: &mut Writer,
    ) {
        const { assert!(PANELS == 2) }
        // Each store would check this, and the values that are held across such a branch spill.
        assert!(self.0.results.iter().all(|it| it.as_input().is_aligned()));
        // The loads are under way while the sums are laid out. A prefetch would only be evicted.
        let sides = |at: usize| {
            self.0
                .sides
                .map(|side| side.packets(Packets::place_in(strip[at].place)))
        };
        let [[gates, ups], [more_gates, more_ups]] = [sides(0), sides(1)];
        let strip = &[
            [gates, ups, writer.packets::<T>(strip[0])],
            [more_gates, more_ups, writer.packets::<T>(strip[1])],
        ];
        // With the choice outside, each activation is one stretch of code with no branch.
        match self.0.activation {
            Activation::Silu => self.ungate(Activation::Silu, strip),
            Activation::GeluTanh => self.ungate(Activation::GeluTanh, strip),
            Activation::Gelu => self.ungate(Activation::Gelu, strip),
            Activation::Clamped => self.ungate(Activation::Clamped, strip),
        }
    }
}

#[inline(always)]
pub(super) fn run<E: Engine, T: Factor>(args: &Args) {
    let factors = |[a, b]: [Input<Bf16>; 2]| {
        Factors::<T>::new(a.cast(), b.cast()).with_transposed([false, true])
    };
    let factors = Chained {
        first: factors(args.factors),
        steps: args.steps,
        second: factors(args.low_rank),
    };
    E::multiply(&factors, &args.tiles, &Ungating::<T>(args, PhantomData));
}
