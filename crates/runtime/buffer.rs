//! Typed device memory.

use crate::{Array, Device, Element, Error, Result, Stream, backend::dispatch};
use bytemuck::Pod;
use std::{marker::PhantomData, ops::Range};

/// `len` elements of device memory, freed on drop.
#[derive(Debug)]
pub struct Buffer<T> {
    address: u64,
    len: usize,
    device: Device,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// The buffer as an operand of the raw interface.
    pub fn as_raw(&self) -> Array {
        Array::new(self.address, T::DTYPE, self.len)
    }
}

impl<T: Pod> Buffer<T> {
    /// Allocates zeros. It waits for the stream, so the buffer is ready for any other.
    pub fn zeros(stream: &Stream, len: usize) -> Result<Self> {
        let mut buffer = Self::uninitialized(stream.device(), len)?;
        buffer.fill_bytes(stream, 0)?;
        stream.synchronize()?;
        Ok(buffer)
    }

    /// Allocates a copy of `values`. It waits for the stream.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut buffer = Self::uninitialized(stream.device(), values.len())?;
        buffer.write(stream, 0, values)?;
        Ok(buffer)
    }

    /// Allocates elements that hold anything. Every bit pattern is valid, so this is safe. The
    /// simulator reports a kernel that reads such memory.
    pub fn uninitialized(device: &Device, len: usize) -> Result<Self> {
        let address = match len.checked_mul(size_of::<T>()) {
            Some(0) => 0,
            Some(bytes) => dispatch!(device.backend(), gpu => gpu.allocate(bytes))?,
            None => return Err(Error::OutOfMemory { bytes: usize::MAX }),
        };
        Ok(Self {
            address,
            len,
            device: device.clone(),
            element: PhantomData,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// Overwrites the elements from `start` on, after the stream's earlier work, and waits.
    pub fn write(&mut self, stream: &Stream, start: usize, values: &[T]) -> Result<()> {
        let address = self.locate(stream, start..start.saturating_add(values.len()))?;
        if values.is_empty() {
            return Ok(());
        }
        let bytes = bytemuck::cast_slice(values);
        // SAFETY: the range lies in this buffer.
        dispatch!(self.device.backend(), gpu => unsafe { gpu.write(stream.handle(), address, bytes) })
    }

    /// Copies a range to the host, after the stream's earlier work, and waits.
    pub fn read(&self, stream: &Stream, range: Range<usize>) -> Result<Vec<T>> {
        let address = self.locate(stream, range.clone())?;
        let mut values = vec![T::zeroed(); range.len()];
        if !values.is_empty() {
            let bytes = bytemuck::cast_slice_mut(&mut values);
            // SAFETY: the range lies in this buffer.
            dispatch!(self.device.backend(), gpu => unsafe { gpu.read(stream.handle(), address, bytes) })?;
        }
        Ok(values)
    }

    /// Copies everything to the host, after the stream's earlier work, and waits.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.read(stream, 0..self.len)
    }

    /// Queues a fill of every byte.
    pub fn fill_bytes(&mut self, stream: &Stream, byte: u8) -> Result<()> {
        let address = self.locate(stream, 0..self.len)?;
        match self.len * size_of::<T>() {
            0 => Ok(()),
            len => {
                // SAFETY: these are the bytes of this buffer.
                dispatch!(self.device.backend(), gpu => unsafe { gpu.fill(stream.handle(), address, len, byte) })
            }
        }
    }

    fn locate(&self, stream: &Stream, range: Range<usize>) -> Result<u64> {
        if *stream.device() != self.device {
            return Err(Error::invalid(
                "stream",
                "it belongs to another device than the buffer",
            ));
        }
        if range.start > range.end || range.end > self.len {
            let reason = format!("{range:?} is not within the buffer's {} elements", self.len);
            return Err(Error::invalid("range", reason));
        }
        Ok(self.address + (range.start * size_of::<T>()) as u64)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: `self` owns the allocation.
            dispatch!(self.device.backend(), gpu => unsafe { gpu.free(self.address) });
        }
    }
}
