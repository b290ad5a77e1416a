use crate::*;
use rowfuse_device::{cluster, thread::sync_threads, warp};

#[test]
fn shuffles_sum_each_warp() {
    passes(on_two_warps(|t| {
        let step = |sum, mask| sum + warp::warp_shuffle_xor(sum, mask);
        let sum = [16, 8, 4, 2, 1].into_iter().fold(t as f32, step);
        assert_eq!(sum, [496.0, 1520.0][t as usize / 32]);
    }));
}

#[test]
fn shuffles_and_votes_take_the_lanes_that_they_name() {
    passes(on_two_warps(|t| {
        let (lane, first) = (t % 32, t / 32 * 32);
        assert_eq!(warp::warp_shuffle_idx(t, 35), first + 3);
        assert_eq!(
            warp::warp_shuffle_up(t, 2),
            if lane < 2 { t } else { t - 2 }
        );
        assert_eq!(
            warp::warp_shuffle_down(t, 2),
            if lane > 29 { t } else { t + 2 }
        );
        assert_eq!(
            warp::warp_vote_ballot(t == 1 || t == 34),
            [2, 4][t as usize / 32]
        );
        assert_eq!(warp::warp_vote_any(t == 40), first == 32);
        assert_eq!(warp::warp_vote_all(t != 40), first == 0);
    }));
}

#[test]
fn a_partial_warp_votes_with_the_lanes_that_it_has() {
    let body = || {
        let lanes = if thread::thread_idx_x() < 32 {
            u32::MAX
        } else {
            0b111
        };
        assert_eq!(warp::warp_vote_ballot(true), lanes);
        sync_threads();
    };
    passes(|gpu: &Simulator| gpu.launch(&Grid::new(2, 35), &body));
}

#[test]
fn a_shuffle_needs_its_whole_warp() {
    let shuffle_below = |limit: u32| {
        on_two_warps(move |t| {
            if t < limit {
                warp::warp_shuffle_xor(1.0_f32, 1);
            }
            sync_threads();
        })
    };
    passes(shuffle_below(32));
    let phrases = ["at a shuffle", "thread 40 waits at `sync_threads`"];
    fails(Fault::Deadlock, &phrases, shuffle_below(40));
}

#[test]
fn a_barrier_needs_its_whole_block() {
    let sync_below = |limit: u32| {
        on_two_warps(move |t| {
            if t < limit {
                sync_threads();
            }
        })
    };
    passes(sync_below(64));
    fails(Fault::Deadlock, &["thread 63 has exited"], sync_below(63));
}

#[test]
fn the_cluster_barrier_needs_every_arrival_but_not_every_wait() {
    let in_two_blocks = |second_block: fn()| {
        move |gpu: &Simulator| {
            let mut grid = two_warps();
            (grid.blocks.x, grid.cluster) = (2, 2);
            gpu.launch(&grid, &|| match cluster::rank() {
                0 => {
                    cluster::arrive();
                    cluster::wait();
                }
                _ => second_block(),
            })
        }
    };
    passes(in_two_blocks(cluster::arrive));
    let exited = ["block 1, thread 0 has exited"];
    fails(Fault::Deadlock, &exited, in_two_blocks(|| ()));
    let only_waits = in_two_blocks(cluster::wait);
    fails(Fault::Deadlock, &["without arriving"], only_waits);
    let twice = in_two_blocks(|| (0..2).for_each(|_| cluster::arrive()));
    fails(Fault::Deadlock, &["twice"], twice);
}
