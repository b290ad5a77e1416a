//! The GPU back end.
//!
//! Shuffles and barriers go through LLVM's intrinsics, because LLVM must know that they are
//! convergent, and it does not assume that of an `asm!` block.

/// Wraps an instruction that only computes: it touches no memory and is safe with any operands.
macro_rules! compute {
    ($instruction:literal -> $class:ident $(, $operand_class:ident $operand:expr)*) => {{
        let result;
        // SAFETY: the instruction reads its operands and writes its result, nothing else.
        unsafe {
            core::arch::asm!(
                $instruction, lateout($class) result, $(in($operand_class) $operand,)*
                options(pure, nomem, nostack),
            );
        }
        result
    }};
}

pub mod cluster;
pub mod convert;
pub mod copy;
pub mod global;
pub mod shared;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: a trap ends the kernel with an error.
    unsafe { core::arch::nvptx::trap() }
}

/// Rust has no attribute for this, so it leaves a comment that the build turns into a directive.
/// A limit between 64 and 128 only leaves room for a dependent launch, so sm_80 gets 128.
/// 65 means 64 on sm_90, for an entry that needs more on sm_80 alone.
pub fn limit_registers<const COUNT: u32>() {
    const fn for_target(count: u32) -> u32 {
        match count {
            65..128 if !cfg!(target_feature = "sm_90") => 128,
            65 => 64,
            _ => count,
        }
    }
    // SAFETY: it is a comment.
    unsafe { core::arch::asm!("// .maxnreg {}", const for_target(COUNT), options(nomem, nostack)) }
}

/// The same value, but the compiler will not move what is computed from it out of a loop.
pub fn unhoisted(value: u32) -> u32 {
    let result;
    // SAFETY: it copies a register.
    unsafe {
        core::arch::asm!("mov.u32 {}, {};", lateout(reg32) result, in(reg32) value, options(nomem, nostack))
    }
    result
}

/// The same address, but the compiler will not rearrange the sum that made it. Constants that are
/// added afterwards then go into the instructions that use it.
pub fn settled(address: u64) -> u64 {
    compute!("mov.u64 {}, {};" -> reg64, reg64 address)
}

/// Where a thread is, and the barrier of its block.
pub mod thread {
    use core::arch::nvptx;

    macro_rules! special_registers {
        ($($name:ident = $intrinsic:ident;)*) => {$(
            pub fn $name() -> u32 {
                // SAFETY: it reads a special register.
                unsafe { nvptx::$intrinsic() }
            }
        )*};
    }

    special_registers! {
        thread_idx_x = _thread_idx_x;
        thread_idx_y = _thread_idx_y;
        block_dim_x = _block_dim_x;
        block_dim_y = _block_dim_y;
        block_idx_x = _block_idx_x;
        grid_dim_x = _grid_dim_x;
    }

    /// Lets the compiler use a constant in place of [`block_dim_x`].
    ///
    /// # Safety
    /// It is the block's width.
    pub unsafe fn assume_block_dim_x(threads: u32) {
        // SAFETY: the caller vouches for it.
        unsafe { core::hint::assert_unchecked(block_dim_x() == threads) }
    }

    /// Waits for every thread of the block, and makes their writes visible to each other.
    pub fn sync_threads() {
        // SAFETY: a barrier touches no memory. The simulator reports one that a thread misses.
        unsafe { nvptx::_syncthreads() }
    }
}

/// Exchanges between the 32 threads of a warp, all of which must take part.
pub mod warp {
    unsafe extern "C" {
        #[link_name = "llvm.nvvm.shfl.sync.bfly.f32"]
        safe fn butterfly(members: u32, value: f32, lane_mask: u32, last_lane: u32) -> f32;
    }

    pub fn lane_id() -> u32 {
        compute!("mov.u32 {}, %laneid;" -> reg32)
    }

    /// The `value` of lane `lane_id() ^ lane_mask`.
    pub fn shuffle_xor(value: f32, lane_mask: u32) -> f32 {
        butterfly(u32::MAX, value, lane_mask, 31)
    }
}

/// Dependent launch, where a kernel starts before the one ahead of it in the stream has ended.
/// Both functions do nothing in an ordinary launch, or before sm_90.
pub mod grid {
    /// Lets the next kernel start, once every block has called this or ended.
    pub fn launch_dependents() {
        #[cfg(target_feature = "sm_90")]
        // SAFETY: it is a hint to the scheduler.
        unsafe {
            core::arch::asm!("griddepcontrol.launch_dependents;", options(nostack));
        }
    }

    /// Waits until the kernels ahead have ended. Global memory is off limits until then.
    pub fn wait_for_producers() {
        #[cfg(target_feature = "sm_90")]
        // SAFETY: it only waits.
        unsafe {
            core::arch::asm!("griddepcontrol.wait;", options(nostack));
        }
    }
}

/// The arithmetic that `core` lacks. The approximations are within two units in the last place.
pub mod math {
    /// `a * b + c`, rounded once. Rust never fuses the two by itself.
    pub fn fma(a: f32, b: f32, c: f32) -> f32 {
        compute!("fma.rn.f32 {}, {}, {}, {};" -> reg32, reg32 a, reg32 b, reg32 c)
    }

    pub fn rsqrt(value: f32) -> f32 {
        compute!("rsqrt.approx.f32 {}, {};" -> reg32, reg32 value)
    }

    /// Results below the smallest normal number become 0.
    pub fn exp2(value: f32) -> f32 {
        compute!("ex2.approx.ftz.f32 {}, {};" -> reg32, reg32 value)
    }

    /// Near 1, the error is absolute: up to 2^-22.
    pub fn log2(value: f32) -> f32 {
        compute!("lg2.approx.f32 {}, {};" -> reg32, reg32 value)
    }

    pub fn reciprocal(value: f32) -> f32 {
        compute!("rcp.approx.ftz.f32 {}, {};" -> reg32, reg32 value)
    }
}
