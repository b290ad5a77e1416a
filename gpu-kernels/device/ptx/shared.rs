//! The block's shared memory, with 32-bit addresses.
//!
//! # Safety
//! For every unsafe function here: the address is a multiple of the access's size and lies in the
//! launch's shared memory, and a barrier separates one thread's write from another's access.
#![allow(clippy::missing_safety_doc)]

use crate::device::Packet;
use core::arch::asm;

/// The address of the first byte. The build declares `SHARED` in every module.
pub fn base() -> u32 {
    compute!("mov.u32 {}, SHARED;" -> reg32)
}

pub unsafe fn load(address: u32) -> Packet {
    let (a, b, c, d);
    // SAFETY: see the module.
    unsafe {
        asm!(
            "ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}];",
            lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d, in(reg32) address,
            options(readonly),
        );
    }
    [a, b, c, d]
}

pub unsafe fn store(address: u32, [a, b, c, d]: Packet) {
    // SAFETY: see the module.
    unsafe {
        asm!(
            "st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
            in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
        );
    }
}

pub unsafe fn load_word(address: u32) -> u32 {
    let word;
    // SAFETY: see the module.
    unsafe {
        asm!("ld.shared.u32 {}, [{}];", lateout(reg32) word, in(reg32) address, options(readonly));
    }
    word
}

pub unsafe fn store_word(address: u32, word: u32) {
    // SAFETY: see the module.
    unsafe { asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) word) }
}
