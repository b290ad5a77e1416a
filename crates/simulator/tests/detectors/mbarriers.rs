use crate::*;
use rowfuse_device::{cluster, shared, warp};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoClusterWait,
    NoReceive,
    NoExpect,
    ExpectsTooMuch,
    ExpectsTwice,
    OneBuffer,
    NoShuffle,
    OneSlotForTwoWarps,
    SendsPastTheCluster,
    OneBlockLeavesEarly,
}

/// Rounds in which every warp of a cluster sends to every block, as a reduction does.
fn exchange(blocks: u32, warps: u32, flaw: Flaw) -> impl Scenario {
    let packets = blocks * warps;
    let body = move || unsafe {
        let (t, rank) = (thread::thread_idx_x(), cluster::rank());
        if t == 0 {
            cluster::init_mbarrier(0);
            cluster::init_mbarrier(8);
        }
        cluster::arrive();
        if flaw != Flaw::NoClusterWait {
            cluster::wait();
        }
        if flaw == Flaw::OneBlockLeavesEarly && rank == 1 {
            return;
        }
        for phase in 0..6 {
            let (mbarrier, parity) = (8 * (phase % 2), phase / 2 % 2);
            let buffer = if flaw == Flaw::OneBuffer {
                0
            } else {
                phase % 2
            };
            let slot = |packet: u32| 16 * (1 + buffer * packets + packet);
            if flaw != Flaw::NoShuffle {
                warp::warp_shuffle_xor(0, 1);
            }
            if warp::lane_id() < blocks + u32::from(flaw == Flaw::SendsPastTheCluster) {
                let own = rank * warps
                    + t / if flaw == Flaw::OneSlotForTwoWarps {
                        64
                    } else {
                        32
                    };
                cluster::send(warp::lane_id(), mbarrier, slot(own), [own, phase, 0, 0]);
            }
            if t < u32::from(flaw != Flaw::NoExpect) + u32::from(flaw == Flaw::ExpectsTwice) {
                let extra = matches!(flaw, Flaw::ExpectsTooMuch | Flaw::ExpectsTwice);
                cluster::expect(mbarrier, 16 * (packets + u32::from(extra)));
            }
            if flaw != Flaw::NoReceive || t != 0 {
                cluster::receive(mbarrier, parity);
            }
            let other = (rank * warps + t) % packets;
            assert_eq!(shared::load(slot(other)), [other, phase, 0, 0]);
        }
    };
    let grid = Grid::new(2 * blocks, 32 * warps)
        .with_cluster(blocks)
        .with_shared_bytes(16 * (1 + 2 * packets));
    move |gpu: &Simulator| gpu.launch(&grid, &body)
}

#[test]
fn two_buffers_and_two_mbarriers_need_no_barrier() {
    for (blocks, warps) in [(1, 1), (2, 1), (2, 2), (3, 5), (8, 32)] {
        passes(exchange(blocks, warps, Flaw::None));
    }
}

#[test]
fn a_mbarrier_is_published_before_use() {
    let early = exchange(2, 2, Flaw::NoClusterWait);
    fails(Fault::Mbarrier, &["before `init_mbarrier`"], early);
}

#[test]
fn a_phase_needs_the_right_count() {
    let silent = exchange(2, 2, Flaw::NoExpect);
    fails(Fault::Deadlock, &["64 bytes, and no `expect`"], silent);
    let greedy = exchange(2, 2, Flaw::ExpectsTooMuch);
    fails(Fault::Deadlock, &["64 of 80 bytes"], greedy);
    let twice = exchange(2, 2, Flaw::ExpectsTwice);
    fails(Fault::Mbarrier, &["expects twice"], twice);
}

#[test]
fn a_packet_is_received_before_it_is_read() {
    let eager = exchange(1, 1, Flaw::NoReceive);
    // Thread 0 reads the packet that it has just sent.
    fails(Fault::Race, &["without having received"], eager);
}

#[test]
fn a_packet_is_read_before_it_is_replaced() {
    fails(Fault::Race, &[], exchange(2, 2, Flaw::OneBuffer));
    fails(Fault::Race, &[], exchange(2, 2, Flaw::NoShuffle));
    let crowded = exchange(2, 2, Flaw::OneSlotForTwoWarps);
    fails(Fault::Race, &["phase has not ended"], crowded);
}

#[test]
fn a_send_stays_in_its_cluster() {
    let stray = exchange(2, 2, Flaw::SendsPastTheCluster);
    fails(Fault::OutOfBounds, &["rank 2"], stray);
}

#[test]
fn a_block_outlives_the_packets_sent_to_it() {
    // Whether the send or the exit comes first, the second of them is the fault.
    let leaves = exchange(2, 2, Flaw::OneBlockLeavesEarly);
    fails(Fault::Mbarrier, &["exit"], leaves);
}

#[test]
fn a_barrier_passes_on_what_one_thread_received_or_read() {
    let relay = |barrier_before_send: bool| {
        on_two_warps(move |t| unsafe {
            if t == 0 {
                cluster::init_mbarrier(0);
            }
            for phase in 0..4 {
                if barrier_before_send {
                    thread::sync_threads();
                }
                if t == 0 {
                    cluster::expect(0, 16);
                    cluster::send(0, 0, 16, [phase; 4]);
                    cluster::receive(0, phase % 2);
                }
                thread::sync_threads();
                assert_eq!(shared::load_word(16), phase);
            }
        })
    };
    passes(relay(true));
    fails(Fault::Race, &["may still be reading"], relay(false));
}
