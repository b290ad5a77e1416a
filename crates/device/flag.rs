//! A word through which a kernel tells the host of bad input.

use crate::global;

/// In place of a flag's address, this makes the kernel stop the device, as a failed `assert` does in
/// CUDA. That serves a graph, after whose replay nobody would look at a flag.
pub const STOP: u64 = 16;

/// Sets the i32 at `address` to at least 1. Any thread may call this.
///
/// # Safety
/// `address` is that of a live word, or [`STOP`].
#[inline(always)]
pub unsafe fn raise(address: u64) {
    match address {
        STOP => stop(),
        // SAFETY: the caller makes the same promise.
        _ => unsafe { global::atomic_max(address, 1) },
    }
}

/// Stops the device for an index that is out of bounds. The call costs its kernel a few registers.
#[inline(always)]
pub fn stop() -> ! {
    const MESSAGE: &core::ffi::CStr = c"a target or an index is out of bounds";
    #[cfg(not(target_arch = "nvptx64"))]
    panic!("{MESSAGE:?}");
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: the texts end in a NUL, and the call does not return.
    unsafe {
        let [message, place] = [MESSAGE, c"rowfuse"].map(|text| text.as_ptr().cast());
        core::arch::nvptx::__assert_fail(message, place, 0, place);
        core::hint::unreachable_unchecked()
    }
}
