use crate::*;
use rowfuse_device::{
    mbarrier::Mbarrier,
    mma::Half,
    shared,
    tma::{self, Mapped, TensorMap},
    warp,
    wgmma::{self, Descriptor, PANEL_BYTES},
};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoWaitForEmpty,
    ReleasesBeforeTheProductEnds,
    ExpectsTooMuch,
    NoFence,
    NoWaitForStore,
    StoreIsLeft,
}

const ONES: u32 = 0x3F80_3F80;

/// 64 x 64 ones in bf16.
fn ones(gpu: &Simulator, box_rows: u32) -> Mapped {
    let address = gpu.allocate(PANEL_BYTES as usize).unwrap();
    gpu.write(address, bytemuck::bytes_of(&[ONES; 2048]))
        .unwrap();
    Mapped {
        slabs: 1,
        slab_bytes: 0,
        address,
        rows: 64,
        columns: 64,
        stride_bytes: 128,
        box_rows,
    }
}

/// A ring of one stage, with a warp that fills it twice and a warpgroup that multiplies it by itself.
fn ring(flaw: Flaw) -> impl Scenario {
    let body = move || unsafe {
        let [full, empty] = [0, 8].map(|offset| Mbarrier::at(2 * PANEL_BYTES + offset));
        let t = thread::thread_idx_x();
        if t == 0 {
            full.init(1);
            empty.init(4);
        }
        thread::sync_threads();
        let mut sums = [[0.0; 32]; 2];
        for lap in 0..2 {
            if t == 128 {
                if flaw != Flaw::NoWaitForEmpty {
                    empty.wait(lap ^ 1);
                }
                full.arrive_expecting(2 * PANEL_BYTES + u32::from(flaw == Flaw::ExpectsTooMuch));
                // The second panel is half beyond the matrix.
                tma::load(TensorMap::new(0), [0, 0], 0, full);
                tma::load(TensorMap::new(0), [32, 0], PANEL_BYTES, full);
            } else if t < 128 {
                full.wait(lap);
                let panels = Descriptor::new(0, false, 3);
                wgmma::multiply_add::<2, false, false>(Half::Bf16, panels, panels, &mut sums, true);
                wgmma::commit();
                if flaw != Flaw::ReleasesBeforeTheProductEnds {
                    wgmma::wait::<0>(&mut sums);
                }
                empty.arrive_in(0, warp::lane_id() == 0);
                wgmma::wait::<0>(&mut sums);
            }
        }
        if t < 128 {
            assert_eq!([sums[0][0], sums[1][15], sums[1][16]], [32.0, 32.0, 0.0]);
        }
    };
    let grid = Grid::new(1, 160).with_shared_bytes(2 * PANEL_BYTES + 16);
    move |gpu: &Simulator| gpu.launch_with_maps(&grid, &[ones(gpu, 64)], &body)
}

#[test]
fn a_ring_hands_its_stage_back_and_forth() {
    passes(ring(Flaw::None));
    fails(
        Fault::Deadlock,
        &["1 of 1 arrivals, 1 bytes due"],
        ring(Flaw::ExpectsTooMuch),
    );
}

#[test]
fn a_stage_is_not_read_before_it_arrives() {
    let read = |waits: bool| {
        let body = move || unsafe {
            let full = Mbarrier::at(1024);
            full.init(1);
            full.arrive_expecting(1024);
            tma::load(TensorMap::new(0), [0, 0], 0, full);
            if waits {
                full.wait(0);
            }
            assert_eq!(shared::load_word(4), ONES);
        };
        let grid = Grid::new(1, 1).with_shared_bytes(1032);
        move |gpu: &Simulator| gpu.launch_with_maps(&grid, &[ones(gpu, 8)], &body)
    };
    passes(read(true));
    fails(
        Fault::CopyInFlight,
        &["not waited for TMA to fill"],
        read(false),
    );
}

#[test]
fn a_box_keeps_to_its_slab() {
    // Two slabs of four rows, so a box of eight has zeros where the next slab lies.
    for (slab, expected) in [(0, ONES), (1, 7), (2, 0)] {
        let body = move || unsafe {
            let full = Mbarrier::at(1024);
            full.init(1);
            full.arrive_expecting(1024);
            tma::load(TensorMap::new(0).slab(slab), [0, 0], 0, full);
            full.wait(0);
            let first_of = |row| shared::load_word(tma::swizzled(row, 0));
            assert_eq!([first_of(0), first_of(4)], [expected, 0]);
        };
        passes(move |gpu: &Simulator| {
            let map = Mapped {
                rows: 4,
                slabs: 2,
                slab_bytes: 512,
                ..ones(gpu, 8)
            };
            gpu.write(map.address + 512, &[7, 0, 0, 0])?;
            gpu.launch_with_maps(&Grid::new(1, 1).with_shared_bytes(1032), &[map], &body)
        });
    }
}

#[test]
fn a_stage_is_not_overwritten_in_use() {
    use Flaw::*;
    for flaw in [NoWaitForEmpty, ReleasesBeforeTheProductEnds] {
        for seed in SEEDS {
            let fault = ring(flaw)(&Simulator::new(seed)).unwrap_err().to_string();
            assert!(fault.contains("a stage that"), "{fault}");
        }
    }
}

/// A warp writes eight rows and has TMA store them, twice.
fn stores(flaw: Flaw) -> impl Scenario {
    let body = move || unsafe {
        let lane = warp::lane_id();
        for turn in 0..2 {
            if flaw != Flaw::NoWaitForStore {
                tma::wait_for_stores::<0>();
            }
            warp::sync_warp();
            for row in [lane / 8, lane / 8 + 4] {
                shared::store(tma::swizzled(row, lane % 8), [256 * row + lane % 8; 4]);
            }
            if flaw != Flaw::NoFence {
                tma::fence();
            }
            warp::sync_warp();
            tma::store(TensorMap::new(0), [52 + 8 * turn, 0], 0, lane == 0);
        }
        if flaw != Flaw::StoreIsLeft {
            tma::wait_for_stores::<0>();
        }
    };
    move |gpu: &Simulator| {
        let (map, mut word) = (ones(gpu, 8), [0; 4]);
        gpu.launch_with_maps(&Grid::new(1, 32).with_shared_bytes(1024), &[map], &body)?;
        gpu.read(map.address + 63 * 128 + 5 * 16, &mut word)?;
        assert_eq!(word, [5, 3, 0, 0]);
        Ok(())
    }
}

#[test]
fn a_store_needs_its_fence_and_its_wait() {
    passes(stores(Flaw::None));
    fails(Fault::Race, &["no `tma::fence`"], stores(Flaw::NoFence));
    fails(
        Fault::Race,
        &["still reading"],
        stores(Flaw::NoWaitForStore),
    );
    fails(
        Fault::CopyInFlight,
        &["not waited for"],
        stores(Flaw::StoreIsLeft),
    );
}

#[test]
fn a_named_barrier_orders_the_warps_that_it_counts() {
    let relay = |threads: u32| {
        on_two_warps(move |t| unsafe {
            if t < 32 {
                shared::store_word(4 * t, t);
                thread::arrive_named::<1>(threads);
            } else {
                thread::sync_named::<1>(threads);
                assert_eq!(shared::load_word(4 * (t - 32)), t - 32);
            }
        })
    };
    passes(relay(64));
    fails(Fault::Deadlock, &["named barrier 1"], relay(96));
}
