//! An mbarrier: its count of bytes and phases, and what its packets prove about their senders.
//!
//! A send may overwrite a packet only when every warp that read it is known to be done. A sender
//! learns that from the packets that it has received: each proves that its warp has finished what
//! came before its last shuffle, and that its block has finished what came before its last barrier.

use crate::cluster::MAX_BLOCKS;
use crate::fault::{Checked, violation};
use rowfuse_device::Packet;

/// For each warp of a block, a stage: a time of that block at which the warp's lanes met.
pub type Progress = [u32; 32];

pub fn advance(progress: &mut Progress, to: &Progress) {
    for (stage, &to) in progress.iter_mut().zip(to) {
        *stage = to.max(*stage);
    }
}

/// One phase of one of a block's mbarriers.
#[derive(Clone, Copy)]
pub struct Phase {
    pub mbarrier: usize,
    pub number: u32,
}

/// Who initialised an mbarrier and when, which decides who may use it.
#[derive(Clone, Copy)]
pub struct Origin {
    pub thread: usize,
    pub epoch: u32,
    /// How often that thread had arrived at the cluster's barrier.
    pub arrivals: u32,
}

pub struct Mbarrier {
    pub address: u32,
    pub origin: Origin,
    phases_ended: u32,
    expected_bytes: Option<u32>,
    arrived_bytes: u32,
    /// The phases that each thread has received, and that a barrier has shown to all of them.
    seen_by: Vec<u32>,
    seen_by_all: u32,
    /// What the packets so far prove about each block of the cluster.
    proof: [Progress; MAX_BLOCKS],
    /// `proof` as it stood at the ends of the last two phases, by the parity of `phases_ended`.
    proof_at_end: [[Progress; MAX_BLOCKS]; 2],
}

impl Mbarrier {
    pub fn new(address: u32, origin: Origin, threads: usize) -> Self {
        Self {
            address,
            origin,
            phases_ended: 0,
            expected_bytes: None,
            arrived_bytes: 0,
            seen_by: vec![0; threads],
            seen_by_all: 0,
            proof: Default::default(),
            proof_at_end: Default::default(),
        }
    }

    pub fn phases_ended(&self) -> u32 {
        self.phases_ended
    }

    pub fn phases_seen_by(&self, thread: usize) -> u32 {
        self.seen_by[thread].max(self.seen_by_all)
    }

    /// As on a GPU, this asks only whether the current phase has the other parity.
    pub fn has_ended(&self, parity: u32) -> bool {
        self.phases_ended % 2 != parity % 2
    }

    pub fn expect(&mut self, bytes: u32) -> Checked {
        if self.expected_bytes.replace(bytes).is_some() {
            violation!(Mbarrier, "expects twice in one phase of {self}");
        }
        self.end_phase_if_full()
    }

    /// Counts a packet from the block `rank`, whose warps have reached `progress`.
    pub fn count_packet(&mut self, rank: usize, progress: &Progress) -> Checked {
        advance(&mut self.proof[rank], progress);
        self.arrived_bytes += size_of::<Packet>() as u32;
        self.end_phase_if_full()
    }

    pub fn receive(&mut self, thread: usize) {
        self.seen_by[thread] = self.phases_ended;
    }

    /// After a barrier, every thread knows what any of them had received.
    pub fn pass_barrier(&mut self) {
        self.seen_by_all = self.most_phases_seen();
    }

    /// What the phases that `thread` has received prove about the block `rank`.
    pub fn proof_for(&self, thread: usize, rank: usize) -> Option<&Progress> {
        let seen = self.phases_seen_by(thread);
        (self.phases_ended - seen < 2).then(|| &self.proof_at_end[seen as usize % 2][rank])
    }

    /// A packet that no thread has waited for might arrive after its block has exited.
    pub fn check_drained(&self) -> Checked {
        if self.arrived_bytes > 0 || self.most_phases_seen() < self.phases_ended {
            violation!(
                Mbarrier,
                "is the last of its block to exit, with packets not received in {self}"
            );
        }
        Ok(())
    }

    fn most_phases_seen(&self) -> u32 {
        self.seen_by.iter().copied().max().unwrap_or(0)
    }

    fn end_phase_if_full(&mut self) -> Checked {
        match self.expected_bytes {
            Some(expected) if self.arrived_bytes > expected => {
                violation!(Mbarrier, "finds more bytes than expected in {self}")
            }
            Some(expected) if self.arrived_bytes == expected => {
                (self.expected_bytes, self.arrived_bytes) = (None, 0);
                self.phases_ended += 1;
                self.proof_at_end[self.phases_ended as usize % 2] = self.proof;
            }
            _ => {}
        }
        Ok(())
    }
}

impl std::fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the mbarrier at shared address {:#x} ", self.address)?;
        let (phase, arrived) = (self.phases_ended, self.arrived_bytes);
        match self.expected_bytes {
            Some(expected) => write!(f, "(phase {phase}: {arrived} of {expected} bytes)"),
            None => write!(f, "(phase {phase}: {arrived} bytes, and no `expect`)"),
        }
    }
}
