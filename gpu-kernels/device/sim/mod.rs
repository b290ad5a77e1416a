//! The host back end, which passes everything but arithmetic to a [`Machine`]. The `ptx` back end
//! documents each function, and what makes the unsafe ones safe to call.
#![allow(clippy::missing_safety_doc)]

mod machine;

use machine::machine;
pub use machine::{Machine, Position, with_machine};

pub fn unhoisted(value: u32) -> u32 {
    value
}

pub fn settled(address: u64) -> u64 {
    address
}

pub mod thread {
    use super::machine;

    pub fn thread_idx_x() -> u32 {
        machine().position().thread[0]
    }

    pub fn thread_idx_y() -> u32 {
        machine().position().thread[1]
    }

    pub fn block_dim_x() -> u32 {
        machine().position().block_dim[0]
    }

    pub fn block_dim_y() -> u32 {
        machine().position().block_dim[1]
    }

    pub fn block_idx_x() -> u32 {
        machine().position().block
    }

    pub fn grid_dim_x() -> u32 {
        machine().position().blocks
    }

    pub unsafe fn assume_block_dim_x(threads: u32) {
        assert_eq!(block_dim_x(), threads);
    }

    pub fn sync_threads() {
        machine().sync_threads();
    }
}

pub mod warp {
    use super::machine;
    use crate::device::WARP_SIZE;

    pub fn lane_id() -> u32 {
        let at = machine().position();
        (at.thread[1] * at.block_dim[0] + at.thread[0]) % WARP_SIZE
    }

    pub fn shuffle_xor(value: f32, lane_mask: u32) -> f32 {
        machine().shuffle_xor(value, lane_mask)
    }
}

pub mod grid {
    pub fn launch_dependents() {}

    pub fn wait_for_producers() {
        super::machine().wait_for_producers();
    }
}

pub mod math {
    pub fn fma(a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    pub fn rsqrt(value: f32) -> f32 {
        f64::from(value).sqrt().recip() as f32
    }

    pub fn exp2(value: f32) -> f32 {
        flush_to_zero(value.exp2())
    }

    pub fn log2(value: f32) -> f32 {
        value.log2()
    }

    pub fn reciprocal(value: f32) -> f32 {
        flush_to_zero(flush_to_zero(value).recip())
    }

    fn flush_to_zero(value: f32) -> f32 {
        if value.is_subnormal() {
            0.0 * value
        } else {
            value
        }
    }
}

pub mod convert {
    pub use crate::device::soft_fp8::{e4m3_pair, e5m2_pair};
    use half::{bf16, f16};

    pub fn f16_to_f32(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    pub fn f16_pair(low: f32, high: f32) -> u32 {
        join([low, high].map(|value| f16::from_f32(value).to_bits()))
    }

    pub fn bf16_pair(low: f32, high: f32) -> u32 {
        join([low, high].map(|value| bf16::from_f32(value).to_bits()))
    }

    pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
        let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift) as usize & 7]))
    }

    fn join([low, high]: [u16; 2]) -> u32 {
        u32::from(high) << 16 | u32::from(low)
    }
}

pub mod global {
    use super::machine;
    use crate::device::Packet;

    pub unsafe fn load<const BYTES: usize>(address: u64) -> Packet {
        let mut bytes = [[0; 4]; 4];
        machine().load_global(address, &mut bytes.as_flattened_mut()[..BYTES]);
        bytes.map(u32::from_le_bytes)
    }

    pub unsafe fn store<const BYTES: usize>(address: u64, packet: Packet) {
        machine().store_global(
            address,
            &packet.map(u32::to_le_bytes).as_flattened()[..BYTES],
        );
    }

    pub unsafe fn atomic_max(address: u64, value: i32) {
        machine().atomic_max(address, value);
    }

    pub fn prefetch(_address: u64) {}
}

pub mod shared {
    use super::machine;
    use crate::device::Packet;

    pub fn base() -> u32 {
        0
    }

    pub unsafe fn load(address: u32) -> Packet {
        let mut packet = [0; 4];
        machine().load_shared(address, &mut packet);
        packet
    }

    pub unsafe fn store(address: u32, packet: Packet) {
        machine().store_shared(address, &packet);
    }

    pub unsafe fn load_word(address: u32) -> u32 {
        let mut word = [0];
        machine().load_shared(address, &mut word);
        word[0]
    }

    pub unsafe fn store_word(address: u32, word: u32) {
        machine().store_shared(address, &[word]);
    }
}

pub mod copy {
    use super::machine;

    pub unsafe fn start(slot: u32, source: u64, wanted: bool, _: crate::device::Route) {
        // The machine reports a misaligned source, which is a fault even if it is not wanted.
        let is_checked = wanted || !source.is_multiple_of(16);
        machine().start_copy(slot, 4, is_checked.then_some(source));
    }

    pub unsafe fn start_word(word: u32, source: u64, wanted: bool) {
        machine().start_copy(word, 1, wanted.then_some(source));
    }

    pub fn commit() {
        machine().commit_copies();
    }

    pub fn wait(pending: u32) {
        machine().wait_for_copies(pending);
    }
}

pub mod cluster {
    use super::machine;
    use crate::device::Packet;

    pub const SUPPORTED: bool = true;

    pub fn rank() -> u32 {
        let at = machine().position();
        at.block % at.cluster_size
    }

    pub fn index() -> u32 {
        let at = machine().position();
        at.block / at.cluster_size
    }

    pub fn arrive() {
        machine().cluster_arrive();
    }

    pub fn wait() {
        machine().cluster_wait();
    }

    pub unsafe fn init_mailbox(mailbox: u32) {
        machine().init_mailbox(mailbox);
    }

    pub unsafe fn expect(mailbox: u32, bytes: u32) {
        machine().expect(mailbox, bytes);
    }

    pub unsafe fn send(rank: u32, mailbox: u32, slot: u32, packet: Packet) {
        machine().send(rank, mailbox, slot, packet);
    }

    pub unsafe fn receive(mailbox: u32, parity: u32) {
        machine().receive(mailbox, parity);
    }
}
