use crate::*;
use rowfuse_device::{shared, thread::sync_threads};

/// Counts the threads in shared memory, with or without each of its two barriers.
fn count(after_clearing: bool, before_reading: bool) -> impl Scenario {
    on_two_warps(move |t| {
        let counts = shared::slice::<u32>();
        if t == 0 {
            counts.set(0, 0);
        }
        if after_clearing {
            sync_threads();
        } else {
            // It gives the first thread time to clear the count, and orders nothing.
            rowfuse_device::cluster::arrive();
            rowfuse_device::cluster::wait();
        }
        counts.fetch_add(0, 1);
        if before_reading {
            sync_threads();
        }
        assert_eq!(counts.get(0), 64);
    })
}

#[test]
fn atomics_race_with_other_accesses_and_not_with_each_other() {
    passes(count(true, true));
    fails(Fault::Race, &[], count(false, true));
    fails(Fault::Race, &["an atomic has changed"], count(true, false));
}

#[test]
fn a_slice_of_shared_memory_ends_where_the_launch_says() {
    let write = |index| on_two_warps(move |t| shared::slice::<u32>().set(index + t as usize, 1));
    passes(write(192));
    fails(Fault::Panic, &["index 256 is not below 256"], write(193));
}
