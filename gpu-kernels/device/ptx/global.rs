//! Device memory.
//!
//! # Safety
//! For every unsafe function here: the address is a multiple of the access's size, the bytes lie
//! in a live allocation, and no other thread writes them, or reads what is written, in this launch.
#![allow(clippy::missing_safety_doc)]

use crate::device::Packet;
use core::arch::asm;

/// Reads `BYTES` bytes (1, 2, 4, 8 or 16) into the low end of a packet.
pub unsafe fn load<const BYTES: usize>(address: u64) -> Packet {
    let [mut a, mut b, mut c, mut d] = [0; 4];
    // SAFETY: see the module.
    unsafe {
        match BYTES {
            1 => {
                asm!("ld.global.u8 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly))
            }
            2 => {
                asm!("ld.global.u16 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly))
            }
            4 => {
                asm!("ld.global.u32 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly))
            }
            8 => asm!(
                "ld.global.v2.u32 {{{}, {}}}, [{}];",
                lateout(reg32) a, lateout(reg32) b, in(reg64) address, options(readonly),
            ),
            _ => asm!(
                "ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
                lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d, in(reg64) address,
                options(readonly),
            ),
        }
    }
    [a, b, c, d]
}

/// Writes the low `BYTES` bytes (1, 2, 4, 8 or 16) of a packet.
pub unsafe fn store<const BYTES: usize>(address: u64, [a, b, c, d]: Packet) {
    // SAFETY: see the module.
    unsafe {
        match BYTES {
            1 => asm!("st.global.u8 [{}], {};", in(reg64) address, in(reg32) a),
            2 => asm!("st.global.u16 [{}], {};", in(reg64) address, in(reg32) a),
            4 => asm!("st.global.u32 [{}], {};", in(reg64) address, in(reg32) a),
            8 => asm!(
                "st.global.v2.u32 [{}], {{{}, {}}};",
                in(reg64) address, in(reg32) a, in(reg32) b,
            ),
            _ => asm!(
                "st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
                in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            ),
        }
    }
}

/// Raises the i32 at `address` to at least `value`. Any number of threads may do so at once, and
/// their order does not change the result.
pub unsafe fn atomic_max(address: u64, value: i32) {
    // SAFETY: see the module.
    unsafe { asm!("red.global.max.s32 [{}], {};", in(reg64) address, in(reg32) value) }
}

/// Asks for a line to be brought into L2, with the policy of the copy that will read it. All writes
/// pass through L2, so this cannot make a later load stale, and it is allowed before
/// `grid::wait_for_producers`.
pub fn prefetch(address: u64) {
    // SAFETY: a prefetch never faults, and changes no value.
    unsafe { asm!("prefetch.global.L2::evict_last [{}];", in(reg64) address) }
}
