//! What a kernel in safe Rust can get wrong, and how it is told.

use crate::*;
use rowfuse_device::prelude::*;

/// Runs `body` on zeros, and returns what they have become.
fn on_zeros(
    gpu: &Simulator,
    grid: Grid,
    body: impl Fn(SliceMut<u64>, usize),
) -> Result<[u64; 2], Fault> {
    let (address, mut bytes) = (gpu.allocate(16).unwrap(), [0; 16]);
    gpu.write(address, &bytes)?;
    gpu.launch(&grid, &|| {
        body(unsafe { SliceMut::new(address, 2) }, thread::index_1d())
    })?;
    gpu.read(address, &mut bytes)?;
    Ok(bytemuck::cast(bytes))
}

fn scenario(grid: Grid, body: impl Fn(SliceMut<u64>, usize)) -> impl Scenario {
    move |gpu: &Simulator| on_zeros(gpu, grid, &body).map(drop)
}

#[test]
fn a_race_in_global_memory_is_named_with_its_line() {
    for grid in [Grid::new(1, 256), Grid::new(256, 1)] {
        let adds = |sums: SliceMut<u64>, _| sums.set(0, sums.get(0) + 1);
        let line = format!("slices.rs:{}:", line!() - 1);
        fails(
            Fault::Race,
            &["global address", "has written", &line],
            scenario(grid, adds),
        );
        let atomic = on_zeros(&Simulator::new(0), grid, |sums, _| {
            _ = sums.fetch_add(0, 1 << 32)
        });
        assert_eq!(atomic.unwrap(), [256 << 32, 0]);
    }
}

#[test]
fn a_barrier_orders_global_memory_only_within_its_block() {
    let relay = |values: SliceMut<u64>, me| {
        if me == 0 {
            values.set(0, 7);
        }
        thread::sync_threads();
        values.get(0);
    };
    passes(scenario(Grid::new(1, 64), relay));
    fails(
        Fault::Race,
        &["global address"],
        scenario(Grid::new(2, 64), relay),
    );
    let peeks = |sums: SliceMut<u64>, me| {
        _ = if me == 9 {
            sums.get(1)
        } else {
            sums.fetch_max(1, 3)
        }
    };
    fails(
        Fault::Race,
        &["global address"],
        scenario(Grid::new(1, 64), peeks),
    );
}

#[test]
fn stores_by_address_race_unless_they_agree() {
    let stores = |value: fn(u32) -> u32| {
        move |gpu: &Simulator| {
            let address = gpu.allocate(4).unwrap();
            let packet = || [value(thread::block_idx_x()); 4];
            gpu.launch(&Grid::new(2, 1), &|| unsafe {
                rowfuse_device::global::store::<4>(address, packet())
            })
        }
    };
    passes(stores(|_| 1));
    fails(Fault::Race, &["has written"], stores(|block| block));
}

#[test]
fn a_barrier_under_a_branch_is_named_before_the_read_that_it_spoils() {
    let body = |t: u32| {
        let tile = shared::slice::<u32>();
        tile.set(t as usize, t);
        if t < 32 {
            thread::sync_threads();
        }
        tile.get(63 - t as usize);
    };
    fails(
        Fault::Deadlock,
        &["`sync_threads`", "slices.rs:", "has exited"],
        on_two_warps(body),
    );
}

#[test]
fn a_launch_that_lacks_its_shared_bytes_is_told_so() {
    let body = |_, me| shared::slice::<f32>().set(me, 0.0);
    fails(
        Fault::Panic,
        &["with_shared_bytes"],
        scenario(Grid::new(1, 32), body),
    );
}

#[test]
fn neighbouring_halves_of_a_shared_word_are_apart() {
    let swap = |waits: bool| {
        on_two_warps(move |t| {
            let (halves, other) = (shared::slice::<u16>(), shared_array![u16; 64]);
            halves.set(t as usize, t as u16);
            other.set(t as usize, 1000);
            if waits {
                thread::sync_threads();
            }
            assert_eq!(halves.get(t as usize), t as u16);
            if t == 5 {
                assert_eq!(shared::slice::<u32>().get(2), 5 << 16 | 4);
            }
        })
    };
    passes(swap(true));
    for seed in SEEDS {
        let fault = swap(false)(&Simulator::new(seed));
        assert!(
            matches!(fault, Err(Fault::Race(_) | Fault::Uninitialised(_))),
            "{fault:?}"
        );
    }
}

#[test]
fn shared_atomics_have_64_bits() {
    let found = on_zeros(&Simulator::new(0), Grid::new(1, 64), |out, me| {
        let least = shared_array![i64; 1];
        if me == 0 {
            least.set(0, 0);
        }
        thread::sync_threads();
        least.fetch_min(0, -((me as i64) << 32));
        thread::sync_threads();
        if me == 0 {
            out.set(0, least.get(0).unsigned_abs());
        }
    });
    assert_eq!(found.unwrap(), [63 << 32, 0]);
}
