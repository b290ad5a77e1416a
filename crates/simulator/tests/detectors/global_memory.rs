use crate::*;
use rowfuse_device::{global, grid};

/// Each thread loads 16 bytes, the first thread's at `offset` in an allocation of `len`.
fn load_packets(len: usize, offset: i64) -> impl Scenario {
    move |gpu: &Simulator| {
        let first = counting_bytes(gpu, len).wrapping_add_signed(offset);
        counting_bytes(gpu, 4096);
        gpu.launch(&two_warps(), &|| unsafe {
            global::load::<16>(first + 16 * u64::from(thread::thread_idx_x()));
        })
    }
}

#[test]
fn bounds_are_exact_at_both_ends() {
    passes(load_packets(1024, 0));
    let past_end = ["thread 63 ", "global address 0x", "offset 1008", "1023"];
    fails(Fault::OutOfBounds, &past_end, load_packets(1023, 0));
    let before_start = ["thread 0 ", "offset -16"];
    fails(Fault::OutOfBounds, &before_start, load_packets(1024, -16));
}

#[test]
fn an_access_is_aligned_to_its_size() {
    passes(load_packets(2048, 16));
    fails(Fault::Misaligned, &["of 16"], load_packets(2048, 8));
}

#[test]
fn a_store_needs_a_live_allocation() {
    let store_to = |spoil: fn(&Simulator, u64) -> u64| {
        move |gpu: &Simulator| {
            let address = spoil(gpu, gpu.allocate(64).unwrap());
            gpu.launch(&two_warps(), &|| unsafe {
                global::store::<1>(address + u64::from(thread::thread_idx_x()), [0; 4]);
            })
        }
    };
    passes(store_to(|_, address| address));
    let shifted = store_to(|_, address| address + 1);
    fails(Fault::OutOfBounds, &["writes 1 bytes"], shifted);
    let cut_to_32_bits = store_to(|_, address| address & 0xFFFF_FFFF);
    fails(Fault::OutOfBounds, &["no allocation"], cut_to_32_bits);
    let freed = store_to(|gpu, address| {
        gpu.free(address);
        gpu.allocate(64).unwrap();
        address
    });
    fails(Fault::OutOfBounds, &["freed"], freed);
}

#[test]
fn one_unwritten_byte_is_found_wherever_it_is() {
    let load_all_but = |hole: u64| {
        move |gpu: &Simulator| {
            let address = gpu.allocate(48).unwrap();
            gpu.write(address, &vec![1; hole as usize])?;
            gpu.write(address + hole + 1, &vec![1; 47 - hole as usize])?;
            gpu.launch(&two_warps(), &|| unsafe {
                global::load::<8>(address + 24);
            })
        }
    };
    for hole in 0..48 {
        match hole {
            24..32 => fails(Fault::Uninitialised, &["global"], load_all_but(hole)),
            _ => passes(load_all_but(hole)),
        }
    }
}

#[test]
fn atomic_max_is_signed_and_needs_a_first_value() {
    let raise = |first: Option<i32>| {
        move |gpu: &Simulator| {
            let address = gpu.allocate(4).unwrap();
            if let Some(first) = first {
                gpu.write(address, &first.to_le_bytes())?;
            }
            gpu.launch(&two_warps(), &|| unsafe {
                global::atomic_max(address, thread::thread_idx_x() as i32 - 10);
            })?;
            let mut result = [0; 4];
            gpu.read(address, &mut result)?;
            assert_eq!(Some(i32::from_le_bytes(result)), first.max(Some(53)));
            Ok(())
        }
    };
    passes(raise(Some(-100)));
    passes(raise(Some(100)));
    fails(Fault::Uninitialised, &[], raise(None));
}

#[test]
fn a_dependent_launch_waits_for_its_producers() {
    let load = |dependent: bool, waiting_threads: u32| {
        move |gpu: &Simulator| {
            let address = counting_bytes(gpu, 4);
            let mut launch = two_warps();
            launch.dependent = dependent;
            gpu.launch(&launch, &|| unsafe {
                global::prefetch(address);
                if thread::thread_idx_x() < waiting_threads {
                    grid::wait_for_producers();
                }
                global::load::<4>(address);
            })
        }
    };
    passes(load(false, 0));
    passes(load(true, 64));
    fails(Fault::EarlyAccess, &["thread 63 ", "0x"], load(true, 63));
}

#[test]
fn allocations_are_aligned_apart_and_limited() {
    let gpu = Simulator::new(0);
    let [a, b] = [0, 100].map(|bytes| gpu.allocate(bytes).unwrap());
    assert!(a != b && a % 256 == 0 && b % 256 == 0);
    assert_eq!(gpu.free_bytes(), Simulator::MEMORY_BYTES - 100);
    assert_eq!(gpu.allocate(Simulator::MEMORY_BYTES - 99), None);
    assert_eq!(gpu.allocate(usize::MAX), None);

    let mut unwritten = [0; 4];
    gpu.read(b, &mut unwritten).unwrap();
    assert!(f32::from_le_bytes(unwritten).is_nan());
    let overrun = gpu.read(b + 97, &mut unwritten).unwrap_err();
    assert!(overrun.to_string().contains("the host reads 4 bytes"));

    gpu.free(b);
    gpu.free(b);
    assert_eq!(gpu.free_bytes(), Simulator::MEMORY_BYTES);
}

#[test]
fn host_memory_is_used_in_place() {
    // The launches touch only `numbers` and a live allocation.
    let gpu = unsafe { Simulator::on_host_memory(0) };
    let mut numbers: Vec<u32> = (0..64).collect();
    let (source, target) = (numbers.as_mut_ptr() as u64, gpu.allocate(256).unwrap());
    let copy_from = |source: u64| {
        gpu.launch(&two_warps(), &|| unsafe {
            let offset = 4 * u64::from(thread::thread_idx_x());
            global::store::<4>(target + offset, global::load::<4>(source + offset));
        })
    };
    assert!(matches!(copy_from(source + 2), Err(Fault::Misaligned(_))));
    copy_from(source).unwrap();

    let mut last = [0; 4];
    gpu.read(target + 252, &mut last).unwrap();
    assert_eq!((target % 256, u32::from_le_bytes(last)), (0, 63));
    gpu.free(target);
    assert_eq!(gpu.free_bytes(), Simulator::MEMORY_BYTES);
}
