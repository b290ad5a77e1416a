//! Where a thread is in its launch, and the barrier of its block.

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
#[cfg(target_arch = "nvptx64")]
use core::arch::nvptx;

macro_rules! special_registers {
    ($($name:ident = $intrinsic:ident or $field:ident.$axis:ident, $cuda:literal;)*) => {$(
        #[doc = concat!("CUDA's `", $cuda, ".", stringify!($axis), "`.")]
        pub fn $name() -> u32 {
            // SAFETY: it reads a special register.
            either!(gpu: unsafe { nvptx::$intrinsic() }, host: machine().position().$field.$axis)
        }
    )*};
}

special_registers! {
    thread_idx_x = _thread_idx_x or thread.x, "threadIdx";
    thread_idx_y = _thread_idx_y or thread.y, "threadIdx";
    thread_idx_z = _thread_idx_z or thread.z, "threadIdx";
    block_dim_x = _block_dim_x or threads.x, "blockDim";
    block_dim_y = _block_dim_y or threads.y, "blockDim";
    block_dim_z = _block_dim_z or threads.z, "blockDim";
    block_idx_x = _block_idx_x or block.x, "blockIdx";
    block_idx_y = _block_idx_y or block.y, "blockIdx";
    block_idx_z = _block_idx_z or block.z, "blockIdx";
    grid_dim_x = _grid_dim_x or blocks.x, "gridDim";
    grid_dim_y = _grid_dim_y or blocks.y, "gridDim";
    grid_dim_z = _grid_dim_z or blocks.z, "gridDim";
}

/// This thread's place along the grid's x, which may have more than 2^32 threads.
pub fn index_1d() -> usize {
    block_idx_x() as usize * block_dim_x() as usize + thread_idx_x() as usize
}

/// Its place along x and y.
pub fn index_2d() -> [usize; 2] {
    let y = block_idx_y() * block_dim_y() + thread_idx_y();
    [index_1d(), y as usize]
}

/// Its place along x, y and z.
pub fn index_3d() -> [usize; 3] {
    let ([x, y], z) = (index_2d(), block_idx_z() * block_dim_z() + thread_idx_z());
    [x, y, z as usize]
}

/// Lets the compiler use a constant in place of [`block_dim_x`].
///
/// # Safety
/// It is the block's width.
pub unsafe fn assume_block_dim_x(threads: u32) {
    either!(
        // SAFETY: the caller vouches for it.
        gpu: unsafe { core::hint::assert_unchecked(block_dim_x() == threads) },
        host: assert_eq!(block_dim_x(), threads),
    )
}

/// Waits for every thread of the block, and makes their writes visible to each other.
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
pub fn sync_threads() {
    blame_caller!();
    // SAFETY: a barrier touches no memory. The simulator reports one that a thread misses.
    either!(gpu: unsafe { nvptx::_syncthreads() }, host: machine().sync_threads())
}

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.count"]
    safe fn barrier_sync(name: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.arrive.aligned.count"]
    safe fn barrier_arrive(name: u32, threads: u32);
}

/// As [`sync_threads`] for some whole warps: waits until `threads` have come to the barrier `NAME`,
/// which is from 1 to 15.
pub fn sync_named<const NAME: u32>(threads: u32) {
    const { assert!(matches!(NAME, 1..=15)) }
    either!(
        gpu: barrier_sync(NAME, threads),
        host: machine().pipelines().named_barrier(NAME, threads, true),
    )
}

/// Counts towards that barrier, and does not wait.
pub fn arrive_named<const NAME: u32>(threads: u32) {
    const { assert!(matches!(NAME, 1..=15)) }
    either!(
        gpu: barrier_arrive(NAME, threads),
        host: machine().pipelines().named_barrier(NAME, threads, false),
    )
}
