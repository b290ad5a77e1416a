//! Shuffles and votes among the 32 threads of a warp, all of which must take part.
//!
//! A shuffle moves any type of four bytes. A lane that names one outside the warp gets its own value.
//!
//! ```
//! use rowfuse_device::{SliceMut, kernel, warp};
//! # use rowfuse_runtime::*;
//!
//! kernel! {
//!     fn sum_lanes(out: SliceMut<u32>) {
//!         let mut sum = warp::lane_id();
//!         for distance in [16, 8, 4, 2, 1] {
//!             sum += warp::warp_shuffle_down(sum, distance);
//!         }
//!         let odd_lanes = warp::warp_vote_ballot(warp::lane_id() % 2 == 1);
//!         if warp::lane_id() == 0 {
//!             out.set(0, sum);
//!             out.set(1, odd_lanes);
//!         }
//!     }
//! }
//!
//! let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
//! let mut out = Buffer::zeros(&stream, 2)?;
//! stream.launch(&sum_lanes, Grid::new(1, 32), (&mut out,))?;
//! assert_eq!(out.to_vec(&stream)?, [496, 0xAAAA_AAAA]);
//! # Ok::<(), Error>(())
//! ```

#[cfg(not(target_arch = "nvptx64"))]
use crate::{WARP_SIZE, machine::machine};
use bytemuck::{Pod, must_cast};

// LLVM must know that these are convergent, and it does not assume that of an `asm!` block.
#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.shfl.sync.bfly.f32"]
    safe fn butterfly(members: u32, value: f32, lane_mask: u32, last_lane: u32) -> f32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.f32"]
    safe fn indexed(members: u32, value: f32, lane: u32, last_lane: u32) -> f32;
    #[link_name = "llvm.nvvm.shfl.sync.up.f32"]
    safe fn up(members: u32, value: f32, distance: u32, first_lane: u32) -> f32;
    #[link_name = "llvm.nvvm.shfl.sync.down.f32"]
    safe fn down(members: u32, value: f32, distance: u32, last_lane: u32) -> f32;
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    safe fn ballot(members: u32, predicate: bool) -> u32;
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    safe fn barrier(members: u32);
}

/// This thread's place in its warp.
pub fn lane_id() -> u32 {
    either!(gpu: compute!("mov.u32 {}, %laneid;" -> reg32), host: machine().position().lane)
}

/// Waits for every lane of the warp, and makes their writes visible to each other.
pub fn sync_warp() {
    either!(gpu: barrier(u32::MAX), host: machine().sync_warp())
}

/// Whether this is the one lane that the warp picks. The assembler then knows that the branch has a
/// single thread, and uses the warp's uniform registers there. It needs sm_90.
pub fn elect() -> bool {
    either!(
        // SAFETY: it only computes.
        gpu: unsafe {
            let is_elected: u32;
            core::arch::asm!(
                "// needs: sm_90",
                "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 {}, 1, 0, p; }}",
                out(reg32) is_elected,
            );
            is_elected != 0
        },
        host: lane_id() == 0,
    )
}

/// The `value` of lane `lane_id() ^ lane_mask`.
pub fn warp_shuffle_xor<T: Pod>(value: T, lane_mask: u32) -> T {
    either!(
        gpu: must_cast(butterfly(u32::MAX, must_cast(value), lane_mask, 31)),
        host: take_from(value, Some(lane_id() ^ (lane_mask % WARP_SIZE))),
    )
}

/// The `value` of lane `lane % 32`.
pub fn warp_shuffle_idx<T: Pod>(value: T, lane: u32) -> T {
    either!(
        gpu: must_cast(indexed(u32::MAX, must_cast(value), lane, 31)),
        host: take_from(value, Some(lane % WARP_SIZE)),
    )
}

/// The `value` of the lane that is `distance % 32` below this one.
pub fn warp_shuffle_up<T: Pod>(value: T, distance: u32) -> T {
    either!(
        gpu: must_cast(up(u32::MAX, must_cast(value), distance, 0)),
        host: take_from(value, lane_id().checked_sub(distance % WARP_SIZE)),
    )
}

/// The `value` of the lane that is `distance % 32` above this one.
pub fn warp_shuffle_down<T: Pod>(value: T, distance: u32) -> T {
    either!(
        gpu: must_cast(down(u32::MAX, must_cast(value), distance, 31)),
        host: take_from(value, Some(lane_id() + distance % WARP_SIZE)),
    )
}

/// Bit `i` is the predicate of lane `i`.
pub fn warp_vote_ballot(predicate: bool) -> u32 {
    either!(gpu: ballot(u32::MAX, predicate), host: machine().ballot(predicate))
}

/// Whether the predicate holds in some lane.
pub fn warp_vote_any(predicate: bool) -> bool {
    warp_vote_ballot(predicate) != 0
}

/// Whether it holds in every lane.
pub fn warp_vote_all(predicate: bool) -> bool {
    !warp_vote_any(!predicate)
}

#[cfg(not(target_arch = "nvptx64"))]
fn take_from<T: Pod>(value: T, lane: Option<u32>) -> T {
    let lane = lane.filter(|lane| *lane < WARP_SIZE);
    must_cast(machine().shuffle(must_cast(value), lane.unwrap_or_else(lane_id)))
}
