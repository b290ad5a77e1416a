//! Copies from device memory to shared memory that run in the background and use no register.

use crate::device::Route;
use core::arch::asm;

/// Starts to copy `bytes` bytes (0 to 16), and zeros after them, into a 16-byte slot.
///
/// # Safety
/// Both addresses are multiples of 16, the source bytes lie in a live allocation, and nothing
/// touches the slot until [`wait`] has covered this copy.
pub unsafe fn start(slot: u32, source: u64, bytes: u32, route: Route) {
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

/// Starts to copy one word, through L1.
///
/// # Safety
/// As for [`start`], with the word at the same place in its slot as in its 16 bytes of the source.
/// The rest of the slot is not used.
pub unsafe fn start_word(destination: u32, source: u64) {
    // SAFETY: the caller vouches for both addresses.
    unsafe {
        asm!("cp.async.ca.shared.global [{}], [{}], 4;", in(reg32) destination, in(reg64) source)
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
