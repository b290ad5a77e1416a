//! The matrix: each suite's kinds, types, shapes and data.

use super::{cell::Kind, data::Data, stopwatch::Method};
use crate::{
    DType::{self, Bf16, F16, F32},
    spec::benchmark::{Parameters, Quant, Recipe},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Suite {
    Training,
    Widths,
    Schedules,
    #[value(alias = "layer_norm")]
    Layernorm,
    Llama,
    Decode,
    Products,
}

/// Rows and columns.
pub type Shapes = &'static [(usize, usize)];

/// What stands in for every suite's shapes on the simulator: an aligned one and an odd one.
pub const SIMULATOR_SHAPES: Shapes = &[(32, 256), (3, 1001)];

pub struct Definition {
    pub groups: &'static [(&'static [&'static str], Shapes)],
    pub dtypes: &'static [DType],
    /// For the kind `fwd`.
    pub quants: &'static [Quant],
    /// Without autotuning, with it, or both.
    pub tuned: &'static [bool],
    pub method: Method,
    pub data: Data,
    pub recipe: Recipe,
    pub wants_baseline: bool,
}

const PLAIN: Definition = Definition {
    groups: &[],
    dtypes: &[Bf16],
    quants: &[Quant::None],
    tuned: &[false],
    method: Method::Cold,
    data: Data::Normal { deviation: 1.0 },
    recipe: Recipe {
        eps: 1e-6,
        parameters: Parameters::LikeX,
        rounds_before_weight: false,
        stores_statistics: false,
    },
    wants_baseline: false,
};

const TRAINING: Shapes = &[
    (4096, 1024),
    (8192, 2048),
    (8192, 4096),
    (8192, 8192),
    (16384, 4096),
    (4096, 12288),
    (2048, 16384),
    (1024, 32768),
    (256, 65536),
    (29, 17389),
];

const WIDTHS: Shapes = &[
    (32768, 256),
    (32768, 512),
    (32768, 1024),
    (32768, 2048),
    (32768, 4096),
    (32768, 8192),
    (32768, 16384),
    (32768, 32768),
    (32768, 65536),
    (16384, 131072),
    (8192, 262144),
    (576000, 384),
    (576000, 512),
    (1152000, 384),
    (1152000, 512),
];

const SCHEDULES: Shapes = &[
    (262144, 1024),
    (262144, 2048),
    (262144, 4096),
    (65536, 8192),
    (65536, 16384),
];

const LLAMA_NORM: Shapes = &[(256, 4096), (1024, 4096), (4096, 4096), (16384, 4096)];

const LLAMA_LOSS: Shapes = &[(128, 128256), (256, 128256), (512, 128256), (1024, 128256)];

const DECODE: Shapes = &[
    (1, 4096),
    (8, 4096),
    (32, 4096),
    (128, 4096),
    (1, 8192),
    (8, 8192),
    (32, 8192),
    (128, 8192),
    (4096, 128),
];

/// The first product of four models' MLPs, and the K of each.
const PRODUCTS: Shapes = &[(8192, 3072), (8192, 6912), (8192, 8192), (8192, 12288)];
const DEPTHS: [usize; 4] = [1024, 1152, 2048, 4096];

/// The K that goes with a shape.
pub fn usual_depth(rows: usize, columns: usize) -> usize {
    let place = PRODUCTS.iter().position(|shape| *shape == (rows, columns));
    place.map_or(columns, |place| DEPTHS[place])
}

impl Suite {
    pub fn definition(self) -> Definition {
        match self {
            Self::Training => Definition {
                groups: &[(&["fwd", "bwd"], TRAINING)],
                dtypes: &[Bf16, F16],
                quants: &[Quant::None, Quant::Fp8, Quant::Fp8Transposed],
                data: Data::Normal { deviation: 0.1 },
                recipe: Recipe {
                    eps: 1e-5,
                    stores_statistics: true,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Widths => Definition {
                groups: &[(&["fwd"], WIDTHS)],
                recipe: Recipe {
                    parameters: Parameters::F32,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Schedules => Definition {
                groups: &[(&["fwd_tiled", "fwd_gather", "fwd_persistent"], SCHEDULES)],
                dtypes: &[F16, F32, Bf16],
                tuned: &[false, true],
                data: Data::Uniform {
                    low: 0.0,
                    high: 1.0,
                },
                recipe: Recipe {
                    eps: 1e-5,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Layernorm => Definition {
                groups: &[(&["ln_fwd"], &[(1048576, 512)])],
                method: Method::Sustained {
                    calls: Some(10_000),
                },
                data: Data::Uniform {
                    low: -5e4,
                    high: 5e4,
                },
                recipe: Recipe {
                    eps: 1e-3,
                    parameters: Parameters::Absent,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Llama => Definition {
                groups: &[(&["fwd_bwd"], LLAMA_NORM), (&["ce"], LLAMA_LOSS)],
                wants_baseline: true,
                recipe: Recipe {
                    rounds_before_weight: true,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Products => Definition {
                groups: &[(&["linear", "linear_dx", "linear_dw"], PRODUCTS)],
                ..PLAIN
            },
            Self::Decode => Definition {
                groups: &[(&["fwd", "add_fwd"], DECODE)],
                ..PLAIN
            },
        }
    }

    pub fn has(self, kind: Kind) -> bool {
        let mut groups = self.definition().groups.iter();
        groups.any(|(kinds, _)| kinds.contains(&kind.name))
    }
}
