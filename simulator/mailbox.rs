//! A mailbox: its count of bytes and rounds, and what its packets prove about their senders.
//!
//! A send may overwrite a packet only when every warp that read it is known to be done. A sender
//! learns that from the packets that it has received: each proves that its warp has finished what
//! came before its last shuffle, and that its block has finished what came before its last barrier.

use crate::cluster::MAX_BLOCKS;
use crate::fault::{Checked, violation};
use gpu_kernels::device::Packet;

/// For each warp of a block, a stage: a time of that block at which the warp's lanes met.
pub type Progress = [u32; 32];

pub fn advance(progress: &mut Progress, to: &Progress) {
    for (stage, &to) in progress.iter_mut().zip(to) {
        *stage = to.max(*stage);
    }
}

/// One round of one of a block's mailboxes.
#[derive(Clone, Copy)]
pub struct Round {
    pub mailbox: usize,
    pub number: u32,
}

/// Who initialised a mailbox and when, which decides who may use it.
#[derive(Clone, Copy)]
pub struct Origin {
    pub thread: usize,
    pub epoch: u32,
    /// How often that thread had arrived at the cluster's barrier.
    pub arrivals: u32,
}

pub struct Mailbox {
    pub address: u32,
    pub origin: Origin,
    rounds_ended: u32,
    expected_bytes: Option<u32>,
    arrived_bytes: u32,
    /// The rounds that each thread has received, and that a barrier has shown to all of them.
    seen_by: Vec<u32>,
    seen_by_all: u32,
    /// What the packets so far prove about each block of the cluster.
    proof: [Progress; MAX_BLOCKS],
    /// `proof` as it stood at the ends of the last two rounds, by the parity of `rounds_ended`.
    proof_at_end: [[Progress; MAX_BLOCKS]; 2],
}

impl Mailbox {
    pub fn new(address: u32, origin: Origin, threads: usize) -> Self {
        Self {
            address,
            origin,
            rounds_ended: 0,
            expected_bytes: None,
            arrived_bytes: 0,
            seen_by: vec![0; threads],
            seen_by_all: 0,
            proof: Default::default(),
            proof_at_end: Default::default(),
        }
    }

    pub fn rounds_ended(&self) -> u32 {
        self.rounds_ended
    }

    pub fn rounds_seen_by(&self, thread: usize) -> u32 {
        self.seen_by[thread].max(self.seen_by_all)
    }

    /// As on a GPU, this asks only whether the current round has the other parity.
    pub fn has_ended(&self, parity: u32) -> bool {
        self.rounds_ended % 2 != parity % 2
    }

    pub fn expect(&mut self, bytes: u32) -> Checked {
        if self.expected_bytes.replace(bytes).is_some() {
            violation!(Mailbox, "expects twice in one round of {self}");
        }
        self.end_round_if_full()
    }

    /// Counts a packet from the block `rank`, whose warps have reached `progress`.
    pub fn count_packet(&mut self, rank: usize, progress: &Progress) -> Checked {
        advance(&mut self.proof[rank], progress);
        self.arrived_bytes += size_of::<Packet>() as u32;
        self.end_round_if_full()
    }

    pub fn receive(&mut self, thread: usize) {
        self.seen_by[thread] = self.rounds_ended;
    }

    /// After a barrier, every thread knows what any of them had received.
    pub fn pass_barrier(&mut self) {
        self.seen_by_all = self.most_rounds_seen();
    }

    /// What the rounds that `thread` has received prove about the block `rank`.
    pub fn proof_for(&self, thread: usize, rank: usize) -> Option<&Progress> {
        let seen = self.rounds_seen_by(thread);
        (self.rounds_ended - seen < 2).then(|| &self.proof_at_end[seen as usize % 2][rank])
    }

    /// A packet that no thread has waited for might arrive after its block has exited.
    pub fn check_drained(&self) -> Checked {
        if self.arrived_bytes > 0 || self.most_rounds_seen() < self.rounds_ended {
            violation!(
                Mailbox,
                "is the last of its block to exit, with packets not received in {self}"
            );
        }
        Ok(())
    }

    fn most_rounds_seen(&self) -> u32 {
        self.seen_by.iter().copied().max().unwrap_or(0)
    }

    fn end_round_if_full(&mut self) -> Checked {
        match self.expected_bytes {
            Some(expected) if self.arrived_bytes > expected => {
                violation!(Mailbox, "finds more bytes than expected in {self}")
            }
            Some(expected) if self.arrived_bytes == expected => {
                (self.expected_bytes, self.arrived_bytes) = (None, 0);
                self.rounds_ended += 1;
                self.proof_at_end[self.rounds_ended as usize % 2] = self.proof;
            }
            _ => {}
        }
        Ok(())
    }
}

impl std::fmt::Display for Mailbox {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the mailbox at shared address {:#x} ", self.address)?;
        let (round, arrived) = (self.rounds_ended, self.arrived_bytes);
        match self.expected_bytes {
            Some(expected) => write!(f, "(round {round}: {arrived} of {expected} bytes)"),
            None => write!(f, "(round {round}: {arrived} bytes, and no `expect`)"),
        }
    }
}
