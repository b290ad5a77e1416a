use crate::*;
use rowfuse_device::{copy, copy::Route, shared, thread::sync_threads};

/// Runs `body` with the thread's index and the address of 1024 counting bytes.
fn with_source(body: impl Fn(u32, u64)) -> impl Scenario {
    move |gpu: &Simulator| {
        let source = counting_bytes(gpu, 1024);
        gpu.launch(&two_warps(), &|| body(thread::thread_idx_x(), source))
    }
}

fn start(slot: u32, source: u64) {
    unsafe { copy::start(slot, source, true, Route::PastL1) }
}

fn wait_for_all() {
    copy::commit();
    copy::wait(0);
}

#[test]
fn a_wait_covers_all_but_the_newest_groups() {
    // Slots 0 to 2 are a group each, and slot 3 is never committed.
    let read = |slot: u32, pending: u32| {
        with_source(move |t, source| {
            if t == 0 {
                for slot in 0..3 {
                    start(16 * slot, source);
                    copy::commit();
                }
                start(48, source);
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
    let twice = with_source(|t, source| (0..2).for_each(|_| start(16 * t, source)));
    fails(Fault::CopyInFlight, &["starts a copy"], twice);
}

#[test]
fn another_thread_needs_a_barrier_after_the_wait() {
    let with = |barrier_after_wait: bool| {
        with_source(move |t, source| {
            if t == 0 {
                start(0, source);
                copy::commit();
            }
            sync_threads();
            copy::wait(0);
            if barrier_after_wait {
                sync_threads();
            }
            // The shuffle lets thread 0 wait first, so the fault is the same in every order.
            rowfuse_device::warp::warp_shuffle_xor(0, 1);
            if t == 1 {
                unsafe { shared::load(0) };
            }
        })
    };
    passes(with(true));
    fails(Fault::Race, &["thread 0 has written"], with(false));
}

#[test]
fn a_copy_that_is_not_wanted_reads_nothing_and_gives_zeros() {
    let copy = |offset: u64, wanted: bool, expected: u32| {
        with_source(move |t, source| unsafe {
            copy::start(16 * t, source + offset, wanted, Route::PastL1);
            wait_for_all();
            assert_eq!(shared::load(16 * t)[3], expected);
        })
    };
    passes(copy(16, true, 0x1F1E_1D1C));
    passes(copy(1024, false, 0));
    fails(Fault::OutOfBounds, &["copies"], copy(1024, true, 0));
    fails(Fault::Misaligned, &["copies"], copy(8, true, 0));
}

#[test]
fn the_words_of_a_slot_are_copied_one_by_one() {
    passes(with_source(|t, source| unsafe {
        copy::start_word(16 * t, source + 12, true);
        copy::start_word(16 * t + 4, source + 1024, false);
        wait_for_all();
        let words = [0, 4].map(|offset| shared::load_word(16 * t + offset));
        assert_eq!(words, [0x0F0E_0D0C, 0]);
    }));
}

#[test]
fn only_half_of_a_word_may_be_unwritten() {
    let with = |start: fn(u32, u64)| {
        move |gpu: &Simulator| {
            let source = gpu.allocate(16).unwrap();
            gpu.write(source, &[2; 6])?;
            gpu.launch(&two_warps(), &|| {
                let slot = 16 * thread::thread_idx_x();
                start(slot, source);
                wait_for_all();
                assert_eq!(unsafe { shared::load_word(slot) }, 0xFFFF_0202);
            })
        }
    };
    passes(with(|slot, source| unsafe {
        copy::start_word(slot, source + 4, true)
    }));
    let unwritten = with(|slot, source| unsafe { copy::start_word(slot, source + 8, true) });
    fails(Fault::Uninitialised, &[], unwritten);
    fails(Fault::Uninitialised, &[], with(start));
}
