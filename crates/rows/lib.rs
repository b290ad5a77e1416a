#![doc = include_str!("README.md")]
#![no_std]

pub mod element;
mod entries;
pub mod reduce;
mod row;
mod softcap;
pub mod softmax;
mod specialise;
mod vector;

pub use element::{Float, Precision};
#[cfg(not(target_arch = "nvptx64"))]
pub use entries::{Entries, Entry};
pub use row::*;
pub use softcap::{Capping, Gain, Softcap, Terms};
pub use specialise::{Form, Specialiser};
pub use vector::Vector;

#[doc(hidden)]
pub use rowfuse_device as device;
