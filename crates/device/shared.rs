//! The block's shared memory, whose size the launch sets. [`slice()`] is the safe way to it, and the
//! other functions take 32-bit addresses.
//!
//! # Safety
//! For every unsafe function here: the address is a multiple of the access's size, and lies in the
//! launch's shared memory.
#![allow(clippy::missing_safety_doc)]

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
use crate::{Packet, SharedSlice};
use bytemuck::Pod;
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// All of it, as elements of 4, 8 or 16 bytes. They hold anything until they are written.
pub fn slice<T: Pod>() -> SharedSlice<T> {
    SharedSlice::whole()
}

/// The address of the first byte. The builder declares `SHARED` in every module.
pub fn base() -> u32 {
    either!(gpu: compute!("mov.u32 {}, SHARED;" -> reg32), host: 0)
}

/// The number of bytes.
pub fn size() -> u32 {
    either!(
        gpu: compute!("mov.u32 {}, %dynamic_smem_size;" -> reg32),
        host: machine().position().shared_bytes,
    )
}

/// Reads 16 bytes.
pub unsafe fn load(address: u32) -> Packet {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let (a, b, c, d);
            asm!(
                "ld.shared.v4.u32 {{{}, {}, {}, {}}}, [{}];",
                lateout(reg32) a, lateout(reg32) b, lateout(reg32) c, lateout(reg32) d,
                in(reg32) address, options(readonly),
            );
            [a, b, c, d]
        },
        host: {
            let mut packet = [0; 4];
            machine().load_shared(address, &mut packet);
            packet
        },
    )
}

/// Writes 16 bytes.
pub unsafe fn store(address: u32, [a, b, c, d]: Packet) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
                in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            )
        },
        host: machine().store_shared(address, &[a, b, c, d]),
    )
}

/// Reads 4 bytes.
pub unsafe fn load_word(address: u32) -> u32 {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            let word;
            asm!("ld.shared.u32 {}, [{}];", lateout(reg32) word, in(reg32) address, options(readonly));
            word
        },
        host: {
            let mut word = [0];
            machine().load_shared(address, &mut word);
            word[0]
        },
    )
}

/// Writes 4 bytes.
pub unsafe fn store_word(address: u32, word: u32) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe { asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) word) },
        host: machine().store_shared(address, &[word]),
    )
}
