//! A gated unit in the epilogue of the product before it, and its gradient in that of the one after it.
//!
//! Each rounds the product first, so the results are those of `linear` and `glu` one after the other.

pub mod backward;
pub mod forward;

use rowfuse_rows::entries;
use rowfuse_tiles::Wgmma;

entries! {
    pub static FORWARD: forward::Args = forward::run::<Wgmma<2, 3>, T> => {
        linear_wgmma_glu: [F16, Bf16] registers [168, 168];
    }

    pub static BACKWARD: backward::Args = backward::run::<Wgmma<2, 3>, T> => {
        linear_wgmma_glu_backward: [F16, Bf16] registers [168, 168];
    }
}
