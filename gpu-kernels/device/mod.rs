//! All contact with the hardware, behind one set of names with two back ends: `ptx` on the GPU,
//! and `sim` on the host, where a simulator plays the GPU. Each function of `ptx` is one
//! instruction, and documents what both must do.

#[cfg(target_arch = "nvptx64")]
mod ptx;
#[cfg(target_arch = "nvptx64")]
pub use ptx::*;

#[cfg(not(target_arch = "nvptx64"))]
mod sim;
#[cfg(not(target_arch = "nvptx64"))]
pub use sim::*;

#[cfg(not(target_feature = "sm_90"))]
mod soft_fp8;

/// Sixteen bytes, the widest access that one thread can make.
pub type Packet = [u32; 4];

/// The number of threads that run in step, and can exchange registers.
pub const WARP_SIZE: u32 = 32;

/// The most groups of copies that [`copy::wait`] can leave in flight.
pub const MAX_PENDING_GROUPS: u32 = 5;

/// How soon L2 should give up the lines that an access touches.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Eviction {
    Normal,
    /// For data that is not needed again, so that it does not push out data that is.
    First,
}
