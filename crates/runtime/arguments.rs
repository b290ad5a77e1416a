//! What a launch may pass for each type of parameter.

use crate::{Buffer, Device, Error, Result};
use bytemuck::Pod;
use rowfuse_device::{Slice, SliceMut};
use std::{ffi::c_void, ptr};

/// A value that stands for a parameter of type `P`: `&buffer` for a [`Slice`], `&mut buffer` for a
/// [`SliceMut`], and any plain value for itself.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be passed for a parameter of type `{P}`")]
pub trait Argument<P> {
    #[doc(hidden)]
    fn bind(self, launch: Binding) -> Result<P>;
}

/// The device of a launch. No other crate can name this, and so none can keep a slice of a buffer.
#[derive(Clone, Copy)]
pub struct Binding<'a>(pub(crate) &'a Device);

impl<T: Pod> Argument<T> for T {
    fn bind(self, _: Binding) -> Result<T> {
        Ok(self)
    }
}

impl<T: Pod> Argument<Slice<T>> for &Buffer<T> {
    fn bind(self, launch: Binding) -> Result<Slice<T>> {
        if self.device() != launch.0 {
            return Err(Error::invalid(
                "stream",
                "it belongs to another device than a buffer",
            ));
        }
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

/// A tuple of up to 12 [`Argument`]s, one for each of the parameters `P`.
pub trait Arguments<P> {
    #[doc(hidden)]
    fn bind_all(self, launch: Binding) -> Result<P>;
}

/// The tuple of a kernel's parameters.
pub trait Parameters {
    /// The address of each, as the driver wants them.
    fn addresses(&self) -> impl AsRef<[*const c_void]>;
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
            fn addresses(&self) -> impl AsRef<[*const c_void]> {
                let ($($value,)+) = self;
                [$(ptr::from_ref($value).cast::<c_void>()),+]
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
