use crate::*;
use rowfuse_device::{cluster, global};
use std::cell::RefCell;

/// The block and thread of each start, in the order that they ran.
fn order(seed: u64) -> Vec<[u32; 4]> {
    let started = RefCell::new(Vec::new());
    let mut grid = Grid::new(6, [16, 4]);
    grid.cluster = 2;
    let body = || {
        let (x, y) = (thread::thread_idx_x(), thread::thread_idx_y());
        let place = [cluster::index(), cluster::rank(), y, x];
        started.borrow_mut().push(place);
    };
    Simulator::new(seed).launch(&grid, &body).unwrap();
    started.into_inner()
}

#[test]
fn every_thread_runs_once_in_an_order_that_the_seed_fixes() {
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
    let mut sorted = order(1);
    sorted.sort();
    let all = (0..384).map(|i| [i / 128, i / 64 % 2, i / 16 % 4, i % 16]);
    assert_eq!(sorted, all.collect::<Vec<_>>());
}

#[test]
fn a_grid_has_three_dimensions() {
    let started = RefCell::new(Vec::new());
    let body = || started.borrow_mut().push(thread::index_3d());
    let grid = Grid::new([2, 3, 2], [5, 2, 3]);
    Simulator::new(0).launch(&grid, &body).unwrap();
    started.borrow_mut().sort();
    let all = (0..360).map(|i| [i / 36, i / 6 % 6, i % 6]);
    assert_eq!(started.into_inner(), all.collect::<Vec<_>>());
}

#[test]
fn an_illegal_grid_runs_nothing() {
    let flaws: [fn(&mut Grid); 10] = [
        |grid| grid.blocks.x = 0,
        |grid| grid.blocks.z = 1 << 16,
        |grid| grid.threads.x = 0,
        |grid| grid.threads = [1, 1, 65].into(),
        |grid| grid.threads = [1024, 2].into(),
        |grid| grid.threads = [1 << 31; 3].into(),
        |grid| grid.cluster = 0,
        |grid| grid.cluster = 2,
        |grid| (grid.blocks.x, grid.cluster) = (9, 9),
        |grid| grid.shared_bytes = 228 << 10,
    ];
    for flaw in flaws {
        let mut grid = two_warps();
        flaw(&mut grid);
        let outcome = Simulator::new(0).launch(&grid, &|| unreachable!());
        assert!(
            matches!(outcome, Err(Fault::IllegalGrid { .. })),
            "{grid:?}"
        );
    }
}

#[test]
fn a_panic_is_a_fault_and_the_simulator_goes_on() {
    let phrases = ["thread 37 ", "unlucky"];
    fails(Fault::Panic, &phrases, |gpu: &Simulator| {
        let address = counting_bytes(gpu, 4);
        let outcome = on_two_warps(|t| {
            thread::sync_threads();
            assert!(t != 37, "unlucky");
        })(gpu);
        let check = || assert_eq!(unsafe { global::load::<4>(address) }[0], 0x0302_0100);
        gpu.launch(&two_warps(), &check).unwrap();
        outcome
    });
}

#[test]
fn many_host_threads_launch_the_largest_clusters_at_once() {
    let mut grid = Grid::new(8, [1024, 1]);
    grid.cluster = 8;
    let common = Simulator::new(0);
    let launch_on = |gpu: &Simulator, value: u32| {
        let address = gpu.allocate(4).unwrap();
        gpu.write(address, &[0; 4]).unwrap();
        let body = || {
            cluster::arrive();
            cluster::wait();
            unsafe { global::atomic_max(address, value as i32) };
        };
        gpu.launch(&grid, &body).unwrap();
        let mut result = [0; 4];
        gpu.read(address, &mut result).unwrap();
        assert_eq!(u32::from_le_bytes(result), value);
    };
    std::thread::scope(|scope| {
        for value in 1..=8 {
            let (common, launch_on) = (&common, &launch_on);
            scope.spawn(move || {
                launch_on(&Simulator::new(0), value);
                launch_on(common, value);
            });
        }
    });
}
