//! Makes the factors of a product in FP8: of a matrix, of a gated unit's result, or of its gradients.

mod block;

use crate::{
    activation::Activation,
    experts::{gate_and_up, unzipped},
    linear::Joined,
    routing,
};
pub use block::{Cast, THREADS};
use block::{Square, cast, own_square};
use core::array;
use rowfuse_device::{Packet, Slice, hint, thread};
use rowfuse_rows::{Float, Vector, entries};
use rowfuse_tiles::{Bf16, Input, Output, SCALED_BLOCK};

/// How the grid covers a stack of matrices.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Blocks {
    /// Those down one matrix, and across it.
    pub size: [u32; 2],
    /// One word, if only so many rows count.
    pub used: Slice<u32>,
}

impl Blocks {
    /// This block's matrix, its first row and column, and those of this thread's square.
    #[inline(always)]
    fn own(&self) -> Option<(u32, [u32; 2], [u32; 2])> {
        hint::needs_hopper();
        routing::start();
        let (index, [down, across]) = (thread::block_idx_x(), self.size.map(|it| it.max(1)));
        let corner = [index / across % down, index % across].map(|it| it * SCALED_BLOCK);
        let place = [0, 1].map(|axis| corner[axis] + 8 * own_square()[axis]);
        let counts = self.used.is_empty() || corner[0] < self.used.get(0);
        counts.then_some((index / across / down, corner, place))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Args {
    pub blocks: Blocks,
    pub x: Joined<Input<Bf16>>,
    pub is_joined_down: bool,
    /// As it lies, and transposed.
    pub casts: [Cast; 2],
}

#[inline(always)]
fn square_of(matrix: Input<Bf16>, [row, column]: [u32; 2]) -> Square {
    array::from_fn(|at| matrix.packet([row + at as u32, column]))
}

fn plain<T: Float>(args: &Args) {
    let Some((group, corner, place)) = args.blocks.own() else {
        return;
    };
    let first = args.x.parts[0].of_group(group);
    let (x, place) = args
        .x
        .find(first, Input::unless, args.is_joined_down, place);
    let square = square_of(x, place);
    cast::<T>(&square, &args.casts.map(|it| it.of_group(group)), corner);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct GluArgs {
    pub blocks: Blocks,
    pub activation: Activation,
    pub limit: f32,
    /// The gate and up. If they are interleaved, each is the matrix that has both.
    pub sides: [Input<Bf16>; 2],
    pub is_interleaved: bool,
    /// Those of their gated product.
    pub casts: [Cast; 2],
}

#[inline(always)]
fn gated<T: Float>(args: &GluArgs, pair: [Packet; 2]) -> Packet {
    let pair = if args.is_interleaved {
        unzipped(pair.map(|it| it.map(hint::unhoisted)))
    } else {
        pair
    };
    let [gate, up] = (args.activation).factors(args.limit, pair.map(Vector::<T>::unpack));
    // Or the compiler would hold both factors until the cast.
    (gate.value * up.value).pack::<T>(0).map(hint::unhoisted)
}

fn glu<T: Float>(args: &GluArgs) {
    let Some((_, corner, [row, column])) = args.blocks.own() else {
        return;
    };
    let sides: [_; 8] = array::from_fn(|at| {
        gate_and_up(&args.sides, args.is_interleaved, [row + at as u32, column])
    });
    let square = sides.map(|pair| gated::<T>(args, pair));
    cast::<T>(&square, &args.casts, corner);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct GluBackwardArgs {
    pub forward: GluArgs,
    pub dy: Input<Bf16>,
    /// The gradients of the gate and of up.
    pub dsides: [Output<Bf16>; 2],
    /// Those of the two, side by side.
    pub casts: [Cast; 2],
}

/// Stores the gradients of four rows, and gives their product. The operands of all eight would leave no
/// register to work in.
#[inline(always)]
fn ungate<T: Float>(args: &GluBackwardArgs, [row, column]: [u32; 2]) -> [Packet; 4] {
    let GluArgs {
        activation,
        limit,
        sides: [gate, up],
        ..
    } = args.forward;
    let place = |at: usize| [row + at as u32, column];
    let rows: [_; 4] = array::from_fn(|at| [gate, up, args.dy].map(|it| it.packet(place(at))));
    let mut products = [[0; 4]; 4];
    for (at, row) in rows.iter().enumerate() {
        let [dgate, dup, product] = activation.gradients(limit, row.map(Vector::<T>::unpack));
        args.dsides[0].set_packet(place(at), dgate.pack::<T>(0));
        args.dsides[1].set_packet(place(at), dup.pack::<T>(0));
        products[at] = product.pack::<T>(0);
    }
    products
}

fn glu_backward<T: Float>(args: &GluBackwardArgs) {
    let Some((_, corner, [row, column])) = args.forward.blocks.own() else {
        return;
    };
    let products = [
        ungate::<T>(args, [row, column]),
        ungate::<T>(args, [row + 4, column]),
    ];
    // A gradient comes back from L2 while the square before it is cast.
    let [dgate, dup] = args.dsides.map(|it| it.as_input());
    let gates = square_of(dgate, [row, column]);
    cast::<T>(
        &array::from_fn(|at| products[at / 4][at % 4]),
        &args.forward.casts,
        corner,
    );
    let ups = square_of(dup, [row, column]);
    cast::<T>(&gates, &args.casts, corner);
    cast::<T>(&ups, &args.casts, [corner[0], corner[1] + dgate.size()[1]]);
}

entries! {
    pub static PLAIN: Args = plain::<T> => {
        linear_cast_fp8: [F16, Bf16] registers [64, 64];
    }

    pub static GLU: GluArgs = glu::<T> => {
        linear_cast_fp8_glu: [F16, Bf16] registers [128, 128];
    }

    pub static GLU_BACKWARD: GluBackwardArgs = glu_backward::<T> => {
        linear_cast_fp8_glu_backward: [F16, Bf16] registers [128, 128];
    }
}
