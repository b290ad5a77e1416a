//! What a launch may pass for each type of parameter.

use crate::{Buffer, Device, Error, Result, TensorMaps, View, ViewMut, bf16, f16};
use bytemuck::Pod;
use rowfuse_device::{Slice, SliceMut};
use rowfuse_tiles::{Bf16, F16, F32, Input, Output};
use std::{cell::RefCell, ffi::c_void, ptr};

/// A value that stands for a parameter of type `P`: `&buffer` for a [`Slice`], `&mut buffer` for a
/// [`SliceMut`], a view for an [`Input`] or an [`Output`], and any plain value for itself.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be passed for a parameter of type `{P}`")]
pub trait Argument<P> {
    #[doc(hidden)]
    fn bind(self, launch: Binding) -> Result<P>;
}

/// The device of a launch. No other crate can name this, and so none can keep a slice of a buffer.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub(crate) device: &'a Device,
    pub(crate) maps: &'a RefCell<TensorMaps>,
}

impl Binding<'_> {
    fn check_device(self, of_buffer: &Device) -> Result<()> {
        match of_buffer == self.device {
            true => Ok(()),
            false => Err(Error::invalid(
                "stream",
                "it belongs to another device than a buffer",
            )),
        }
    }
}

impl<T: Pod> Argument<T> for T {
    fn bind(self, _: Binding) -> Result<T> {
        Ok(self)
    }
}

impl<T: Pod> Argument<Slice<T>> for &Buffer<T> {
    fn bind(self, launch: Binding) -> Result<Slice<T>> {
        launch.check_device(self.device())?;
        // SAFETY: the buffer has these elements, and freeing it waits for the kernels.
        Ok(unsafe { Slice::new(self.address(), self.len()) })
    }
}

impl<T: Pod> Argument<SliceMut<T>> for &mut Buffer<T> {
    fn bind(self, launch: Binding) -> Result<SliceMut<T>> {
        let _: Slice<T> = (&*self).bind(launch)?;
        // SAFETY: as above, and the buffer is borrowed exclusively.
        Ok(unsafe { SliceMut::new(self.address(), self.len()) })
    }
}

macro_rules! matrices {
    ($($rust:ty => $element:ty),*) => {$(
        impl Argument<Input<$element>> for View<'_, $rust> {
            fn bind(self, launch: Binding) -> Result<Input<$element>> {
                launch.check_device(self.device())?;
                let placed = launch.maps.borrow_mut().input(launch.device, "view", &self.as_raw())?;
                // SAFETY: the view lies in a buffer of this type, and freeing that waits for the kernels.
                Ok(unsafe { Input::new(placed) })
            }
        }

        impl Argument<Output<$element>> for ViewMut<'_, $rust> {
            fn bind(self, launch: Binding) -> Result<Output<$element>> {
                let view = View::from(self);
                launch.check_device(view.device())?;
                let placed = launch.maps.borrow_mut().output(launch.device, "view", &view.as_raw())?;
                // SAFETY: as above, and the buffer is borrowed exclusively.
                Ok(unsafe { Output::new(placed) })
            }
        }
    )*};
}

matrices!(f32 => F32, f16 => F16, bf16 => Bf16);

/// A tuple of up to 12 [`Argument`]s, one for each of the parameters `P`.
pub trait Arguments<P> {
    #[doc(hidden)]
    fn bind_all(self, launch: Binding) -> Result<P>;
}

/// The tuple of a kernel's parameters.
pub trait Parameters {
    /// The address of each, as the driver wants them, and then `last`.
    fn addresses(&self, last: *const c_void) -> impl AsRef<[*const c_void]>;
}

macro_rules! tuples {
    () => {};
    ($($value:ident: $argument:ident $parameter:ident),+) => {
        impl<$($argument: Argument<$parameter>, $parameter),+> Arguments<($($parameter,)+)>
            for ($($argument,)+)
        {
            fn bind_all(self, launch: Binding) -> Result<($($parameter,)+)> {
                let ($($value,)+) = self;
                Ok(($($value.bind(launch)?,)+))
            }
        }

        impl<$($parameter),+> Parameters for ($($parameter,)+) {
            fn addresses(&self, last: *const c_void) -> impl AsRef<[*const c_void]> {
                let ($($value,)+) = self;
                [$(ptr::from_ref($value).cast::<c_void>(),)+ last]
            }
        }

        tuples!(@shorter $($value: $argument $parameter),+);
    };
    (@shorter $first:ident: $argument:ident $parameter:ident $(, $($rest:tt)+)?) => {
        tuples!($($($rest)+)?);
    };
}

tuples!(
    a: A Pa, b: B Pb, c: C Pc, d: D Pd, e: E Pe, f: F Pf, g: G Pg, h: H Ph, i: I Pi, j: J Pj,
    k: K Pk, l: L Pl
);
