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
pub const MAX_PENDING_GROUPS: u32 = 3;

/// The way that a background copy takes.
#[derive(Clone, Copy)]
pub enum Route {
    /// For bytes that one thread reads.
    PastL1,
    /// For bytes that many threads read. Past L1, each would queue at the same slice of L2.
    ThroughL1,
}
