//! The matrix: each suite's kinds, types, shapes and data.

use super::{
    cell::{Kind, Parameters, Quant, Recipe},
    data::Data,
    stopwatch::Method,
};
use crate::{
    DType::{self, Bf16, F16, F32},
    Rounding,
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
}

/// Rows and columns.
pub type Shapes = &'static [(usize, usize)];

/// What stands in for every suite's shapes on the simulator: an aligned one and an odd one.
pub const SIMULATOR_SHAPES: Shapes = &[(32, 256), (3, 1001)];

pub struct Definition {
    pub groups: &'static [(&'static [Kind], Shapes)],
    pub dtypes: &'static [DType],
    /// For the kind `fwd`.
    pub quants: &'static [Quant],
    /// Without autotuning, with it, or both.
    pub tuned: &'static [bool],
    pub method: Method,
    pub recipe: Recipe,
}

const PLAIN: Definition = Definition {
    groups: &[],
    dtypes: &[Bf16],
    quants: &[Quant::None],
    tuned: &[false],
    method: Method::Cold,
    recipe: Recipe {
        data: Data::Normal { deviation: 1.0 },
        eps: 1e-6,
        parameters: Parameters::LikeX,
        rounding: Rounding::Single,
        stores_statistics: false,
        baseline: false,
    },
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

impl Suite {
    pub fn definition(self) -> Definition {
        match self {
            Self::Training => Definition {
                groups: &[(&[Kind::Fwd, Kind::Bwd], TRAINING)],
                dtypes: &[Bf16, F16],
                quants: &[Quant::None, Quant::Fp8, Quant::Fp8Transposed],
                recipe: Recipe {
                    data: Data::Normal { deviation: 0.1 },
                    eps: 1e-5,
                    stores_statistics: true,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Widths => Definition {
                groups: &[(&[Kind::Fwd], WIDTHS)],
                recipe: Recipe {
                    parameters: Parameters::F32,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Schedules => Definition {
                groups: &[(
                    &[Kind::FwdTiled, Kind::FwdGather, Kind::FwdPersistent],
                    SCHEDULES,
                )],
                dtypes: &[F16, F32, Bf16],
                tuned: &[false, true],
                recipe: Recipe {
                    data: Data::Uniform {
                        low: 0.0,
                        high: 1.0,
                    },
                    eps: 1e-5,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Layernorm => Definition {
                groups: &[(&[Kind::LnFwd], &[(1048576, 512)])],
                method: Method::Sustained {
                    calls: Some(10_000),
                },
                recipe: Recipe {
                    data: Data::Uniform {
                        low: -5e4,
                        high: 5e4,
                    },
                    eps: 1e-3,
                    parameters: Parameters::Absent,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Llama => Definition {
                groups: &[(&[Kind::FwdBwd], LLAMA_NORM), (&[Kind::Ce], LLAMA_LOSS)],
                recipe: Recipe {
                    rounding: Rounding::Llama,
                    baseline: true,
                    ..PLAIN.recipe
                },
                ..PLAIN
            },
            Self::Decode => Definition {
                groups: &[(&[Kind::Fwd, Kind::AddFwd], DECODE)],
                ..PLAIN
            },
        }
    }

    pub fn has(self, kind: Kind) -> bool {
        let mut groups = self.definition().groups.iter();
        groups.any(|(kinds, _)| kinds.contains(&kind))
    }
}
