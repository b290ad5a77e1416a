//! Global memory by address. [`Slice`](crate::Slice) is the safe way to it.
//!
//! # Safety
//! For every unsafe function here: the address is a multiple of the access's size, and the bytes
//! lie in a live allocation.
#![allow(clippy::missing_safety_doc)]

use crate::Packet;
#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::{Space, machine};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// Reads `BYTES` bytes (1, 2, 4, 8 or 16) into the low end of a packet.
pub unsafe fn load<const BYTES: usize>(address: u64) -> Packet {
    const { assert!(BYTES.is_power_of_two() && BYTES <= 16) }
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let [mut a, mut b, mut c, mut d] = [0; 4];
            match BYTES {
                1 => asm!("ld.global.u8 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly)),
                2 => asm!("ld.global.u16 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly)),
                4 => asm!("ld.global.u32 {}, [{}];", lateout(reg32) a, in(reg64) address, options(readonly)),
                8 => asm!(
                    "ld.global.v2.u32 {{{}, {}}}, [{}];",
                    lateout(reg32) a, lateout(reg32) b, in(reg64) address, options(readonly),
                ),
                _ => asm!(
                    "ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
                    lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                    in(reg64) address, options(readonly),
                ),
            }
            [a, b, c, d]
        },
        host: {
            let mut packet = [0; 4];
            machine().load_global(address, &mut bytemuck::bytes_of_mut(&mut packet)[..BYTES]);
            packet
        },
    )
}

/// Reads a packet if it is `wanted`, and else gives zeros. The condition is no branch, and the address
/// of a packet that is not wanted may be any.
pub unsafe fn load_if(wanted: bool, address: u64) -> Packet {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let [mut a, mut b, mut c, mut d] = [0; 4];
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}]; }}",
                in(reg32) u32::from(wanted), inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d,
                in(reg64) address, options(readonly),
            );
            [a, b, c, d]
        },
        // SAFETY: see the module.
        host: if wanted { unsafe { load::<16>(address) } } else { [0; 4] },
    )
}

/// Writes a packet if that is `wanted`, as [`load_if`] reads one. L2 evicts it before other lines.
pub unsafe fn store_if(wanted: bool, address: u64, [a, b, c, d]: Packet) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "{{ .reg .pred p; setp.ne.u32 p, {}, 0; @p st.global.cs.v4.u32 [{}], {{{}, {}, {}, {}}}; }}",
                in(reg32) u32::from(wanted), in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            )
        },
        // SAFETY: see the module.
        host: if wanted { unsafe { store::<16>(address, [a, b, c, d]) } },
    )
}

/// Reads a packet that L2 should keep for longer than other lines. It stays there at the cost of
/// later kernels, too.
pub unsafe fn load_evicting_last(address: u64) -> Packet {
    either!(
        gpu: {
            let policy: u64 = compute!("createpolicy.fractional.L2::evict_last.b64 {}, 1.0;" -> reg64);
            let (a, b, c, d);
            // SAFETY: see the module.
            unsafe {
                asm!(
                    "ld.global.L2::cache_hint.v4.u32 {{{}, {}, {}, {}}}, [{}], {};",
                    lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                    in(reg64) address, in(reg64) policy, options(readonly),
                );
            }
            [a, b, c, d]
        },
        // SAFETY: see the module.
        host: unsafe { load::<16>(address) },
    )
}

/// Reads a packet for the last time, so that L2 may evict it before other lines.
pub unsafe fn load_evicting_first(address: u64) -> Packet {
    either!(
        gpu: {
            let policy: u64 = compute!("createpolicy.fractional.L2::evict_first.b64 {}, 1.0;" -> reg64);
            let (a, b, c, d);
            // SAFETY: see the module.
            unsafe {
                asm!(
                    "ld.global.L2::cache_hint.v4.u32 {{{}, {}, {}, {}}}, [{}], {};",
                    lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                    in(reg64) address, in(reg64) policy, options(readonly),
                );
            }
            [a, b, c, d]
        },
        // SAFETY: see the module.
        host: unsafe { load::<16>(address) },
    )
}

/// Writes 8 bytes that L2 should keep for longer than other lines.
pub unsafe fn store_evicting_last(address: u64, [a, b]: [u32; 2]) {
    either!(
        gpu: {
            let policy: u64 = compute!("createpolicy.fractional.L2::evict_last.b64 {}, 1.0;" -> reg64);
            // SAFETY: see the module.
            unsafe {
                asm!(
                    "st.global.L2::cache_hint.v2.u32 [{}], {{{}, {}}}, {};",
                    in(reg64) address, in(reg32) a, in(reg32) b, in(reg64) policy,
                );
            }
        },
        // SAFETY: see the module.
        host: unsafe { store::<8>(address, [a, b, 0, 0]) },
    )
}

/// Writes the low `BYTES` bytes (1, 2, 4, 8 or 16) of a packet.
pub unsafe fn store<const BYTES: usize>(address: u64, [a, b, c, d]: Packet) {
    const { assert!(BYTES.is_power_of_two() && BYTES <= 16) }
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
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
        },
        host: machine().store_global(address, &bytemuck::bytes_of(&[a, b, c, d])[..BYTES]),
    )
}

/// Raises the i32 at `address` to at least `value`, and does not wait for the old one. Any number of
/// threads may do so at once, and their order does not change the result.
pub unsafe fn atomic_max(address: u64, value: i32) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe { asm!("red.global.max.s32 [{}], {};", in(reg64) address, in(reg32) value) },
        host: _ = machine().update(Space::Global, address, 4, &|old| value.max(old as i32) as u64),
    )
}

/// Asks for a line to be brought into L2. All writes pass through L2, so this cannot make a later
/// load stale, and it is allowed before [`wait_for_producers`](crate::grid::wait_for_producers).
pub fn prefetch(address: u64) {
    either!(
        // SAFETY: a prefetch never faults, and changes no value.
        gpu: unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address) },
        host: _ = address,
    )
}
