//! An operation by its name, for the bindings of other languages.

use crate::Result;
use rowfuse_device::Module;
use rowfuse_ops::{AnyOperation, Operands, private::Settings};

/// The PTX of some tables of entries.
pub type Modules = &'static [&'static [&'static Module]];

/// How to make an operation, and its kernels.
pub struct Named {
    /// That of its struct.
    pub name: &'static str,
    /// Makes one with these settings, and no operand yet.
    pub make: fn(Settings) -> Result<Box<dyn AnyOperation>>,
    /// Between them, a folder's operations list every kernel that they may launch.
    pub modules: Modules,
}

impl Named {
    /// That of `K`.
    pub const fn of<K: Operands + AnyOperation>(modules: Modules) -> Self {
        Self {
            name: K::NAME,
            make: |settings| Ok(Box::new(K::from_settings(settings)?)),
            modules,
        }
    }
}
