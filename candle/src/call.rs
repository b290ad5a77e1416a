//! One launch: the tensors that it reads, and the memory that it fills.

use crate::memory::{self, Queue};
use candle_core::{Context, DType, Error, Layout, Result, Shape, Storage, Tensor, op::BackpropOp};
use rowfuse::{
    Device, Stream,
    raw::{Array, Matrix, Operation},
};
use std::{collections::BTreeMap, ptr};

/// Turns tensors into operands. One whose strides the kernels cannot follow is replaced by a copy.
pub struct Call<'a> {
    kernels: &'a Device,
    device: &'a candle_core::Device,
    queue: Queue,
    /// By the address of their storage, so that each is locked once, and in candle's own order.
    inputs: BTreeMap<usize, Tensor>,
    /// Operands with several slabs have to agree on the number of rows in each.
    rows_per_slab: Option<usize>,
    workspace: Option<Output>,
}

/// Contiguous memory that a launch fills.
pub struct Output {
    storage: Storage,
    shape: Shape,
    pub array: Array,
}

impl<'a> Call<'a> {
    /// `kernels` is what [`crate::device::for_kernels`] gave for `leader`.
    pub fn new(kernels: &'a Device, leader: &'a Tensor) -> Self {
        Self {
            kernels,
            device: leader.device(),
            queue: Queue::of(leader.device()),
            inputs: BTreeMap::new(),
            rows_per_slab: None,
            workspace: None,
        }
    }

    /// All of a tensor's elements, in order.
    pub fn array(&mut self, tensor: &Tensor) -> Result<Array> {
        let tensor = tensor.detach().contiguous()?;
        let (address, dtype) = self.keep(&tensor)?;
        let first = offset(address, dtype, tensor.layout());
        Ok(Array::new(first, dtype, tensor.elem_count()))
    }

    pub fn optional_array(&mut self, tensor: Option<&Tensor>) -> Result<Option<Array>> {
        tensor.map(|tensor| self.array(tensor)).transpose()
    }

    /// The rows along a tensor's last dimension.
    pub fn matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        match self.strided(tensor)? {
            Some(matrix) if matrix.batches == 1 && self.agrees(&matrix) => Ok(matrix),
            _ => Ok(rows_of(self.array(tensor)?, tensor.shape())),
        }
    }

    /// The same for a rotation's heads, which may have three strides of their own.
    pub fn heads(&mut self, tensor: &Tensor) -> Result<Matrix> {
        match self.strided(tensor)? {
            Some(matrix) => Ok(matrix),
            None => Ok(rows_of(self.array(tensor)?, tensor.shape())),
        }
    }

    /// The same for a product's factor, which is dense and starts on a multiple of 16 bytes.
    pub fn packets(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let mut array = self.array(tensor)?;
        if !array.address.is_multiple_of(16) {
            array = self.array(&tensor.detach().force_contiguous()?)?;
        }
        Ok(rows_of(array, tensor.shape()))
    }

    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Output> {
        let shape = shape.into();
        let mut storage = memory::allocate(self.device, &shape, dtype)?;
        let address = self.queue.write(&mut storage)?.address;
        let array = Array::new(address, memory::element_type(dtype)?, shape.elem_count());
        Ok(Output {
            storage,
            shape,
            array,
        })
    }

    /// Memory for the gradient of `input`, if it needs one.
    pub fn gradient(&self, input: Option<&Tensor>) -> Result<Option<Output>> {
        let input = input.filter(|input| input.track_op());
        let output = input.map(|input| self.output(input.shape(), input.dtype()));
        output.transpose()
    }

    /// Memory for an f32 for each row of `x`, if it is wanted.
    pub fn statistic(&self, x: Matrix, is_wanted: bool) -> Result<Option<Output>> {
        let output = is_wanted.then(|| self.output(x.total_rows(), DType::F32));
        output.transpose()
    }

    /// Comes after all other operands, since its size depends on them.
    pub fn workspace(&mut self, operation: &impl Operation) -> Result<Option<Array>> {
        let bytes = operation.workspace_bytes(self.kernels);
        // Whole words, for their alignment.
        let words = bytes.map_err(Error::wrap)?.div_ceil(4);
        self.workspace = (words > 0)
            .then(|| self.output(words, DType::F32))
            .transpose()?;
        Ok(array_of(&self.workspace))
    }

    /// Queues the operation on candle's stream.
    ///
    /// # Safety
    /// Every operand comes from this call, and those that are written are `outputs` or the workspace.
    pub unsafe fn launch<const N: usize>(
        mut self,
        operation: &impl Operation,
        outputs: [Option<&mut Output>; N],
    ) -> Result<()> {
        let inputs = self.inputs.values();
        let locks: Vec<_> = inputs.map(|it| it.storage_and_layout().0).collect();
        let reads = locks.iter().map(|storage| self.queue.read(storage));
        let outputs = outputs.into_iter().flatten().chain(&mut self.workspace);
        let writes = outputs.map(|output| self.queue.write(&mut output.storage));
        let _until_queued = reads.chain(writes).collect::<Result<Vec<_>>>()?;
        // SAFETY: the stream is that of the operands' device. candle frees memory in its order, and the
        // guards order other streams after the kernels.
        let launched =
            unsafe { operation.launch(&Stream::from_raw(self.kernels, self.queue.handle())) };
        launched.map_err(Error::wrap)
    }

    fn strided(&mut self, tensor: &Tensor) -> Result<Option<Matrix>> {
        let (address, dtype) = self.keep(tensor)?;
        Ok(view(address, dtype, tensor.layout()))
    }

    /// Keeps a tensor until the launch, and returns where its storage starts.
    fn keep(&mut self, tensor: &Tensor) -> Result<(u64, rowfuse::DType)> {
        let storage = tensor.storage_and_layout().0;
        let key = ptr::from_ref::<Storage>(&storage).addr();
        self.inputs.insert(key, tensor.clone());
        let address = self.queue.read(&storage)?.address;
        Ok((address, memory::element_type(tensor.dtype())?))
    }

    fn agrees(&mut self, matrix: &Matrix) -> bool {
        matrix.slabs == 1 || *self.rows_per_slab.get_or_insert(matrix.rows) == matrix.rows
    }
}

impl Output {
    /// The rows along its last dimension.
    pub fn matrix(&self) -> Matrix {
        rows_of(self.array, &self.shape)
    }

    /// The rows of a part of it, or of all of it in another order.
    pub fn view(&self, change: impl FnOnce(Layout) -> Result<Layout>) -> Result<Matrix> {
        let layout = change(Layout::contiguous(&self.shape))?;
        let matrix = view(self.array.address, self.array.dtype, &layout);
        matrix.context("the kernels cannot write this layout")
    }

    /// A tensor that takes no part in autograd.
    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}

impl From<Output> for (Storage, Shape) {
    fn from(output: Output) -> Self {
        (output.storage, output.shape)
    }
}

pub fn array_of(output: &Option<Output>) -> Option<Array> {
    output.as_ref().map(|output| output.array)
}

fn offset(storage: u64, dtype: rowfuse::DType, layout: &Layout) -> u64 {
    storage + (layout.start_offset() * dtype.size()) as u64
}

fn view(storage: u64, dtype: rowfuse::DType, layout: &Layout) -> Option<Matrix> {
    let strides = layout.stride().iter().map(|&stride| stride as i64);
    let dimensions = layout.dims().iter().copied().zip(strides);
    let matrix = Matrix::from_dimensions(offset(storage, dtype, layout), dtype, dimensions);
    matrix.filter(|matrix| matrix.column_stride == 1)
}

fn rows_of(array: Array, shape: &Shape) -> Matrix {
    let (&columns, outer) = shape.dims().split_last().unwrap_or((&1, &[]));
    Matrix::new(array.address, array.dtype, outer.iter().product(), columns)
}

#[cfg(test)]
mod tests;
