//! One launch: its device, its stream, and the tensors that it uses.

use crate::{
    dlpack::{Memory, Place},
    error::{exception, python_name},
    layout::{self, Freedom},
    torch::{self, Allocator, Tensor},
    tuning,
};
use pyo3::{exceptions::PyValueError, prelude::*};
use rowfuse::{
    Architecture, DType, Device, Stream,
    raw::{Array, Matrix, Operation},
};
use rowfuse_ops::{AnyOperation, Extent, Operand};
use std::{
    ptr,
    sync::{Mutex, PoisonError},
};

/// Turns tensors into operands. One whose strides the kernels cannot follow is replaced by a copy.
pub struct Call<'a, 'py> {
    /// The tensor that decides the device.
    input: &'a Tensor<'py>,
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

impl<'a, 'py> Call<'a, 'py> {
    pub fn new(input: &'a Tensor<'py>, row_dims: usize) -> PyResult<Self> {
        Ok(Self {
            input,
            device: device(input.memory.place)?,
            row_dims,
            rows_per_slab: None,
            temporaries: Vec::new(),
            write_backs: Vec::new(),
        })
    }

    pub fn operand(&mut self, operand: &Operand, tensor: &Tensor<'py>) -> PyResult<Matrix> {
        let memory = self.memory(operand.name, tensor)?;
        let (dimensions, dtype) = (&memory.dimensions[..], tensor.dtype(operand.name)?);
        let (is_matrix, row_dims) = match operand.extent {
            Extent::Rows | Extent::Source | Extent::Table => (true, self.row_dims),
            Extent::Transposed => (true, 1),
            _ => (false, dimensions.len()),
        };
        let (outer, inner) = layout::split(dimensions, row_dims);
        let mut dense = Matrix::new(
            memory.address,
            dtype,
            layout::len(outer),
            layout::len(inner),
        );
        if layout::is_contiguous(dimensions) {
            return Ok(dense);
        }
        let freedom = Freedom::of(operand);
        if is_matrix
            && let Some(matrix) = layout::strided(dense, dimensions, row_dims, freedom)
            && (matrix.slabs == 1
                || freedom.has_own_slabs
                || *self.rows_per_slab.get_or_insert(matrix.rows) == matrix.rows)
        {
            return Ok(matrix);
        }
        let copy = tensor.contiguous()?;
        dense.address = copy.memory.address;
        match operand.is_output() {
            true => self.write_backs.push((tensor.clone(), copy)),
            false => self.temporaries.push(copy),
        }
        Ok(dense)
    }

    /// Gives the operation the tuner's plan, if tuning is on. It comes before `workspace`.
    pub fn tune(&self, operation: &mut dyn AnyOperation) -> PyResult<()> {
        if let Some(tuning) = tuning::current() {
            let plan = tuning
                .get()
                .plan(self.input.py(), operation, &self.stream()?)?;
            operation.options_mut().plan = plan;
        }
        Ok(())
    }

    pub fn workspace(
        &mut self,
        operation: &(impl Operation + ?Sized),
        allocator: &Allocator<'_, 'py>,
    ) -> PyResult<Option<Array>> {
        let len = operation.workspace_bytes(&self.device).map_err(exception)?;
        if len == 0 {
            return Ok(None);
        }
        let bytes = allocator.empty(&[(len, 1)], DType::U8, false)?;
        let workspace = Array::new(bytes.memory.address, DType::U8, len);
        self.temporaries.push(bytes);
        Ok(Some(workspace))
    }

    /// Queues the operation on PyTorch's current stream.
    ///
    /// # Safety
    /// Every operand describes a live tensor in this call's place.
    pub unsafe fn launch(self, operation: &(impl Operation + Sync + ?Sized)) -> PyResult<()> {
        let (py, stream) = (self.input.py(), self.stream()?);
        // SAFETY: the operands are live tensors of this device. As with PyTorch's own operators,
        // keeping other streams away from them is the user's part.
        let launch = || unsafe { operation.launch(&stream) };
        // A launch blocks when the stream's queue is full, and other threads should run meanwhile.
        py.detach(launch).map_err(exception)?;
        let mut write_backs = self.write_backs.iter();
        write_backs.try_for_each(|(output, copy)| output.copy_from(copy))
    }

    fn stream(&self) -> PyResult<Stream> {
        let handle = match self.input.memory.place {
            Place::Cuda(ordinal) => torch::current_stream(self.input.py(), ordinal)?,
            _ => 0,
        };
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed.
        Ok(unsafe { Stream::from_raw(&self.device, ptr::with_exposed_provenance_mut(handle)) })
    }

    /// The tensor's memory, if it has any and it is on this call's device.
    fn memory<'t>(&self, name: &str, tensor: &'t Tensor<'py>) -> PyResult<&'t Memory> {
        if tensor.memory.place == self.input.memory.place {
            if tensor.lacks_memory()? {
                let name = python_name(name);
                let message = format!("`{name}` has no memory: its storage was freed");
                return Err(PyValueError::new_err(message));
            }
            return Ok(&tensor.memory);
        }
        let name = python_name(name);
        let (found, expected) = (tensor.device_name()?, self.input.device_name()?);
        Err(if found == expected {
            not_strided(name)
        } else {
            PyValueError::new_err(format!(
                "`{name}` is on {found}, but `input` is on {expected}"
            ))
        })
    }
}

/// Whether the GPU of this ordinal, or with a negative one the simulator, runs Hopper's products.
#[pyfunction]
pub fn has_wgmma(ordinal: i32) -> PyResult<bool> {
    let place = u32::try_from(ordinal).map_or(Place::Cpu, Place::Cuda);
    Ok(device(place)?.info().has_wgmma())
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
        Place::Elsewhere => return Err(not_strided("input")),
    };
    open.push((place, device.clone()));
    Ok(device)
}

fn not_strided(name: &str) -> PyErr {
    PyValueError::new_err(format!("`{name}` is not a strided tensor on a CUDA device"))
}
