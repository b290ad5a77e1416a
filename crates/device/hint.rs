//! What a kernel tells the compiler and the assembler. None of it changes a value.

/// Limits the registers of each thread of this entry, and keeps the assembler from unrolling the
/// loops that are left, which would cost more of them.
///
/// Rust has no attribute for either, so it leaves comments that the builder turns into directives.
pub fn limit_registers<const COUNT: u32>() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: they are comments.
    unsafe {
        core::arch::asm!(
            "// directive: .maxnreg {}",
            "// directive: .pragma \"nounroll\";",
            const COUNT,
            options(nomem, nostack),
        );
    }
}

/// The place in `TARGETS` of the architecture that this is being compiled for.
#[cfg(target_arch = "nvptx64")]
pub const TARGET: usize = cfg!(target_feature = "sm_90") as usize;

/// Keeps the branch that calls this a branch. The compiler might otherwise have every thread
/// compute both arms, which for one that is rarely taken costs more.
pub fn rarely() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it is a comment.
    unsafe {
        core::arch::asm!("// rarely", options(nomem, nostack));
    }
}

/// The same value, but the compiler will not move what is computed from it out of a loop.
pub fn unhoisted(value: u32) -> u32 {
    either!(
        gpu: {
            let result;
            // SAFETY: it copies a register.
            unsafe {
                core::arch::asm!(
                    "mov.u32 {}, {};", lateout(reg32) result, in(reg32) value,
                    options(nomem, nostack),
                );
            }
            result
        },
        host: value,
    )
}

/// The same address, but the compiler will not rearrange the sum that made it. Constants that are
/// added afterwards then go into the instructions that use it.
pub fn settled(address: u64) -> u64 {
    either!(gpu: compute!("mov.u64 {}, {};" -> reg64, reg64 address), host: address)
}
