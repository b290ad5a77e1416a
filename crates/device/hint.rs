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

/// CUDA's `__launch_bounds__`: a block of this entry has at most `THREADS`, and the assembler should
/// leave room for `BLOCKS` of them on a multiprocessor. Use this or [`limit_registers`], not both.
pub fn launch_bounds<const THREADS: u32, const BLOCKS: u32>() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: they are comments.
    unsafe {
        core::arch::asm!(
            "// directive: .maxntid {}",
            "// directive: .minnctapersm {}",
            const THREADS,
            const BLOCKS,
            options(nomem, nostack),
        );
    }
}

/// Starts this entry's shared memory at a multiple of `BYTES`, a power of two, in place of 128.
pub fn align_shared<const BYTES: u32>() {
    const { assert!(BYTES.is_power_of_two() && BYTES <= 1024) }
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it is a comment.
    unsafe {
        core::arch::asm!("// shared alignment: {}", const BYTES, options(nomem, nostack));
    }
}

/// Says that this entry is for sm_90a, which is Hopper alone. The builder leaves it out of the sm_80
/// build. The instructions that need this say so themselves.
pub fn needs_hopper() {
    #[cfg(target_arch = "nvptx64")]
    // SAFETY: it is a comment.
    unsafe {
        core::arch::asm!("// needs: sm_90a", options(nomem, nostack));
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
