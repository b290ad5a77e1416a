//! The kernels against the reference, and the checker against wrong kernels.
#![cfg(feature = "cli")]

mod checker;
mod command;
mod properties;
mod reference;
mod table;
