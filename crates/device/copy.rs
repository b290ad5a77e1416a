//! Asynchronous copies (`cp.async`) from global memory to shared memory. They use no register.
//!
//! None has a cache policy: some assemblers turn such a copy into an illegal instruction.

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
                    "cp.async.cg.shared.global [{}], [{}], 16, {};",
                    in(reg32) slot, in(reg64) source, in(reg32) bytes,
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

/// The same past L1, with a predicate in place of a count of bytes. Where many copies differ in
/// whether they are wanted, that takes fewer instructions.
///
/// # Safety
/// As for [`start`].
pub unsafe fn start_predicated(slot: u32, source: u64, wanted: bool) {
    either!(
        // SAFETY: the caller vouches for both addresses.
        gpu: unsafe {
            asm!(
                "{{ .reg .pred p; setp.eq.u32 p, {}, 0; cp.async.cg.shared.global [{}], [{}], 16, p; }}",
                in(reg32) u32::from(wanted), in(reg32) slot, in(reg64) source,
            )
        },
        // SAFETY: as above.
        host: unsafe { start(slot, source, wanted, Route::PastL1) },
    )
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
