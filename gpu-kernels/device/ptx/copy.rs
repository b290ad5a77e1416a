//! Copies from device memory to shared memory that run in the background and use no register.

use crate::device::Route;
use core::arch::asm;

/// Starts to fill a slot with 16 bytes from `source`, or with zeros if they are not `wanted`.
///
/// # Safety
/// Both addresses are multiples of 16, bytes that are wanted lie in a live allocation, and nothing
/// touches the slot until [`wait`] has covered this copy.
pub unsafe fn start(slot: u32, source: u64, wanted: bool, route: Route) {
    let bytes = 16 * u32::from(wanted);
    // SAFETY: the caller vouches for both addresses.
    unsafe {
        match route {
            Route::PastL1 => asm!(
                "cp.async.cg.shared.global [{}], [{}], 16, {};",
                in(reg32) slot, in(reg64) source, in(reg32) bytes,
            ),
            Route::ThroughL1 => asm!(
                "cp.async.ca.shared.global [{}], [{}], 16, {};",
                in(reg32) slot, in(reg64) source, in(reg32) bytes,
            ),
        }
    }
}

/// The same for one word, through L1.
///
/// # Safety
/// As for [`start`], with addresses that are multiples of 4.
pub unsafe fn start_word(word: u32, source: u64, wanted: bool) {
    // SAFETY: the caller vouches for both addresses.
    unsafe {
        asm!(
            "cp.async.ca.shared.global [{}], [{}], 4, {};",
            in(reg32) word, in(reg64) source, in(reg32) 4 * u32::from(wanted),
        );
    }
}

/// Closes a group: the copies, if any, that this thread has started since the last one.
pub fn commit() {
    // SAFETY: it only marks a place in the thread's queue of copies.
    unsafe { asm!("cp.async.commit_group;") }
}

/// Waits for all of this thread's groups but the newest `pending`.
pub fn wait(pending: u32) {
    // SAFETY: it only waits. The instruction takes its count as a constant, and a run of
    // conditional waits costs less than a jump to the right one.
    unsafe {
        asm!("cp.async.wait_group 3;");
        if pending < 3 {
            asm!("cp.async.wait_group 2;");
        }
        if pending < 2 {
            asm!("cp.async.wait_group 1;");
        }
        if pending < 1 {
            asm!("cp.async.wait_group 0;");
        }
    }
}
