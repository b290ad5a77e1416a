//! A product with an epilogue of its own: `y = relu(x · weightᵀ + bias)²`, as in Nemotron's MLP.

use rowfuse_device::kernel;
use rowfuse_tiles::{Bf16, Engine, Factors, Fragment, Input, Mma, Output, Raster, Wgmma, Writer};

kernel! {
    pub fn squared_relu<E>(x: Input<Bf16>, weight: Input<Bf16>, bias: Input<Bf16>, y: Output<Bf16>, tiles: Raster)
    for [squared_relu_by_mma: Mma, squared_relu_by_wgmma: Wgmma<4>] {
        let epilogue = |sums: Fragment, writer: &mut Writer| {
            let positive = (sums + bias.load_first_row(sums.place)).map(|value| value.max(0.0));
            writer.store(&y, positive.map(|value| value * value));
        };
        E::multiply(&Factors::new(x, weight), &tiles, &epilogue);
    }
}
