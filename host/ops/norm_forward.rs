//! The forward of RMSNorm and LayerNorm.

use super::{
    Kernels,
    checks::{self, CommonShape, F32, FLOATS, INDICES},
    overlap::{Regions, Role},
    views::{self, Cut, Views},
};
use crate::{
    DType, Error, LaunchOptions, Norm, Result, Schedule, Stream,
    plan::{Placement, Problem, SideWork, Task},
    raw::{Matrix, NormForward},
};
use gpu_kernels::{
    entries,
    entry::Grid,
    norm::{forward, fp8},
    row::{ByteTile, Framing, Gather, Shape, Slabs},
    transpose,
};

impl NormForward {
    fn needs_gather(&self) -> bool {
        self.row_indices.is_some() || self.x.flattened().column_stride != 1
    }

    fn check_shapes(&self) -> Result<CommonShape> {
        let mut shape = CommonShape::of("x", &self.x)?;
        checks::dtype("x", self.x.dtype, FLOATS)?;
        if let Some(indices) = self.row_indices {
            if shape.rows() == 0 && indices.len > 0 {
                return Err(Error::invalid("row_indices", "x has no row to pick"));
            }
            shape = CommonShape::of(
                "row_indices",
                &Matrix::new(0, self.x.dtype, indices.len, self.x.columns),
            )?;
        } else {
            shape.matrix("x", Some(&self.x.with_column_stride(1)), FLOATS)?;
        }
        let (rows, columns) = (shape.rows(), shape.columns());
        let like_x = &[self.x.dtype, DType::F32];
        shape.matrix(
            "y",
            Some(&self.y),
            &[self.x.dtype, DType::E4M3, DType::E5M2],
        )?;
        shape.matrix("residual", self.residual.as_ref(), like_x)?;
        shape.matrix("sum", self.sum.as_ref(), like_x)?;
        checks::array("weight", self.weight, columns, like_x)?;
        checks::array("bias", self.bias, columns, like_x)?;
        checks::array("mean", self.mean, rows, F32)?;
        checks::array("rstd", self.rstd, rows, F32)?;
        checks::array("row_indices", self.row_indices, rows, INDICES)?;
        Ok(shape)
    }

    fn check_options(&self) -> Result<()> {
        checks::not_negative("eps", self.eps)?;
        checks::finite("weight_offset", self.weight_offset)?;
        if self.sum.is_some() {
            checks::present("residual", self.residual, "`sum` is x plus it")?;
        }
        if self.norm == Norm::Rms {
            checks::absent("mean", self.mean, "only LayerNorm has a mean")?;
        }
        if self.needs_gather()
            && !matches!(self.options.schedule, Schedule::Auto | Schedule::Gather)
        {
            return Err(Error::invalid(
                "schedule",
                "only gather takes row indices or a column stride",
            ));
        }
        Ok(())
    }

    fn check_fp8(&self, shape: &CommonShape) -> Result<()> {
        let scalars = [
            ("scale", self.scale, 1),
            ("scale_inv", self.scale_inv, 1),
            ("row_scale_inv", self.row_scale_inv, shape.rows()),
            ("amax", self.amax, 1),
        ];
        if !self.y.dtype.is_fp8() {
            let reason = "it is only for an FP8 `y`";
            checks::absent("transposed", self.transposed, reason)?;
            return scalars
                .into_iter()
                .try_for_each(|(name, array, _)| checks::absent(name, array, reason));
        }
        scalars
            .into_iter()
            .try_for_each(|(name, array, len)| checks::array(name, array, len, F32))?;
        if self.row_scale_inv.is_some() {
            checks::absent(
                "scale",
                self.scale,
                "`row_scale_inv` asks for dynamic scales",
            )?;
            checks::absent(
                "scale_inv",
                self.scale_inv,
                "`row_scale_inv` asks for dynamic scales",
            )?;
        } else {
            checks::present(
                "scale",
                self.scale,
                "an FP8 `y` needs it, or `row_scale_inv`",
            )?;
        }
        let mut flipped = CommonShape(Shape::new(shape.0.columns, shape.0.rows));
        flipped.matrix("transposed", self.transposed.as_ref(), &[self.y.dtype])?;
        match flipped.0.slabs.rows() {
            0 => Ok(()),
            _ => Err(Error::invalid(
                "transposed",
                "its rows must be evenly spaced",
            )),
        }
    }

    /// Whether the forward has an entry that writes the transposed copy itself.
    fn can_transpose(&self, framing: Framing) -> bool {
        let is_tiled = matches!(self.options.schedule, Schedule::Auto | Schedule::Tiled)
            && !self.needs_gather()
            && self.options.sm_margin == 0
            && !self.options.batch_invariant;
        let is_aligned =
            framing == Framing::Aligned && views::all_aligned(16, [self.transposed.as_ref()]);
        self.norm == Norm::Rms && self.x.dtype.size() == 2 && is_tiled && is_aligned
    }

    /// Gather addresses x by a shape of its own, since it may have other rows than y.
    fn source_shape(&self) -> Shape {
        let x = self.x.flattened();
        let slabs = if x.slabs == 1 {
            Slabs::ONE
        } else {
            Slabs::of(x.rows as u32)
        };
        Shape {
            rows: x.total_rows() as u32,
            columns: x.columns as u32,
            slabs,
        }
    }

    unsafe fn queue_transpose(
        &self,
        stream: &Stream,
        shape: Shape,
        placement: &Placement,
    ) -> Result<()> {
        // SAFETY: the caller has checked the operands.
        let views = unsafe { Views::new(self.x.dtype, &shape) };
        let args = transpose::Args {
            shape,
            aligned: views::all_aligned(16, [Some(&self.y), self.transposed.as_ref()]),
            source: views.bytes(Some(&self.y)),
            destination: views.bytes(self.transposed.as_ref()),
        };
        let [down, across] = [shape.rows, shape.columns].map(|side| side.div_ceil(transpose::TILE));
        let grid: Grid = placement.side_grid(
            down.saturating_mul(across),
            transpose::BLOCK,
            ByteTile::SHARED_BYTES,
        );
        // SAFETY: as above, and the grid has the block that the kernel names.
        unsafe { stream.launch(&entries::TRANSPOSE, DType::F32, &grid, &args) }
    }
}

impl Kernels for NormForward {
    fn problem(&self) -> Result<Problem> {
        let shape = self.check_shapes()?;
        self.check_options()?;
        self.check_fp8(&shape)?;

        let vectors = [self.weight.as_ref(), self.bias.as_ref()];
        let matrices = [Some(&self.y), self.residual.as_ref(), self.sum.as_ref()];
        let Cut {
            framing,
            period,
            in_step,
        } = views::cut(&self.x, matrices, vectors, self.options.batch_invariant);
        let dtype = self.x.dtype;
        Ok(Problem {
            framing,
            period,
            in_step: in_step && !self.needs_gather(),
            column_stride: self.x.flattened().column_stride,
            schedule: if self.needs_gather() {
                Schedule::Gather
            } else {
                self.options.schedule
            },
            staged_slots: views::slots(dtype, [Some(dtype), self.residual.map(|it| it.dtype)]),
            kept_slots: views::slots(dtype, vectors.map(|vector| Some(vector?.dtype))),
            is_heavy: self.y.dtype.is_fp8() || self.norm != Norm::Rms,
            side_work: SideWork::new(self.transposed.is_some(), self.can_transpose(framing)),
            ..Problem::new(Task::Forward(self.norm), dtype, shape.0, &self.options)
        })
    }

    fn launch_options(&self) -> &LaunchOptions {
        &self.options
    }

    fn regions<'a>(&'a self, regions: &mut Regions<'a>) -> Result<()> {
        let x_role = if self.row_indices.is_some() {
            Role::Input
        } else {
            Role::Replaceable
        };
        regions.add("x", x_role, Some(&self.x))?;
        regions.add("residual", Role::Replaceable, self.residual.as_ref())?;
        regions.add("weight", Role::Input, self.weight.as_ref())?;
        regions.add("bias", Role::Input, self.bias.as_ref())?;
        regions.add("row_indices", Role::Input, self.row_indices.as_ref())?;
        regions.add("scale", Role::Input, self.scale.as_ref())?;
        regions.add("y", Role::Replacing, Some(&self.y))?;
        regions.add("sum", Role::Replacing, self.sum.as_ref())?;
        regions.add("mean", Role::Output, self.mean.as_ref())?;
        regions.add("rstd", Role::Output, self.rstd.as_ref())?;
        regions.add("scale_inv", Role::Output, self.scale_inv.as_ref())?;
        regions.add("row_scale_inv", Role::Output, self.row_scale_inv.as_ref())?;
        regions.add("amax", Role::Output, self.amax.as_ref())?;
        regions.add("transposed", Role::Output, self.transposed.as_ref())
    }

    unsafe fn queue(
        &self,
        stream: &Stream,
        problem: &Problem,
        placement: &Placement,
        _: u64,
    ) -> Result<()> {
        let shape = problem.shape;
        if shape.rows == 0 && self.scale_inv.is_none() {
            return Ok(());
        }
        // SAFETY: the caller has checked the operands, and `source_shape` is that of x.
        let (views, gather) = unsafe {
            let views = Views::new(problem.dtype, &shape);
            let (stride, indices) = (
                self.x.flattened().column_stride,
                views.indices(self.row_indices),
            );
            (views, Gather::new(self.source_shape(), stride, indices))
        };
        let args = forward::Args {
            layout: placement.layout,
            x: views.rows(Some(&self.x)),
            gather,
            residual: views.rows(self.residual.as_ref()),
            weight: views.rows(self.weight.as_ref()),
            bias: views.rows(self.bias.as_ref()),
            y: views.rows(Some(&self.y)),
            sum: views.rows(self.sum.as_ref()),
            transposed: views.bytes(self.transposed.as_ref().filter(|_| placement.fused)),
            mean: views.per_row(self.mean),
            rstd: views.per_row(self.rstd),
            fp8: fp8::Args {
                scale: views.single(self.scale),
                scale_inv: views.single(self.scale_inv),
                row_scale_inv: views.per_row(self.row_scale_inv),
                amax: views.single(self.amax),
            },
            eps: self.eps,
            weight_offset: views::weight_offset(self.weight_offset),
            rounding: self.rounding.for_kernel(),
        };
        let kernel = match (self.norm, placement.plan.schedule) {
            (Norm::Rms, Schedule::Gather) => &entries::RMS_GATHER,
            (Norm::Rms, Schedule::Persistent) => &entries::RMS_PERSISTENT,
            (Norm::Rms, _) => &entries::RMS_TILED,
            (Norm::Layer, Schedule::Gather) => &entries::LAYER_GATHER,
            (Norm::Layer, Schedule::Persistent) => &entries::LAYER_PERSISTENT,
            (Norm::Layer, _) => &entries::LAYER_TILED,
        };
        // SAFETY: the placement was made for these operands.
        unsafe {
            stream.launch(kernel, problem.dtype, &placement.grid, &args)?;
            if self.transposed.is_some() && shape.rows > 0 && !placement.fused {
                self.queue_transpose(stream, shape, placement)?;
            }
        }
        Ok(())
    }
}
