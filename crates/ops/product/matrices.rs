//! Operands as the kernels of a product take them. One that is absent has no element.

use rowfuse_device::{Slice, SliceMut};
use rowfuse_rows::Float;
use rowfuse_runtime::{Array, DType, Device, Matrix, Result, Stack, TensorMaps};
use rowfuse_tiles::{Input, Output, Placed};

/// Makes the matrices of one launch, and collects their tensor maps. Each has the size of its `T`.
pub struct Matrices<'a> {
    device: &'a Device,
    pub maps: TensorMaps,
}

/// # Safety
/// For every unsafe function here: the operand is live while a kernel has the result, and that kernel
/// is launched with these maps. It may write an output.
#[allow(clippy::missing_safety_doc)]
impl<'a> Matrices<'a> {
    pub fn new(device: &'a Device) -> Self {
        let maps = TensorMaps::default();
        Self { device, maps }
    }

    /// One whose panels are multiplied.
    pub unsafe fn factor<T: Float>(
        &mut self,
        name: &'static str,
        stack: Option<Stack>,
    ) -> Result<Input<T>> {
        let placed = of_size::<T>(stack).map(|it| self.maps.input(self.device, name, it));
        // SAFETY: see above.
        Ok(unsafe { Input::new(placed.unwrap_or(Ok(Placed::EMPTY))?) })
    }

    /// One that gets whole fragments.
    pub unsafe fn result<T: Float>(
        &mut self,
        name: &'static str,
        stack: Option<Stack>,
    ) -> Result<Output<T>> {
        let placed = of_size::<T>(stack).map(|it| self.maps.output(self.device, name, it));
        // SAFETY: see above.
        Ok(unsafe { Output::new(placed.unwrap_or(Ok(Placed::EMPTY))?) })
    }

    /// One that needs no map.
    pub unsafe fn input<T: Float>(name: &'static str, stack: Option<Stack>) -> Result<Input<T>> {
        // SAFETY: see above, and it is only read.
        Ok(unsafe { Self::output(name, stack) }?.as_input())
    }

    /// The same for an output.
    pub unsafe fn output<T: Float>(name: &'static str, stack: Option<Stack>) -> Result<Output<T>> {
        let placed = of_size::<T>(stack).map(|it| TensorMaps::unmapped(name, it));
        // SAFETY: see above.
        Ok(unsafe { Output::new(placed.unwrap_or(Ok(Placed::EMPTY))?) })
    }
}

/// A matrix whose elements have another size counts as absent.
fn of_size<T: Float>(stack: Option<Stack>) -> Option<Stack> {
    stack.filter(|it| it.first.dtype.size() == T::BYTES)
}

/// As for a matrix, an array whose elements have another size counts as absent.
///
/// # Safety
/// The array is live while a kernel has the result.
pub unsafe fn slice<T: bytemuck::Pod>(array: impl Into<Option<Array>>) -> Slice<T> {
    // SAFETY: the caller makes the same promise, and it is only read.
    unsafe { *slice_mut(array) }
}

/// # Safety
/// As for [`slice()`], and the kernel may write it.
pub unsafe fn slice_mut<T: bytemuck::Pod>(array: impl Into<Option<Array>>) -> SliceMut<T> {
    let array = array.into().filter(|it| it.dtype.size() == size_of::<T>());
    let (address, len) = array.map_or((0, 0), |it| (it.address, it.len));
    // SAFETY: the caller makes the same promise.
    unsafe { SliceMut::new(address, len) }
}

/// Cuts a workspace into pieces. From address 0, it only measures them.
pub struct Scratch {
    start: u64,
    next: u64,
}

impl Scratch {
    /// Rows that start on a line of L2 take the fewest accesses.
    const ALIGNMENT: u64 = 128;

    pub fn at(start: u64) -> Self {
        let next = start.next_multiple_of(Self::ALIGNMENT);
        Self { start, next }
    }

    pub fn array(&mut self, dtype: DType, len: usize) -> Array {
        let array = Array::new(self.next, dtype, len);
        let bytes = (len as u64)
            .saturating_mul(dtype.size() as u64)
            .min(1 << 56);
        self.next += bytes.next_multiple_of(Self::ALIGNMENT);
        array
    }

    /// Its rows are padded to whole lines.
    pub fn matrix(&mut self, dtype: DType, rows: usize, columns: usize) -> Matrix {
        let stride = columns.next_multiple_of(Self::ALIGNMENT as usize / dtype.size());
        let address = self.array(dtype, rows.saturating_mul(stride)).address;
        Matrix::new(address, dtype, rows, columns).with_row_stride(stride as i64)
    }

    /// What the pieces so far take, wherever the workspace starts.
    pub fn bytes(&self) -> usize {
        (self.next - self.start + Self::ALIGNMENT) as usize
    }
}
