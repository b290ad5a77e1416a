//! One declaration, which makes an operation's struct and the walk over its operands.

use super::Operand;
use crate::LaunchOptions;
use rowfuse_runtime::{Array, Error, Matrix, Result};
use serde::de::DeserializeOwned;
use std::fmt::Debug;

/// The fields that are not operands, by name.
pub type Settings = serde_json::Map<String, serde_json::Value>;

/// The fields of an operation. [`operation!`](crate::operation) implements it.
pub trait Operands: Copy + Debug + Send + Sync + 'static {
    /// The struct's.
    const NAME: &'static str;

    /// Visits every operand, present or not. An array is one row.
    fn each_operand(&self, visit: impl FnMut(Operand, Option<Matrix>) -> Result<()>) -> Result<()>;

    /// Sets or empties the operand at this place in the walk. An array takes all the elements of the matrix.
    fn set_operand(&mut self, index: usize, value: Option<Matrix>);

    /// One with these settings. Its required operands are empty, and the others absent.
    fn from_settings(settings: Settings) -> Result<Self>;

    fn launch_options(&self) -> &LaunchOptions;
    fn launch_options_mut(&mut self) -> &mut LaunchOptions;
}

/// A field that holds an operand.
pub trait Slot: Copy {
    const IS_REQUIRED: bool = true;
    fn get(self) -> Option<Matrix>;
    fn of(matrix: Matrix) -> Self;

    fn empty() -> Self {
        Self::of(Matrix::new(0, rowfuse_runtime::DType::U8, 0, 0))
    }
}

impl Slot for Matrix {
    #[inline(always)]
    fn get(self) -> Option<Matrix> {
        Some(self)
    }

    fn of(matrix: Matrix) -> Self {
        matrix
    }
}

impl Slot for Array {
    #[inline(always)]
    fn get(self) -> Option<Matrix> {
        Some(self.into())
    }

    fn of(matrix: Matrix) -> Self {
        Self::new(
            matrix.address,
            matrix.dtype,
            matrix.total_rows() * matrix.columns,
        )
    }
}

impl<T: Slot> Slot for Option<T> {
    const IS_REQUIRED: bool = false;

    #[inline(always)]
    fn get(self) -> Option<Matrix> {
        self?.get()
    }

    fn of(matrix: Matrix) -> Self {
        Some(T::of(matrix))
    }

    fn empty() -> Self {
        None
    }
}

/// Takes one out of `settings`, if it is there.
pub fn setting<T: DeserializeOwned>(
    settings: &mut Settings,
    name: &'static str,
) -> Result<Option<T>> {
    let value = settings.remove(name).map(serde_json::from_value);
    (value.transpose()).map_err(|error| Error::invalid(name, error.to_string()))
}

/// Declares an operation: a struct of these public fields and `options`, a `new` that takes the
/// required ones in order, and its [`Operands`].
///
/// A field with `= Access(Extent, Types)` is an operand, which the methods of [`Operand`] may qualify.
/// Their arguments see the operation under the name after `as`. Any other field is a setting, which
/// starts as its `Default` if it is optional. The crate's own example shows one.
#[macro_export]
macro_rules! operation {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident as $this:ident {
            required {$($(#[$required_doc:meta])* $required:ident: $required_type:ty $(= $required_role:expr)?;)+}
            optional {$($(#[$optional_doc:meta])* $optional:ident: $optional_type:ty $(= $optional_role:expr)?;)*}
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$required_doc])* pub $required: $required_type,)+
            $($(#[$optional_doc])* pub $optional: $optional_type,)*
            /// How to use the GPU.
            pub options: $crate::LaunchOptions,
        }

        impl $name {
            /// The operation with what it must have, and no more.
            #[inline]
            #[allow(clippy::too_many_arguments)]
            pub fn new($($required: $required_type),+) -> Self {
                Self {
                    $($required,)+
                    $($optional: Default::default(),)*
                    options: Default::default(),
                }
            }
        }

        impl $crate::Operands for $name {
            const NAME: &'static str = stringify!($name);

            $crate::operation!(@walk $this,
                $($($required: $required_type = $required_role;)?)+
                $($($optional: $optional_type = $optional_role;)?)*
            );

            fn from_settings(mut given: $crate::private::Settings) -> $crate::private::Result<Self> {
                let mut made = Self::new($($crate::operation!(@required given $required $($required_role)?)),+);
                $($crate::operation!(@optional given made $optional $($optional_role)?);)*
                $crate::operation!(@optional given made options);
                $crate::checks::no_setting_left(&given).map(|()| made)
            }

            #[inline]
            fn launch_options(&self) -> &$crate::LaunchOptions {
                &self.options
            }

            fn launch_options_mut(&mut self) -> &mut $crate::LaunchOptions {
                &mut self.options
            }
        }
    };

    (@walk $this:ident, $($field:ident: $type:ty = $role:expr;)+) => {
        #[inline(always)]
        fn each_operand(
            &self,
            mut visit: impl FnMut($crate::Operand, Option<$crate::private::Matrix>) -> $crate::private::Result<()>,
        ) -> $crate::private::Result<()> {
            #[allow(unused_imports)]
            use $crate::{Extent::*, Types::*, private::{Read, Slot, Update, Write}};
            #[allow(unused_variables)]
            let $this = self;
            $(visit($role.named(stringify!($field), <$type>::IS_REQUIRED), self.$field.get())?;)+
            Ok(())
        }

        fn set_operand(&mut self, index: usize, value: Option<$crate::private::Matrix>) {
            let setters = [$(|it: &mut Self, value: Option<_>| {
                it.$field = value.map_or($crate::private::Slot::empty(), $crate::private::Slot::of)
            }),+];
            setters[index](self, value);
        }
    };

    (@required $given:ident $field:ident $role:expr) => { $crate::private::Slot::empty() };
    (@required $given:ident $field:ident) => {{
        let name = stringify!($field);
        $crate::checks::present(name, $crate::private::setting(&mut $given, name)?, "it has no default")?
    }};
    (@optional $given:ident $made:ident $field:ident $role:expr) => {};
    (@optional $given:ident $made:ident $field:ident) => {
        $made.$field = $crate::private::setting(&mut $given, stringify!($field))?.unwrap_or_default();
    };
}
