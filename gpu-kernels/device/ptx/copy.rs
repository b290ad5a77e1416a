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
                "cp.async.cg.shared.global.L2::cache_hint [{}], [{}], 16, {}, {};",
                in(reg32) whole(slot), in(reg64) source, in(reg32) bytes, in(reg64) evict_last(),
            ),
            Route::ThroughL1 => asm!(
                "cp.async.ca.shared.global [{}], [{}], 16, {};",
                in(reg32) slot, in(reg64) source, in(reg32) bytes,
            ),
        }
    }
}

/// A policy for L2, under which an H100 streams about 1% faster. docs/design.md has the measurements.
fn evict_last() -> u64 {
    compute!("createpolicy.fractional.L2::evict_last.b64 {}, 1.0;" -> reg64)
}

/// The same address, in a form that is not a sum. Before CUDA 13.4, the assembler may fold a sum
/// into a copy that has a policy, and the result is an illegal instruction.
fn whole(slot: u32) -> u32 {
    slot & (u32::MAX >> 1)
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
