//! Clusters: blocks that run at the same time, and can write each other's shared memory.
//!
//! An `mbarrier` is 8 bytes of shared memory that count the bytes sent to a block. A phase ends when
//! its owner has called [`expect`] and that many bytes have arrived.
//!
//! Before sm_90 every block is a cluster of one. A kernel for those GPUs must call nothing here but
//! [`rank`], [`size`] and [`index`], unless [`SUPPORTED`] is true.
//!
//! # Safety
//! For every unsafe function here: `mbarrier` is 8-byte aligned shared memory that serves nothing
//! else, and [`init_mbarrier`], [`arrive`] and [`wait`] came before any other use of it.
#![allow(clippy::missing_safety_doc)]

#[cfg(not(target_arch = "nvptx64"))]
use crate::machine::machine;
use crate::{Packet, thread};
#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

/// Whether the architecture has clusters.
pub const SUPPORTED: bool = cfg!(any(target_feature = "sm_90", not(target_arch = "nvptx64")));

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cluster.arrive.relaxed"]
    safe fn barrier_arrive();
    #[link_name = "llvm.nvvm.barrier.cluster.wait"]
    safe fn barrier_wait();
}

/// This block's place in its cluster.
pub fn rank() -> u32 {
    match SUPPORTED {
        true => either!(
            gpu: compute!("mov.u32 {}, %cluster_ctarank;" -> reg32),
            host: thread::block_idx_x() % machine().position().cluster_size,
        ),
        false => 0,
    }
}

/// The number of blocks in a cluster.
pub fn size() -> u32 {
    match SUPPORTED {
        true => either!(
            gpu: compute!("mov.u32 {}, %cluster_nctarank;" -> reg32),
            host: machine().position().cluster_size,
        ),
        false => 1,
    }
}

/// This cluster's place along the grid's x.
pub fn index() -> u32 {
    match SUPPORTED {
        true => either!(
            gpu: compute!("mov.u32 {}, %clusterid.x;" -> reg32),
            host: thread::block_idx_x() / machine().position().cluster_size,
        ),
        false => thread::block_idx_x(),
    }
}

/// The first half of a barrier over every thread of the cluster. It publishes new mbarriers, but
/// not ordinary writes, which spares it a wait for global memory.
pub fn arrive() {
    either!(gpu: barrier_arrive(), host: machine().cluster_arrive())
}

/// The second half of the barrier.
pub fn wait() {
    either!(gpu: barrier_wait(), host: machine().cluster_wait())
}

/// One thread of the owning block calls this, once.
pub unsafe fn init_mbarrier(mbarrier: u32) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!("mbarrier.init.shared.b64 [{}], 1;", in(reg32) mbarrier);
            asm!("fence.mbarrier_init.release.cluster;");
        },
        host: machine().init_mbarrier(mbarrier),
    )
}

/// Says how many bytes this phase brings. One thread of the owning block calls it, each phase.
pub unsafe fn expect(mbarrier: u32, bytes: u32) {
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
                in(reg32) mbarrier, in(reg32) bytes,
            )
        },
        host: machine().expect(mbarrier, bytes),
    )
}

/// Writes a packet to `slot` in the block `rank`, and counts its 16 bytes in that block's mbarrier.
/// That block must still be running, and must not be reading the slot.
pub unsafe fn send(rank: u32, mbarrier: u32, slot: u32, [a, b, c, d]: Packet) {
    #[cfg(target_arch = "nvptx64")]
    let remote = |local: u32| -> u32 {
        compute!("mapa.shared::cluster.u32 {}, {}, {};" -> reg32, reg32 local, reg32 rank)
    };
    either!(
        // SAFETY: see the module.
        gpu: unsafe {
            asm!(
                "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{}], {{{}, {}, {}, {}}}, [{}];",
                in(reg32) remote(slot), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                in(reg32) remote(mbarrier),
            )
        },
        host: machine().send(rank, mbarrier, slot, [a, b, c, d]),
    )
}

/// Waits for the end of a phase, after which its packets can be read. `parity` is 0 for an
/// mbarrier's first phase, and alternates.
pub unsafe fn receive(mbarrier: u32, parity: u32) {
    either!(
        // SAFETY: see the module. The result is a predicate, which Rust has no register class for.
        gpu: unsafe {
            let mut ended = 0u32;
            while ended == 0 {
                asm!(
                    "{{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
                    out(reg32) ended, in(reg32) mbarrier, in(reg32) parity,
                );
            }
        },
        host: machine().receive(mbarrier, parity),
    )
}
