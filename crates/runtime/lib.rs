#![doc = include_str!("README.md")]
#![warn(missing_docs)]

mod archive;
mod arguments;
mod backend;
mod buffer;
mod device;
mod dimensions;
mod dtype;
mod error;
pub mod graph;
mod operand;
mod stream;
mod tensor_maps;
pub mod timing;
mod view;

pub use arguments::{Argument, Arguments, Parameters};
pub use buffer::Buffer;
pub use device::{Architecture, Device, DeviceInfo};
pub use dtype::{DType, E4M3, E5M2, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use operand::{Array, Matrix};
pub use rowfuse_device::{Dim3, Grid};
pub use stream::Stream;
pub use tensor_maps::{Stack, TensorMaps};
pub use view::{Layout, View, ViewMut};
