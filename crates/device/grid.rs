//! Programmatic dependent launch, where a kernel starts before the one ahead of it in the stream has
//! ended. Both functions do nothing in an ordinary launch, or before sm_90.

/// Lets the next kernel start, once every block has called this or ended.
pub fn launch_dependents() {
    #[cfg(target_feature = "sm_90")]
    // SAFETY: it is a hint to the scheduler.
    unsafe {
        core::arch::asm!("griddepcontrol.launch_dependents;", options(nostack));
    }
}

/// Waits until the kernels ahead have ended. Global memory is off limits until then.
pub fn wait_for_producers() {
    #[cfg(target_feature = "sm_90")]
    // SAFETY: it only waits.
    unsafe {
        core::arch::asm!("griddepcontrol.wait;", options(nostack));
    }
    #[cfg(not(target_arch = "nvptx64"))]
    crate::machine::machine().wait_for_producers();
}
