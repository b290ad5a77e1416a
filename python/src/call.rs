//! One launch: its device, its stream, and the tensors that it uses.

use crate::{
    error::exception,
    layout,
    torch::{self, Place, Tensor},
};
use pyo3::{exceptions::PyValueError, prelude::*};
use rowfuse::{
    Architecture, DType, Device, Stream,
    raw::{Array, Matrix, Operation},
};
use std::{
    ptr,
    sync::{Mutex, PoisonError},
};

/// Turns tensors into operands. One whose strides the kernels cannot follow is replaced by a copy.
pub struct Call<'py> {
    /// The tensor that decides the device.
    input: Tensor<'py>,
    place: Place,
    device: Device,
    /// The number of trailing dimensions that make one row.
    row_dims: usize,
    /// Operands with several slabs have to agree on the number of rows in each.
    rows_per_slab: Option<usize>,
    /// Copies and workspace. PyTorch reuses freed memory in stream order, so they need to live only
    /// until the kernels are queued.
    temporaries: Vec<Tensor<'py>>,
    /// Outputs, each with the copy that the kernels write in its place.
    write_backs: Vec<(Tensor<'py>, Tensor<'py>)>,
}

/// What the kernels do with an operand.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

impl<'py> Call<'py> {
    pub fn new(input: &Tensor<'py>, row_dims: usize) -> PyResult<Self> {
        Self::at(input.place()?, input, row_dims)
    }

    /// For a caller that has already found the input's place.
    pub fn at(place: Place, input: &Tensor<'py>, row_dims: usize) -> PyResult<Self> {
        Ok(Self {
            input: input.clone(),
            place,
            device: device(place)?,
            row_dims,
            rows_per_slab: None,
            temporaries: Vec::new(),
            write_backs: Vec::new(),
        })
    }

    pub fn array(&mut self, name: &str, tensor: &Tensor<'py>, access: Access) -> PyResult<Array> {
        self.check_place(name, tensor)?;
        let address = if tensor.is_contiguous()? {
            tensor.address()?
        } else {
            self.copy(tensor, access)?
        };
        Ok(Array::new(address, tensor.dtype(name)?, tensor.numel()?))
    }

    pub fn matrix(&mut self, name: &str, tensor: &Tensor<'py>, access: Access) -> PyResult<Matrix> {
        self.check_place(name, tensor)?;
        let (rows, columns) = tensor.shape()?.rows_and_columns(self.row_dims)?;
        let mut dense = Matrix::new(tensor.address()?, tensor.dtype(name)?, rows, columns);
        if tensor.is_contiguous()? {
            return Ok(dense);
        }
        if let Some(matrix) = layout::strided(dense, &tensor.dimensions()?, self.row_dims)
            && (matrix.slabs == 1 || *self.rows_per_slab.get_or_insert(matrix.rows) == matrix.rows)
        {
            return Ok(matrix);
        }
        dense.address = self.copy(tensor, access)?;
        Ok(dense)
    }

    pub fn optional_array(
        &mut self,
        name: &str,
        tensor: &Option<Tensor<'py>>,
        access: Access,
    ) -> PyResult<Option<Array>> {
        let array = tensor
            .as_ref()
            .map(|tensor| self.array(name, tensor, access));
        array.transpose()
    }

    pub fn optional_matrix(
        &mut self,
        name: &str,
        tensor: &Option<Tensor<'py>>,
        access: Access,
    ) -> PyResult<Option<Matrix>> {
        let matrix = tensor
            .as_ref()
            .map(|tensor| self.matrix(name, tensor, access));
        matrix.transpose()
    }

    pub fn workspace(&mut self, operation: &impl Operation) -> PyResult<Option<Array>> {
        let len = operation.workspace_bytes(&self.device).map_err(exception)?;
        if len == 0 {
            return Ok(None);
        }
        let bytes = self.input.new_empty(len, DType::U8)?;
        let workspace = Array::new(bytes.address()?, DType::U8, len);
        self.temporaries.push(bytes);
        Ok(Some(workspace))
    }

    /// Queues the operation on PyTorch's current stream.
    ///
    /// # Safety
    /// Every operand describes a live tensor in this call's place.
    pub unsafe fn launch(self, operation: &(impl Operation + Sync)) -> PyResult<()> {
        let py = self.input.py();
        let handle = match self.place {
            Place::Cuda(ordinal) => torch::current_stream(py, ordinal)?,
            _ => 0,
        };
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed.
        let stream =
            unsafe { Stream::from_raw(&self.device, ptr::with_exposed_provenance_mut(handle)) };
        // SAFETY: the operands are live tensors of this device. As with PyTorch's own operators,
        // keeping other streams away from them is the user's part.
        let launch = || unsafe { operation.launch(&stream) };
        // A launch blocks when the stream's queue is full, and other threads should run meanwhile.
        py.detach(launch).map_err(exception)?;
        let mut write_backs = self.write_backs.iter();
        write_backs.try_for_each(|(output, copy)| output.copy_from(copy))
    }

    fn check_place(&self, name: &str, tensor: &Tensor<'py>) -> PyResult<()> {
        if tensor.place()? == self.place {
            return Ok(());
        }
        let (found, expected) = (tensor.device_name()?, self.input.device_name()?);
        Err(PyValueError::new_err(format!(
            "`{name}` is on {found}, but `input` is on {expected}"
        )))
    }

    /// Makes a contiguous copy and returns its address.
    fn copy(&mut self, tensor: &Tensor<'py>, access: Access) -> PyResult<u64> {
        let copy = tensor.contiguous()?;
        let address = copy.address()?;
        match access {
            Access::Read => self.temporaries.push(copy),
            Access::Write => self.write_backs.push((tensor.clone(), copy)),
        }
        Ok(address)
    }
}

/// Opens each device once. CPU tensors go to the simulator.
fn device(place: Place) -> PyResult<Device> {
    static OPEN: Mutex<Vec<(Place, Device)>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = open.iter().find(|(each, _)| *each == place) {
        return Ok(device.clone());
    }
    let device = match place {
        Place::Cuda(ordinal) => Device::cuda(ordinal).map_err(exception)?,
        // SAFETY: `Call` gives this device nothing but the memory of CPU tensors.
        Place::Cpu => unsafe { Device::simulator_on_host_memory(Architecture::Sm90, 0) },
        Place::Elsewhere => return Err(PyValueError::new_err("`input` is not on a CUDA device")),
    };
    open.push((place, device.clone()));
    Ok(device)
}
