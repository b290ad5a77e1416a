//! Clusters: blocks that run at the same time and can write each other's shared memory.
//!
//! A *mailbox* is an `mbarrier`: 8 bytes of shared memory that count the bytes sent to a block.
//! A round ends when its owner has called [`expect`] and that many bytes have arrived.
//!
//! Before sm_90 every block is a cluster of one, and kernels never reach the mailbox functions.
//!
//! # Safety
//! For every unsafe function here: `mailbox` is 8-byte aligned shared memory that serves nothing
//! else, and [`init_mailbox`], [`arrive`] and [`wait`] came before any other use of it.
#![allow(clippy::missing_safety_doc)]

use crate::device::{Packet, thread};
use core::arch::asm;

pub const SUPPORTED: bool = cfg!(target_feature = "sm_90");

unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cluster.arrive.relaxed"]
    safe fn barrier_arrive();
    #[link_name = "llvm.nvvm.barrier.cluster.wait"]
    safe fn barrier_wait();
}

/// This block's place in its cluster.
pub fn rank() -> u32 {
    match SUPPORTED {
        true => compute!("mov.u32 {}, %cluster_ctarank;" -> reg32),
        false => 0,
    }
}

/// This cluster's place in the grid.
pub fn index() -> u32 {
    match SUPPORTED {
        true => compute!("mov.u32 {}, %clusterid.x;" -> reg32),
        false => thread::block_idx_x(),
    }
}

/// The first half of a barrier over every thread of the cluster. It publishes new mailboxes, but
/// not ordinary writes, which spares it a wait for device memory.
pub fn arrive() {
    barrier_arrive();
}

/// The second half of the barrier.
pub fn wait() {
    barrier_wait();
}

pub unsafe fn init_mailbox(mailbox: u32) {
    // SAFETY: see the module.
    unsafe {
        asm!("mbarrier.init.shared.b64 [{}], 1;", in(reg32) mailbox);
        asm!("fence.mbarrier_init.release.cluster;");
    }
}

/// Says how many bytes this round brings. One thread of the owning block calls it, each round.
pub unsafe fn expect(mailbox: u32, bytes: u32) {
    // SAFETY: see the module.
    unsafe {
        asm!(
            "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
            in(reg32) mailbox, in(reg32) bytes,
        );
    }
}

/// Writes a packet to `slot` in the block `rank`, and counts its 16 bytes in that block's mailbox.
/// That block must still be running, and must not be reading the slot.
pub unsafe fn send(rank: u32, mailbox: u32, slot: u32, [a, b, c, d]: Packet) {
    let remote = |local: u32| -> u32 {
        compute!("mapa.shared::cluster.u32 {}, {}, {};" -> reg32, reg32 local, reg32 rank)
    };
    // SAFETY: see the module.
    unsafe {
        asm!(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{}], {{{}, {}, {}, {}}}, [{}];",
            in(reg32) remote(slot), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            in(reg32) remote(mailbox),
        );
    }
}

/// Waits for the end of a round, after which its packets can be read. `parity` is 0 for a
/// mailbox's first round, and alternates.
pub unsafe fn receive(mailbox: u32, parity: u32) {
    let mut ended = 0u32;
    while ended == 0 {
        // SAFETY: see the module. The result is a predicate, which Rust has no register class for.
        unsafe {
            asm!(
                "{{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
                out(reg32) ended, in(reg32) mailbox, in(reg32) parity,
            );
        }
    }
}
