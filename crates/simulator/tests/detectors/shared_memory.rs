use crate::*;
use rowfuse_device::{shared, thread::sync_threads, warp};

fn nothing() {}

fn shuffle() {
    warp::warp_shuffle_xor(0, 1);
}

#[test]
fn bounds_and_alignment() {
    let store_at =
        |offset| on_two_warps(move |t| unsafe { shared::store(16 * t + offset, [t; 4]) });
    passes(store_at(0));
    let past_end = ["thread 63 ", "shared address 0x400"];
    fails(Fault::OutOfBounds, &past_end, store_at(16));
    fails(Fault::Misaligned, &["shared address"], store_at(4));
}

#[test]
fn every_block_starts_with_nothing_written() {
    let written_by_blocks = |writers: u32| {
        move |gpu: &Simulator| {
            let mut grid = two_warps();
            grid.blocks.x = 4;
            gpu.launch(&grid, &|| unsafe {
                let address = 4 * thread::thread_idx_x();
                if thread::block_idx_x() < writers {
                    shared::store_word(address, 1);
                }
                shared::load_word(address);
            })
        }
    };
    passes(written_by_blocks(4));
    fails(Fault::Uninitialised, &["block 3,"], written_by_blocks(3));
}

#[test]
fn write_then_write() {
    let with = |between: fn()| {
        on_two_warps(move |t| unsafe {
            shared::store_word(4 * t, t);
            between();
            shared::store_word(4 * (t ^ 32), t);
        })
    };
    passes(with(sync_threads));
    fails(Fault::Race, &["writes", "has written"], with(nothing));
}

#[test]
fn write_then_read_even_within_a_warp() {
    let with = |between: fn()| {
        on_two_warps(move |t| unsafe {
            shared::store_word(4 * t, 0);
            sync_threads();
            shared::store_word(4 * t, t);
            between();
            assert_eq!(shared::load_word(4 * (t ^ 1)), t ^ 1);
        })
    };
    passes(with(sync_threads));
    fails(Fault::Race, &["reads", "has written"], with(shuffle));
}

#[test]
fn read_then_write_by_one_of_many_readers() {
    let with = |between: fn(), writer: u32| {
        on_two_warps(move |t| unsafe {
            if t == writer {
                shared::store(0, [1; 4]);
            }
            sync_threads();
            if t < 2 {
                shared::load(0);
            }
            between();
            if t == writer {
                shared::store_word(12, 2);
            }
        })
    };
    for writer in [0, 1, 2] {
        passes(with(sync_threads, writer));
        fails(Fault::Race, &["0xc", "has read"], with(shuffle, writer));
    }
}

#[test]
fn one_barrier_a_phase_needs_two_buffers() {
    let with_buffers = |buffers: u32| {
        on_two_warps(move |t| unsafe {
            for phase in 0..6 {
                let buffer = 8 * (phase % buffers);
                if warp::lane_id() == 0 {
                    shared::store_word(buffer + 4 * (t / 32), phase);
                }
                sync_threads();
                assert_eq!(shared::load_word(buffer + 4 * (t % 2)), phase);
            }
        })
    };
    passes(with_buffers(2));
    fails(Fault::Race, &[], with_buffers(1));
}
