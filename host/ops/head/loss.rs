//! The checks and the launches of a head with its loss.

use super::{
    raw::LinearCrossEntropy,
    sweep::{ENGINE, Head, LARGEST_CAP, Sweep},
};
use crate::{
    Reduction,
    ops::{
        linear::{Extras, check_array},
        routing::{block_for, either, indices, warps},
    },
    raw::{CrossEntropy, Linear, Operation},
};
use gpu_kernels::head::{
    FINISH_LOSS, GATHER_FOR_LOSS, TERMS, TOTAL,
    chunk::{Args, Chunk},
    loss::{Loss, TotalArgs},
};
use rowfuse_ops::{
    checks,
    product::{Listing, Product, ProductKernels, ProductLaunch, Scratch, slice, slice_mut},
};
use rowfuse_rows::{Number, NumberType};
use rowfuse_runtime::{Array, DType, Device, Grid, Matrix, Result};

rowfuse_ops::product_operation!(LinearCrossEntropy);

struct Workspace {
    sweep: Sweep,
    /// For each token, and what a mean divides by.
    losses: Array,
    denominator: Array,
    peaks: Array,
    /// Where the epilogue cannot serve.
    row_kernel: Option<CrossEntropy>,
}

impl LinearCrossEntropy {
    fn head(&self) -> Head {
        Head {
            input: self.input,
            weight: self.weight,
            bias: self.bias,
            targets: Some(self.targets),
            keys: (Some(self.targets), self.loss_options.ignore_index),
            softcap: self.loss_options.softcap,
            temperature: 1.0,
            settings: self.head,
            options: self.options,
            bad_target: self.bad_target,
            dinput: self.dinput,
            dweight: self.dweight,
            dbias: self.dbias,
        }
    }

    /// The terms need bf16's range, and smoothing would add what no factor can.
    fn has_epilogue(&self, device: &Device) -> bool {
        device.info().has_wgmma()
            && self.input.dtype == DType::Bf16
            && self.loss_options.label_smoothing == 0.0
            && self
                .loss_options
                .softcap
                .is_none_or(|cap| cap <= LARGEST_CAP)
    }

    fn cut(&self, scratch: &mut Scratch, device: &Device) -> Result<Workspace> {
        let (head, has_epilogue) = (self.head(), self.has_epilogue(device));
        let sweep = Sweep::new(
            head,
            scratch,
            head.has_gradients() || !has_epilogue,
            has_epilogue.into(),
        );
        let mut row_kernel = sweep.logits().filter(|_| !has_epilogue).map(|logits| {
            let mut loss =
                CrossEntropy::new(logits, sweep.columns, scratch.array(DType::F32, sweep.rows));
            (loss.loss_options, loss.class_weights) = (self.loss_options, self.class_weights);
            (loss.loss_options.reduction, loss.loss_options.ignore_index) = (Reduction::None, -1);
            (loss.options.batch_invariant, loss.options.sm_margin) =
                (self.options.batch_invariant, self.options.sm_margin);
            if head.has_gradients() {
                (loss.gradient, loss.upstream) = (Some(logits), Some(sweep.factors));
            }
            loss
        });
        if let Some(loss) = &mut row_kernel {
            loss.workspace = Some(scratch.array(DType::U8, loss.workspace_bytes(device)?));
        }
        Ok(Workspace {
            losses: match self.loss_options.reduction {
                Reduction::None => self.loss,
                _ => scratch.array(DType::F32, self.targets.len),
            },
            denominator: scratch.array(DType::F32, 1),
            peaks: scratch.array(DType::I32, sweep.rows),
            sweep,
            row_kernel,
        })
    }

    /// Queues a chunk's logits, and what turns them into terms or into their gradient.
    unsafe fn queue_logits(
        &self,
        launch: &ProductLaunch,
        work: &Workspace,
        chunk: &Chunk,
    ) -> Result<()> {
        let sweep = &work.sweep;
        // SAFETY: the caller vouches for the operands and the workspace.
        unsafe {
            if let Some((loss, terms)) = work.row_kernel.zip(sweep.logits()) {
                let mut linear = Linear::new(sweep.gathered, self.weight, terms);
                linear.bias = self.bias;
                let (pieces, scale) = (
                    Some((Listing::Rows(1), sweep.lists[0])),
                    Some(self.head.logit_scale),
                );
                linear.queue_beside(
                    launch,
                    &Extras {
                        pieces,
                        scale,
                        ..Extras::default()
                    },
                )?;
                return loss.launch(launch.stream);
            }
            let mut product = self.product()?;
            product.engine = Some(ENGINE);
            let launch = &launch.another(product)?;
            sweep.multiply(launch, (&TERMS, chunk), |args| {
                (args.peaks, args.again) = (slice_mut(work.peaks), chunk.lists.again);
            })?;
            // Its list is empty, unless some row's largest logit is far above its target's.
            sweep.multiply(launch, (&TERMS, chunk), |args| {
                (args.references, args.tiles.pieces) = (slice(work.peaks), *chunk.lists.again);
            })
        }
    }

    /// Queues the sum of the `losses` over `divisor`, or with none, that of the targets' weights.
    unsafe fn queue_total(
        &self,
        launch: &ProductLaunch,
        losses: Option<Array>,
        divisor: Number,
        total: Array,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        unsafe {
            let args = TotalArgs {
                tokens: self.targets.len as u32,
                targets: indices(self.targets),
                ignore_index: self.loss_options.ignore_index,
                class_weights: either("class_weights", self.class_weights.map(Matrix::from))?,
                losses: slice(losses),
                divisor,
                is_zero_over_zero: self.loss_options.empty_mean_is_zero && self.divisor.is_none(),
                total: slice_mut(total),
            };
            launch.beside(
                &TOTAL,
                self.input.dtype,
                Grid::new(1, block_for(self.targets.len)),
                args,
            )
        }
    }
}

// SAFETY: the kernels keep within the matrices that they are given, which lie in the operands and the scratch.
unsafe impl ProductKernels for LinearCrossEntropy {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (product, [m, n, _], options) = (
            self.head().checked()?,
            self.head().size(),
            self.loss_options,
        );
        checks::value(
            "label_smoothing",
            options.label_smoothing,
            0.0..=1.0,
            "from 0 to 1",
        )?;
        checks::not_negative("z_loss", options.z_loss)?;
        check_array(
            "loss",
            Some(self.loss),
            &[DType::F32],
            if options.reduction == Reduction::None {
                m
            } else {
                1
            },
        )?;
        check_array(
            "class_weights",
            self.class_weights,
            &[self.input.dtype, DType::F32],
            n,
        )?;
        check_array(
            "divisor",
            self.divisor,
            &[DType::F32, DType::I64, DType::I32],
            1,
        )?;
        self.head().check_upstream(self.upstream)?;
        if options.reduction == Reduction::Mean {
            checks::absent("divisor", self.divisor, "a mean has its own: take the sum")?;
        }
        Ok(product)
    }

    fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        let mut scratch = Scratch::at(0);
        self.cut(&mut scratch, device).map(|_| scratch.bytes())
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let work = self.cut(&mut Scratch::at(launch.scratch), launch.stream.device())?;
        let (reduction, dtype) = (self.loss_options.reduction, self.input.dtype);
        // SAFETY: the caller has checked the operands, and the scratch has room for the rest.
        unsafe {
            if reduction == Reduction::Mean {
                self.queue_total(launch, None, Number::ABSENT, work.denominator)?;
            }
            let divisor = if reduction == Reduction::Mean {
                Some(work.denominator)
            } else {
                self.divisor
            };
            let divisor = divisor.map_or(Number::ABSENT, |array| match array.dtype {
                DType::I64 => Number::new(array.address, NumberType::I64),
                DType::I32 => Number::new(array.address, NumberType::I32),
                _ => Number::new(array.address, NumberType::F32),
            });
            let goal = Loss {
                class_weights: either("class_weights", self.class_weights.map(Matrix::from))?,
                z_loss: self.loss_options.z_loss,
                upstream: slice(self.upstream),
                divisor,
                divides_rows: reduction == Reduction::None,
                losses: slice_mut(work.losses),
                peaks: slice_mut(work.peaks),
                of_row_kernel: slice(work.row_kernel.map(|it| it.loss)),
            };
            work.sweep.run(launch, |&chunk| {
                let (grid, args) = (warps(work.sweep.rows), Args { chunk, goal });
                launch.beside(&GATHER_FOR_LOSS, dtype, grid, args)?;
                self.queue_logits(launch, &work, &chunk)?;
                launch.beside(&FINISH_LOSS, dtype, grid, args)
            })?;
            match reduction {
                Reduction::None => Ok(()),
                _ => self.queue_total(launch, Some(work.losses), divisor, self.loss),
            }
        }
    }
}
