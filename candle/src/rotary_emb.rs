//! Rotary position embeddings.
//!
//! The tables are `[positions, D / 2]` or `[B, positions, D / 2]`, in x's dtype or f32, and their first
//! S positions are used. A pair (a, b) becomes `(a cos - b sin, b cos + a sin)`. Unlike candle's, these
//! take any strides, so a transposed x needs no `contiguous()`. The result is contiguous.

use crate::{
    call::{Call, Output},
    checks, device, node, unfused,
};
use candle_core::{DType, Result, Tensor, bail};
use rowfuse::{
    Device,
    raw::{Matrix, Rope, RopeBackward},
};

/// [`candle_nn::rotary_emb::rope`]: x is `[B, heads, S, D]`, and columns i and i + D / 2 are a pair.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (heads_axis, interleaved) = (1, false);
    Rotation {
        heads_axis,
        interleaved,
    }
    .apply(x, cos, sin)
}

/// [`candle_nn::rotary_emb::rope_i`]: x is `[B, heads, S, D]`, and neighbouring columns are a pair.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (heads_axis, interleaved) = (1, true);
    Rotation {
        heads_axis,
        interleaved,
    }
    .apply(x, cos, sin)
}

/// [`candle_nn::rotary_emb::rope_thd`]: x is `[B, S, heads, D]`, and the pairs are those of [`rope`].
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (heads_axis, interleaved) = (2, false);
    Rotation {
        heads_axis,
        interleaved,
    }
    .apply(x, cos, sin)
}

#[derive(Clone, Copy)]
struct Rotation {
    /// 1 or 2. The other of them has the positions.
    heads_axis: usize,
    interleaved: bool,
}

impl Rotation {
    fn apply(self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let columns = checks::row_length("x", x)?;
        if x.rank() != 4 || columns % 2 != 0 {
            let found = x.dims();
            bail!("`x` has shape {found:?}, but must have four dimensions, the last even");
        }
        let used = (self.table("cos", cos, x)?, self.table("sin", sin, x)?);
        if x.elem_count() == 0 {
            return node::record_constant("rope", (x, Some(cos), Some(sin)), &x.zeros_like()?);
        }
        let (cos, sin) = used;
        // The kernels give the tables no gradient.
        let trains_tables = cos.track_op() || sin.track_op();
        let Some(kernels) = device::for_kernels(x)?.filter(|_| !trains_tables) else {
            let for_all_heads = |table: Tensor| table.unsqueeze(self.heads_axis);
            return unfused::rope(
                x,
                &for_all_heads(cos)?,
                &for_all_heads(sin)?,
                self.interleaved,
            );
        };
        let dtype = if cos.dtype() == sin.dtype() {
            cos.dtype()
        } else {
            DType::F32
        };
        let tables = [self.by_column(&cos, dtype)?, self.by_column(&sin, dtype)?];

        let mut call = Call::new(&kernels, x);
        let (mut y, heads, [q, cos, sin, q_out]) = self.operands(&mut call, x, &tables)?;
        let mut forward = Rope::new(heads, q, cos, sin, q_out);
        forward.interleaved = self.interleaved;
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&forward, [Some(&mut y)])? };
        node::record("rope", (x, None, None), y.into(), move |dy| {
            Ok([Some(self.backward(&kernels, dy, &tables)?), None, None])
        })
    }

    fn backward(self, kernels: &Device, dy: &Tensor, tables: &[Tensor; 2]) -> Result<Tensor> {
        let mut call = Call::new(kernels, dy);
        let (mut dx, heads, [dq_out, cos, sin, dq]) = self.operands(&mut call, dy, tables)?;
        let mut backward = RopeBackward::new(heads, dq_out, cos, sin, dq);
        backward.interleaved = self.interleaved;
        backward.workspace = call.workspace(&backward)?;
        // SAFETY: the operands are this call's.
        unsafe { call.launch(&backward, [Some(&mut dx)])? };
        Ok(dx.into_tensor())
    }

    /// The output, the number of heads, and the four matrices, whose rows go token by token.
    fn operands(
        self,
        call: &mut Call,
        input: &Tensor,
        [cos, sin]: &[Tensor; 2],
    ) -> Result<(Output, usize, [Matrix; 4])> {
        let output = call.output(input.shape(), input.dtype())?;
        let matrices = [
            call.heads(&input.detach().transpose(self.heads_axis, 2)?)?,
            call.matrix(cos)?,
            call.matrix(sin)?,
            output.view(|layout| layout.transpose(self.heads_axis, 2))?,
        ];
        Ok((output, input.dim(self.heads_axis)?, matrices))
    }

    /// The kernels want an entry for each column, where candle has one for each pair.
    fn by_column(self, table: &Tensor, dtype: DType) -> Result<Tensor> {
        let axis = if self.interleaved { 3 } else { 2 };
        let mut dims = table.dims().to_vec();
        dims.insert(axis, 2);
        let twice = table.to_dtype(dtype)?.unsqueeze(axis)?.broadcast_as(dims)?;
        twice.flatten_from(2)
    }

    /// The part of a table that x uses, as `[B or 1, S, D / 2]`.
    fn table(self, name: &str, table: &Tensor, x: &Tensor) -> Result<Tensor> {
        let (batch, positions, pairs) = (x.dim(0)?, x.dim(3 - self.heads_axis)?, x.dim(3)? / 2);
        let dims = match *table.dims() {
            [1, length, _] => vec![1, length.max(positions), pairs],
            [_, length, _] => vec![batch, length.max(positions), pairs],
            [length, _] => vec![length.max(positions), pairs],
            _ => vec![positions, pairs],
        };
        checks::operand(name, table, x, &dims, &[x.dtype(), DType::F32])?;
        match table.rank() {
            2 => table.narrow(0, 0, positions)?.unsqueeze(0),
            _ => table.narrow(1, 0, positions),
        }
    }
}
