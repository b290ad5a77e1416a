//! The backward of RMSNorm and LayerNorm.

use super::{
    Kernels,
    checks::{self, CommonShape, F32, FLOATS},
    overlap::{Regions, Role},
    views::{self, Cut, Views},
};
use crate::{
    DType, LaunchOptions, Norm, Result, Rounding, Stream,
    plan::{MAX_BLOCK_THREADS, Placement, Problem, ROOMY_BLOCK_THREADS, SideWork, Strips, Task},
    raw::{Array, Matrix, NormBackward},
};
use gpu_kernels::{
    entries,
    norm::{
        backward::{self, Saved},
        column_sums::{FromRows, FromShares, Sums},
    },
    row::{Framing, Shape, Slabs},
};

impl NormBackward {
    fn is_usual(&self) -> bool {
        self.weight
            .is_some_and(|weight| weight.dtype == self.dy.dtype)
            && (self.rounding, self.weight_offset) == (Rounding::Single, 0.0)
            && self.dsum.is_none()
    }

    /// Whether an entry with at most 128 registers takes this call. It mirrors their pins, and the
    /// simulator refuses a launch where the two disagree.
    fn is_lean(&self, shape: &Shape, framing: Framing) -> bool {
        let dtype = self.dy.dtype;
        let is_native =
            (self.x.dtype, self.dx.dtype) == (dtype, dtype) && shape.slabs == Slabs::ONE;
        let is_usual = self.is_usual();
        let (is_aligned, is_narrow) = (framing == Framing::Aligned, dtype != DType::F32);
        let has_entry = match self.norm {
            Norm::Layer => is_aligned && is_usual,
            Norm::Rms if self.dbias.is_some() => false,
            Norm::Rms if is_narrow => is_aligned || is_usual,
            Norm::Rms => is_aligned && is_usual,
        };
        // A plan that depended on the alignment would depend on where a row lies.
        is_native && has_entry && !self.options.batch_invariant
    }

    /// The most spans that a thread can keep sums for, in a call that is lean.
    fn most_steps(&self, framing: Framing) -> u32 {
        match self.norm {
            _ if self.dy.dtype == DType::F32 => 2,
            Norm::Rms if framing == Framing::Aligned && self.is_usual() => 4,
            _ => 3,
        }
    }

    fn sums(&self) -> [Option<&Array>; 2] {
        [self.dweight.as_ref(), self.dbias.as_ref()]
    }

    /// Where the clusters leave their shares of dweight and of dbias, if they keep any. Row `i` has the
    /// alignment of row `i` of dy. A block that stores spans cut for that row relies on it unchecked.
    fn shares(&self, placement: &Placement, scratch: u64) -> [Option<Matrix>; 2] {
        let (rows, columns) = (placement.layout.clusters as usize, self.dy.columns);
        let (first, stride) = match placement.layout.framing {
            Framing::Shifted => (
                self.dy.address / self.dy.dtype.size() as u64 % 4,
                columns as i64 + (self.dy.flattened().row_stride.wrapping_sub(columns as i64) & 3),
            ),
            _ => (0, columns.next_multiple_of(4) as i64),
        };
        let mut next = scratch + 4 * first;
        self.sums().map(|sum| {
            sum.filter(|_| placement.fused).map(|_| {
                let address = next;
                next += 4 * self.share_values(placement) as u64;
                Matrix::new(address, DType::F32, rows, columns).with_row_stride(stride)
            })
        })
    }

    /// The room that one matrix of shares takes, wherever dy lies.
    fn share_values(&self, placement: &Placement) -> usize {
        let slack = if placement.layout.framing == Framing::Shifted {
            4
        } else {
            0
        };
        placement.layout.clusters as usize * (self.dy.columns.next_multiple_of(4) + slack) + slack
    }

    fn sums_args(&self, views: &Views, problem: &Problem, shape: Shape, strips: &Strips) -> Sums {
        Sums {
            shape,
            aligned: problem.framing == Framing::Aligned
                && views::all_aligned(problem.lanes() as usize, self.sums()),
            across: strips.across,
            blocks: strips.blocks,
            dweight: views.rows(self.dweight.as_ref()),
            dbias: views.rows(self.dbias.as_ref()),
        }
    }
}

impl Kernels for NormBackward {
    fn problem(&self) -> Result<Problem> {
        let mut shape = CommonShape::of("dy", &self.dy)?;
        let (dtype, rows, columns) = (self.dy.dtype, shape.rows(), shape.columns());
        let like_dy = &[dtype, DType::F32];
        shape.matrix("dy", Some(&self.dy), FLOATS)?;
        shape.matrix("x", Some(&self.x), like_dy)?;
        shape.matrix("dx", Some(&self.dx), like_dy)?;
        shape.matrix("dsum", self.dsum.as_ref(), like_dy)?;
        checks::array("rstd", Some(self.rstd), rows, F32)?;
        checks::array("mean", self.mean, rows, F32)?;
        checks::array("weight", self.weight, columns, like_dy)?;
        checks::array("dweight", self.dweight, columns, like_dy)?;
        checks::array("dbias", self.dbias, columns, like_dy)?;
        checks::finite("weight_offset", self.weight_offset)?;
        match self.norm {
            Norm::Rms => checks::absent("mean", self.mean, "only LayerNorm has a mean")?,
            Norm::Layer => checks::present("mean", self.mean, "LayerNorm needs the forward's")?,
        }

        let matrices = [Some(&self.x), Some(&self.dx), self.dsum.as_ref()];
        let vectors = [self.weight.as_ref()];
        let Cut {
            framing,
            period,
            in_step,
        } = views::cut(&self.dy, matrices, vectors, self.options.batch_invariant);
        let is_lean = self.is_lean(&shape.0, framing);
        let staged = [Some(self.x), Some(self.dy), self.dsum];
        Ok(Problem {
            framing,
            period,
            in_step,
            block_limit: if is_lean {
                MAX_BLOCK_THREADS
            } else {
                ROOMY_BLOCK_THREADS
            },
            most_steps: if is_lean { self.most_steps(framing) } else { 2 },
            is_heavy: !self.is_usual() || self.norm != Norm::Rms,
            staged_slots: views::slots(dtype, staged.map(|matrix| Some(matrix?.dtype))),
            kept_slots: views::slots(dtype, [self.weight.map(|weight| weight.dtype)]),
            side_work: SideWork::new(self.dweight.is_some() || self.dbias.is_some(), true),
            column_sums: self.sums().iter().flatten().count() as u32,
            ..Problem::new(Task::Backward(self.norm), dtype, shape.0, &self.options)
        })
    }

    fn launch_options(&self) -> &LaunchOptions {
        &self.options
    }

    fn regions<'a>(&'a self, regions: &mut Regions<'a>) -> Result<()> {
        regions.add("x", Role::Replaceable, Some(&self.x))?;
        regions.add("dy", Role::Replaceable, Some(&self.dy))?;
        regions.add("dsum", Role::Replaceable, self.dsum.as_ref())?;
        regions.add("rstd", Role::Input, Some(&self.rstd))?;
        regions.add("mean", Role::Input, self.mean.as_ref())?;
        regions.add("weight", Role::Input, self.weight.as_ref())?;
        regions.add("dx", Role::Replacing, Some(&self.dx))?;
        regions.add("dweight", Role::Output, self.dweight.as_ref())?;
        regions.add("dbias", Role::Output, self.dbias.as_ref())
    }

    fn scratch(&self, _: &Problem, placement: &Placement) -> (Option<Array>, usize) {
        let matrices = self.sums().iter().flatten().count() * usize::from(placement.fused);
        (self.workspace, matrices * self.share_values(placement))
    }

    unsafe fn queue(
        &self,
        stream: &Stream,
        problem: &Problem,
        placement: &Placement,
        scratch: u64,
    ) -> Result<()> {
        let Problem { shape, dtype, .. } = *problem;
        // SAFETY: the caller has checked the operands, and `scratch` has room for the shares.
        let views = unsafe { Views::new(dtype, &shape) };
        let saved = Saved {
            x: views.rows(Some(&self.x)),
            dy: views.rows(Some(&self.dy)),
            mean: views.per_row(self.mean),
            rstd: views.per_row(Some(self.rstd)),
            rounding: self.rounding.for_kernel(),
        };
        let shares = self.shares(placement, scratch);
        let shares = shares.each_ref().map(Option::as_ref);
        let (dweight_shares, dbias_shares) = (views.rows(shares[0]), views.rows(shares[1]));

        let has_second_pass = problem.side_work != SideWork::None && !placement.fused;
        let is_in_place = [self.x, self.dy]
            .iter()
            .any(|input| input.address == self.dx.address);
        let alone = &placement.sums_alone;
        let beside = placement
            .sums_beside
            .filter(|_| has_second_pass && !is_in_place);

        // It goes first, since dx may overwrite what it reads.
        if has_second_pass && beside.is_none() {
            let sums = self.sums_args(&views, problem, shape, alone);
            // SAFETY: the grid was made for these sums.
            unsafe {
                stream.launch(
                    &entries::SUM_ROWS,
                    dtype,
                    &alone.grid,
                    &FromRows { sums, saved },
                )?
            };
        }
        if shape.rows > 0 {
            let strips = beside.unwrap_or(Strips::none(placement.grid));
            let args = backward::Args {
                layout: placement.layout,
                saved,
                weight: views.rows(self.weight.as_ref()),
                dsum: views.rows(self.dsum.as_ref()),
                dx: views.rows(Some(&self.dx)),
                dweight_shares,
                dbias_shares,
                sums: self.sums_args(&views, problem, shape, &strips),
                weight_offset: views::weight_offset(self.weight_offset),
            };
            let kernel = match (self.norm, placement.fused, placement.layout.steps) {
                (Norm::Rms, false, _) => &entries::RMS_DX,
                (Norm::Rms, true, 2) => &entries::RMS_BACKWARD,
                (Norm::Rms, true, 3) => &entries::RMS_BACKWARD_X3,
                (Norm::Rms, true, _) => &entries::RMS_BACKWARD_X4,
                (Norm::Layer, false, _) => &entries::LAYER_DX,
                (Norm::Layer, true, 2) => &entries::LAYER_BACKWARD,
                (Norm::Layer, true, _) => &entries::LAYER_BACKWARD_X3,
            };
            // SAFETY: the placement was made for these operands.
            unsafe { stream.launch(kernel, dtype, &strips.grid, &args)? };
        }
        if placement.fused {
            let shape = Shape::new(placement.layout.clusters, shape.columns);
            let args = FromShares {
                sums: self.sums_args(&views, problem, shape, alone),
                dweight_shares,
                dbias_shares,
            };
            // SAFETY: the grid was made for these sums.
            unsafe { stream.launch(&entries::SUM_SHARES, dtype, &alone.grid, &args)? };
        }
        Ok(())
    }
}
