//! The checks and the launches of a head with its log-probabilities.

use super::{
    raw::{LinearLogProbs, LinearLogProbsBackward},
    sweep::{ENGINE, Head, Sweep, check_quick_cap},
};
use crate::ops::{linear::check_array, routing::warps};
use gpu_kernels::head::{
    FINISH_LOG_PROBS, GATHER_FOR_LOG_PROBS, MEASURES, TERMS, chunk::Args, log_probs::LogProbs,
};
use rowfuse_ops::{
    checks,
    product::{Product, ProductKernels, ProductLaunch, Scratch, slice, slice_mut},
};
use rowfuse_runtime::{Array, DType, Device, Result};

/// Either direction. The forward has no gradient, and the backward only reads the results.
struct Pass {
    head: Head,
    is_backward: bool,
    /// `log_prob`, `entropy`, `peak` and `log_sum`, and the gradients of the first two.
    values: [Option<Array>; 6],
    is_top1: Option<Array>,
}

impl Pass {
    fn product(&self) -> Result<Product> {
        checks::dtype("input", self.head.input.dtype, &[DType::Bf16])?;
        let (mut product, tokens) = (self.head.checked()?, self.head.size()[0]);
        let names = [
            "log_prob",
            "entropy",
            "peak",
            "log_sum",
            "dlog_prob",
            "dentropy",
        ];
        for (name, values) in names.into_iter().zip(self.values) {
            check_array(name, values, &[DType::F32], tokens)?;
        }
        check_array("is_top1", self.is_top1, &[DType::I32], tokens)?;
        check_quick_cap("softcap", self.head.softcap)?;
        product.engine = Some(ENGINE);
        Ok(product)
    }

    /// With the backward's levels and tilts.
    fn cut(&self, scratch: &mut Scratch) -> (Sweep, [Option<Array>; 2]) {
        let sweep = Sweep::new(
            self.head,
            scratch,
            self.is_backward,
            if self.is_backward { 0 } else { 4 },
        );
        let factors = [(); 2].map(|()| {
            self.is_backward
                .then(|| scratch.array(DType::F32, sweep.rows))
        });
        (sweep, factors)
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (sweep, factors) = self.cut(&mut Scratch::at(launch.scratch));
        // SAFETY: the caller has checked the operands, and the scratch has room for the rest. With
        // levels, the kernels do not write the results.
        unsafe {
            let ([log_prob, entropy, peak, log_sum, ..], [levels, tilts]) = (
                self.values.map(|it| slice_mut(it)),
                factors.map(|it| slice_mut(it)),
            );
            let (is_top1, dlog_prob, dentropy) = (
                slice_mut(self.is_top1),
                slice(self.values[4]),
                slice(self.values[5]),
            );
            let goal = LogProbs {
                log_prob,
                entropy,
                peak,
                log_sum,
                is_top1,
                dlog_prob,
                dentropy,
                levels,
                tilts,
            };
            sweep.run(launch, |&chunk| {
                let (grid, args) = (warps(sweep.rows), Args { chunk, goal });
                let entries = if self.is_backward { &TERMS } else { &MEASURES };
                launch.beside(&GATHER_FOR_LOG_PROBS, DType::Bf16, grid, args)?;
                sweep.multiply(launch, (entries, &chunk), |args| {
                    args.levels = *levels;
                    if !dentropy.is_empty() {
                        args.tilts = *tilts;
                    }
                })?;
                launch.beside(&FINISH_LOG_PROBS, DType::Bf16, grid, args)
            })
        }
    }
}

impl LinearLogProbs {
    fn pass(&self) -> Pass {
        Pass {
            head: Head {
                input: self.input,
                weight: self.weight,
                bias: self.bias,
                targets: Some(self.targets),
                keys: (Some(self.targets), self.definition.ignore_index),
                softcap: self.definition.softcap,
                temperature: self.definition.temperature,
                settings: self.head,
                options: self.options,
                bad_target: self.bad_target,
                dinput: None,
                dweight: None,
                dbias: None,
            },
            is_backward: false,
            values: [
                Some(self.log_prob),
                self.entropy,
                self.peak,
                self.log_sum,
                None,
                None,
            ],
            is_top1: self.is_top1,
        }
    }
}

impl LinearLogProbsBackward {
    fn pass(&self) -> Pass {
        let mut forward = LinearLogProbs::new(self.input, self.weight, self.targets, self.log_prob);
        (forward.head, forward.definition) = (self.head, self.definition);
        (forward.bias, forward.options) = (self.bias, self.options);
        let Self {
            dinput,
            dweight,
            dbias,
            ..
        } = *self;
        let [log_prob, entropy, peak, log_sum] =
            [self.log_prob, self.entropy, self.peak, self.log_sum].map(Some);
        Pass {
            head: Head {
                dinput,
                dweight,
                dbias,
                ..forward.pass().head
            },
            is_backward: true,
            values: [
                log_prob,
                entropy,
                peak,
                log_sum,
                self.dlog_prob,
                self.dentropy,
            ],
            is_top1: None,
        }
    }
}

macro_rules! by_its_pass {
    ($($name:ty),*) => {$(
        rowfuse_ops::product_operation!($name);

        // SAFETY: the kernels keep within the matrices that they are given, which lie in the operands
        // and the scratch.
        unsafe impl ProductKernels for $name {
            const BUILD: &'static str = crate::BUILD;

            fn product(&self) -> Result<Product> {
                self.pass().product()
            }

            fn scratch_bytes(&self, _: &Device) -> Result<usize> {
                let mut scratch = Scratch::at(0);
                self.pass().cut(&mut scratch);
                Ok(scratch.bytes())
            }

            unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
                // SAFETY: the caller makes the same promise.
                unsafe { self.pass().queue(launch) }
            }
        }
    )*};
}

by_its_pass!(LinearLogProbs, LinearLogProbsBackward);
