//! Asynchronous copies (`cp.async`) from global memory to shared memory. They use no register.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// The most groups of copies that [`wait`] can leave in flight.
pub const MAX_PENDING_GROUPS: u32 = 3;

/// The way that a copy takes.
#[derive(Clone, Copy)]
pub enum Route {
    /// For bytes that one thread reads.
    PastL1,
    /// For bytes that many threads read. Past L1, each would queue at the same slice of L2.
    ThroughL1,
}

/// Starts to fill a slot with 16 bytes from `source`, or with zeros if they are not `wanted`.
///
/// # Safety
/// Both addresses are multiples of 16, bytes that are wanted lie in a live allocation, and nothing
/// touches the slot until [`wait`] has covered this copy.
pub unsafe fn start(slot: u32, source: u64, wanted: bool, route: Route) {
    either!(
        // SAFETY: the caller vouches for both addresses.
        gpu: unsafe {
            let bytes = 16 * u32::from(wanted);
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
        },
        host: {
            // The machine reports a misaligned source, which is a fault even if it is not wanted.
            let (is_checked, _) = (wanted || !source.is_multiple_of(16), route);
            machine().start_copy(slot, 4, is_checked.then_some(source))
        },
    )
}

/// A policy for L2, under which an H100 streams about 1% faster. docs/design.md has the measurements.
#[cfg(target_arch = "nvptx64")]
fn evict_last() -> u64 {
    compute!("createpolicy.fractional.L2::evict_last.b64 {}, 1.0;" -> reg64)
}

/// The same address, in a form that is not a sum. Before CUDA 13.4, the assembler may fold a sum
/// into a copy that has a policy, and the result is an illegal instruction.
#[cfg(target_arch = "nvptx64")]
fn whole(slot: u32) -> u32 {
    slot & (u32::MAX >> 1)
}

/// The same for one word, through L1.
///
/// # Safety
/// As for [`start`], with addresses that are multiples of 4.
pub unsafe fn start_word(word: u32, source: u64, wanted: bool) {
    either!(
        // SAFETY: the caller vouches for both addresses.
        gpu: unsafe {
            asm!(
                "cp.async.ca.shared.global [{}], [{}], 4, {};",
                in(reg32) word, in(reg64) source, in(reg32) 4 * u32::from(wanted),
            )
        },
        host: machine().start_copy(word, 1, wanted.then_some(source)),
    )
}

/// Closes a group: the copies, if any, that this thread has started since the last one.
pub fn commit() {
    // SAFETY: it only marks a place in the thread's queue of copies.
    either!(gpu: unsafe { asm!("cp.async.commit_group;") }, host: machine().commit_copies())
}

/// Waits for all of this thread's groups but the newest `pending`.
pub fn wait(pending: u32) {
    either!(
        // SAFETY: it only waits. The instruction takes its count as a constant, and a run of
        // conditional waits costs less than a jump to the right one.
        gpu: unsafe {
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
        },
        host: machine().wait_for_copies(pending),
    )
}
