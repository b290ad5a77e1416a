use crate::*;
use gpu_kernels::device::{Packet, Route, copy, shared, thread::sync_threads};

/// Runs `body` with the thread's index and the address of 1024 counting bytes.
fn with_source(body: impl Fn(u32, u64)) -> impl Scenario {
    move |gpu: &Simulator| {
        let source = counting_bytes(gpu, 1024);
        gpu.launch(&two_warps(), &|| body(thread::thread_idx_x(), source))
    }
}

fn start(slot: u32, source: u64, bytes: u32) {
    unsafe { copy::start(slot, source, bytes, Route::PastL1) }
}

fn copy_and_load(slot: u32, source: u64, bytes: u32) -> Packet {
    start(slot, source, bytes);
    copy::commit();
    copy::wait(0);
    unsafe { shared::load(slot) }
}

#[test]
fn a_wait_covers_all_but_the_newest_groups() {
    // Slots 0 to 2 are a group each, and slot 3 is never committed.
    let read = |slot: u32, pending: u32| {
        with_source(move |t, source| {
            if t == 0 {
                for slot in 0..3 {
                    start(16 * slot, source, 16);
                    copy::commit();
                }
                start(48, source, 16);
                copy::wait(pending);
                assert_eq!(unsafe { shared::load_word(16 * slot) }, 0x0302_0100);
            }
        })
    };
    passes(read(0, 2));
    passes(read(2, 0));
    fails(Fault::CopyInFlight, &["0x10"], read(1, 2));
    fails(Fault::CopyInFlight, &["0x30"], read(3, 0));
}

#[test]
fn a_slot_in_flight_takes_no_second_copy() {
    let twice = with_source(|t, source| (0..2).for_each(|_| start(16 * t, source, 16)));
    fails(Fault::CopyInFlight, &["starts a copy"], twice);
}

#[test]
fn another_thread_needs_a_barrier_after_the_wait() {
    let with = |barrier_after_wait: bool| {
        with_source(move |t, source| {
            if t == 0 {
                start(0, source, 16);
                copy::commit();
            }
            sync_threads();
            copy::wait(0);
            if barrier_after_wait {
                sync_threads();
            }
            // The shuffle lets thread 0 wait first, so the fault is the same in every order.
            gpu_kernels::device::warp::shuffle_xor(0.0, 1);
            if t == 1 {
                unsafe { shared::load(0) };
            }
        })
    };
    passes(with(true));
    fails(Fault::Race, &["thread 0 has written"], with(false));
}

#[test]
fn a_short_copy_reads_only_its_bytes_and_ends_in_zeros() {
    let copy = |offset: u64, bytes: u32, expected: Packet| {
        with_source(move |t, source| {
            assert_eq!(copy_and_load(16 * t, source + offset, bytes), expected);
        })
    };
    passes(copy(16, 5, [0x1312_1110, 0x14, 0, 0]));
    passes(copy(1024, 0, [0; 4]));
    fails(Fault::OutOfBounds, &["copies"], copy(1024, 1, [0; 4]));
    fails(Fault::OutOfBounds, &["slot"], copy(0, 17, [0; 4]));
    fails(Fault::Misaligned, &["copies"], copy(8, 8, [0; 4]));
}

#[test]
fn only_the_head_of_a_source_may_be_unwritten() {
    let copy = |bytes: u32| {
        move |gpu: &Simulator| {
            let source = gpu.allocate(16).unwrap();
            gpu.write(source, &[2; 4])?;
            gpu.write(source + 8, &[1; 4])?;
            gpu.launch(&two_warps(), &|| {
                let packet = copy_and_load(16 * thread::thread_idx_x(), source, bytes);
                assert_eq!(packet, [0x0202_0202, u32::MAX, 0x0101_0101, 0]);
            })
        }
    };
    passes(copy(12));
    fails(Fault::Uninitialised, &[], copy(13));
    fails(Fault::Uninitialised, &[], copy(8));
}
