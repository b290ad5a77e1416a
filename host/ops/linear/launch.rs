//! The launches of a product.

use super::{Argument, raw::Linear};
use gpu_kernels::linear::{Args, Fp8Args, Joined, Sink, SumArgs, entries::*};
use rowfuse_ops::product::{
    EngineKind, Listing, Matrices, Product, ProductKernels, ProductLaunch, slice,
};
use rowfuse_rows::{Entries, Float};
use rowfuse_runtime::{Array, DType, Error, Matrix, Result, Stack, TensorMaps};
use rowfuse_tiles::{Bf16, F32, Listed, PANEL, Scales};

rowfuse_ops::product_operation!(Linear);

// SAFETY: the kernels keep within the matrices that they are given.
unsafe impl ProductKernels for Linear {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        self.checked(&self.own_extras())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue_with(launch, &self.own_extras()) }
    }
}

/// What other operations add to a product.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// A list of pieces on the device.
    pub pieces: Option<(Listing, Array)>,
    /// `weight` and `bias`, or else `y`, are the first of so many, which follow each other.
    pub weights: Option<usize>,
    pub results: Option<usize>,
    pub scale: Option<f32>,
    /// What the rounding of `residual` lost, and room for what that of `y` loses.
    pub remainders: [Option<Matrix>; 2],
    /// Those of `x` and `weight`, whose every element is then two values in E4M3.
    pub scales: Option<[Matrix; 2]>,
    pub is_y_joined_down: bool,
}

impl Extras {
    pub fn engine(&self) -> Option<EngineKind> {
        self.scales.map(|_| EngineKind::Wgmma128x256)
    }

    /// `first` and those that follow it.
    pub fn stack(first: Matrix, count: Option<usize>) -> Stack {
        let (count, stride) = count.map_or((1, 0), |count| {
            (count, first.rows as i64 * first.row_stride)
        });
        Stack {
            first,
            count,
            stride,
        }
    }
}

impl Linear {
    fn own_extras(&self) -> Extras {
        Extras {
            is_y_joined_down: self.transposed_x,
            ..Extras::default()
        }
    }

    /// Its product as a part of another operation. `y` may have more rows.
    pub(crate) fn listed(&self, extras: &Extras) -> Result<Product> {
        let [m, n, k] = self.size()?;
        let mut product = Product::new(m, n, k);
        product.is_mapped = [self.x, self.weight].iter().all(TensorMaps::can_map);
        product.listing = extras.pieces.map(|(listing, _)| listing);
        product.reads_matrix = self.accumulate || self.residual.is_some();
        product.engine = extras.engine();
        Ok(product)
    }

    /// Plans and queues that.
    ///
    /// # Safety
    /// The operands are live, and so are those of `extras`.
    pub(crate) unsafe fn queue_beside(
        &self,
        launch: &ProductLaunch,
        extras: &Extras,
    ) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.queue_with(&launch.another(self.listed(extras)?)?, extras) }
    }

    /// # Safety
    /// As above, and `launch` was made for its product.
    pub(crate) unsafe fn queue_with(&self, launch: &ProductLaunch, extras: &Extras) -> Result<()> {
        let (narrow, wide) = match launch.plan.engine {
            EngineKind::Wgmma128x256 => (&WIDE, &WIDE_TO_F32),
            EngineKind::Wgmma128x192 => (&BROAD, &BROAD_TO_F32),
            EngineKind::Wgmma192x128 => (&TALL, &TALL_TO_F32),
            EngineKind::Wgmma128x128 => (&SQUARE, &SQUARE_TO_F32),
            EngineKind::Mma => (&PORTABLE, &PORTABLE_TO_F32),
        };
        let (narrow, wide) = ((narrow, &FP8), (wide, &FP8_TO_F32));
        // The portable engine reads only the first parts, which is right if the others are empty.
        let ([_, xs @ ..], [_, weights @ ..]) = (self.xs(), self.weights());
        let mut more = xs.into_iter().chain(weights).chain([("low_x", self.low_x)]);
        let more = more.find(|(_, matrix)| matrix.is_some_and(|it| !it.is_empty()));
        if let Some((name, _)) =
            more.filter(|_| launch.plan.engine == EngineKind::Mma && launch.tiles.turns() > 0)
        {
            let reason = "it needs Hopper, and factors whose rows start on multiples of 16 bytes";
            return Err(Error::invalid(name, reason));
        }
        // SAFETY: the caller has checked the operands, and the entries are for their types.
        unsafe {
            match (launch.parts, self.y.dtype) {
                (None, DType::F32) => self.multiply(launch, wide, extras),
                (None, _) => self.multiply(launch, narrow, extras),
                (Some(y), dtype) => {
                    let (bias, residual, second_y, third_y) = (None, None, None, None);
                    let parts = Self {
                        y,
                        bias,
                        residual,
                        second_y,
                        third_y,
                        accumulate: false,
                        ..*self
                    };
                    parts.multiply(launch, wide, extras)?;
                    match dtype {
                        DType::F32 => self.add_up(launch, &SUM_TO_F32, y, extras),
                        _ => self.add_up(launch, &SUM, y, extras),
                    }
                }
            }
        }
    }

    unsafe fn multiply<Y: Float>(
        &self,
        launch: &ProductLaunch,
        (entries, in_fp8): (&Entries<Args<Y>>, &Entries<Fp8Args<Y>>),
        extras: &Extras,
    ) -> Result<()> {
        let matrices = &mut Matrices::new(launch.stream.device());
        // SAFETY: the caller has checked the operands, and the entries are for their types.
        unsafe {
            let mut factor = |(name, matrix): Argument, count| {
                matrices.factor::<Bf16>(name, matrix.map(|it| Extras::stack(it, count)))
            };
            let args = Args {
                x: joined(self.xs(), 1, |it| factor(it, None))?,
                weight: joined(self.weights(), 0, |it| factor(it, extras.weights))?,
                steps: match self.low_x {
                    Some(_) => (self.size()?[2] as u32).div_ceil(PANEL),
                    None => u32::MAX,
                },
                low_rank: [
                    factor(("low_x", self.low_x), None)?,
                    factor(("low_weight", self.low_weight), None)?,
                ],
                transposed: [self.transposed_x, self.transposed_weight],
                tiles: Listed {
                    raster: launch.tiles,
                    pieces: slice(extras.pieces.map(|(_, list)| list)),
                },
                sink: self.sink(matrices, extras)?,
            };
            let Some([of_x, of_weight]) = extras.scales else {
                return launch.main(entries, self.x.dtype, args, &matrices.maps);
            };
            let scales = Scales {
                a: Matrices::input("x_scales", Some((&of_x).into()))?,
                b: Matrices::input(
                    "weight_scales",
                    Some(Extras::stack(of_weight, extras.weights)),
                )?,
            };
            let args = Fp8Args {
                linear: args,
                scales,
            };
            launch.main(in_fp8, self.x.dtype, args, &matrices.maps)
        }
    }

    unsafe fn add_up<Y: Float>(
        &self,
        launch: &ProductLaunch,
        entries: &Entries<SumArgs<Y>>,
        parts: Matrix,
        extras: &Extras,
    ) -> Result<()> {
        // SAFETY: as above, and the sum stores from its registers, with no map.
        unsafe {
            let args = SumArgs {
                parts: Matrices::input::<F32>("workspace", Some((&parts).into()))?,
                count: launch.plan.parts.into(),
                tiles: launch.tiles,
                sink: self.sink(&mut Matrices::new(launch.stream.device()), extras)?,
            };
            launch.sum(entries, self.x.dtype, args)
        }
    }

    unsafe fn sink<Y: Float>(&self, matrices: &mut Matrices, extras: &Extras) -> Result<Sink<Y>> {
        let one = |matrix: Option<Matrix>| matrix.as_ref().map(Stack::from);
        let bias = self
            .bias
            .map(|bias| Extras::stack(bias.into(), extras.weights));
        let addend = if self.accumulate {
            Some(self.y)
        } else {
            self.residual
        };
        let is_boxed = |y: Matrix| {
            TensorMaps::can_map(Extras::stack(y, extras.results)) && y.columns.is_multiple_of(8)
        };
        let is_plain = [addend, extras.remainders[0], extras.remainders[1]] == [None; 3]
            && bias.is_none()
            && extras.scale.is_none()
            && self.ys().into_iter().filter_map(|(_, y)| y).all(is_boxed);
        // SAFETY: the caller has checked the operands.
        unsafe {
            Ok(Sink {
                bias: Matrices::input("bias", bias)?,
                scale: extras.scale.unwrap_or(1.0),
                addends: [
                    Matrices::input("residual", one(addend))?,
                    Matrices::input("workspace", one(extras.remainders[0]))?,
                ],
                remainder: matrices.result("workspace", one(extras.remainders[1]))?,
                y: joined(
                    self.ys(),
                    usize::from(!extras.is_y_joined_down),
                    |(name, y)| matrices.result(name, y.map(|y| Extras::stack(y, extras.results))),
                )?,
                is_y_joined_down: extras.is_y_joined_down,
                is_plain,
            })
        }
    }
}

/// Parts that lie along this axis.
pub fn joined<M>(
    parts: [Argument; 3],
    axis: usize,
    mut place: impl FnMut(Argument) -> Result<M>,
) -> Result<Joined<M>> {
    let len = |at: usize| {
        parts[at]
            .1
            .map_or(0, |it| [it.total_rows(), it.columns][axis] as u32)
    };
    let start = |at: usize| parts[at].1.map_or(u32::MAX, |_| (0..at).map(len).sum());
    Ok(Joined {
        parts: [place(parts[0])?, place(parts[1])?, place(parts[2])?],
        starts: [start(1), start(2)],
    })
}
