//! The limits of cards that are not at hand, on the simulator.
#![cfg(feature = "cli")]

use rowfuse::{
    Architecture::{self, *},
    DType::*,
    Device, DeviceInfo, Stream,
    check::{Case, Tester, kind, kinds, random_case},
};

/// From NVIDIA's data sheets: the multiprocessors, GB/s, KiB of shared memory, and the largest cluster.
const CARDS: [(&str, Architecture, u32, u64, u32, u32); 7] = [
    ("A100", Sm80, 108, 2039, 164, 1),
    ("RTX 3090", Sm80, 82, 936, 100, 1),
    ("RTX 4090", Sm80, 128, 1008, 100, 1),
    ("L40S", Sm80, 142, 864, 100, 1),
    ("H200", Sm90, 132, 4800, 228, 16),
    ("B200", Sm90, 148, 8000, 228, 16),
    ("RTX 5090", Sm90, 170, 1792, 100, 8),
];

fn cards() -> impl Iterator<Item = DeviceInfo> {
    CARDS.into_iter().map(
        |(name, architecture, multiprocessors, gigabytes, shared, largest)| {
            let mut info = Device::simulator(architecture, 0).info().clone();
            (info.name, info.multiprocessors) = (name.into(), multiprocessors);
            (info.memory_bandwidth, info.shared_per_multiprocessor) =
                (gigabytes * 1_000_000_000, shared << 10);
            info.resident_clusters = std::array::from_fn(|size| match size as u32 {
                1 => multiprocessors,
                size if (2..=largest).contains(&size) => multiprocessors / 16 * (16 / size),
                _ => 0,
            });
            info
        },
    )
}

#[test]
fn every_plan_is_within_each_cards_limits() {
    for device in cards().map(Device::dry_run) {
        let stream = Stream::new(&device).unwrap();
        for (rows, columns) in [
            (1, 4096),
            (65536, 77),
            (8192, 5120),
            (4096, 17389),
            (512, 262_144),
        ] {
            for kind in kinds() {
                for case in [
                    Case::usual(kind, Bf16, rows, columns),
                    Case::full(kind, F32, rows, columns),
                ] {
                    for plan in case.unplaced().candidates(&device).unwrap() {
                        let case = case.clone().set(|it| it.options.plan = Some(plan));
                        // SAFETY: a dry run touches no memory.
                        let launched =
                            unsafe { case.planned(&device).unwrap().unplaced().launch(&stream) };
                        assert_eq!(launched, Ok(()), "{device:?}, {}, {plan}", case.name);
                    }
                }
            }
        }
    }
}

#[test]
fn no_card_refuses_a_random_case() {
    for device in cards().map(Device::dry_run) {
        let stream = Stream::new(&device).unwrap();
        for case in (0..10_000).map(random_case) {
            let launched = case.planned(&device).and_then(|planned| {
                // SAFETY: a dry run touches no memory.
                unsafe { planned.unplaced().launch(&stream) }
            });
            assert_eq!(launched, Ok(()), "{device:?}, {}", case.name);
        }
    }
}

#[test]
#[ignore = "it takes a minute, and the other tests place these plans"]
fn default_plans_are_right_with_each_cards_limits() {
    for info in cards() {
        let mut tester = Tester::new(&Device::simulator_of(info, 0)).unwrap();
        for kind in kinds() {
            for (rows, columns) in [(40, 1032), (2, 40_001)] {
                let case = Case::usual(kind, Bf16, rows, columns);
                let checked = tester.check(&case);
                assert!(
                    checked.is_ok(),
                    "{:?}, {}: {checked:?}",
                    tester.device(),
                    case.name
                );
            }
        }
    }
}

/// The simulator takes clusters of up to 8, as a stream of a small green context does.
#[test]
fn a_cluster_that_the_stream_refuses_gives_way_to_a_smaller_one() {
    let mut info = cards().find(|info| info.name == "H200").unwrap();
    info.multiprocessors = 16;
    let device = Device::simulator_of(info, 0);
    for (name, rows, columns) in [
        ("rms-fwd", 2, 300_000),
        ("rms-bwd", 6, 65536),
        ("ce-fwd", 3, 200_000),
    ] {
        let case = Case::usual(kind(name), Bf16, rows, columns);
        assert_eq!(case.unplaced().plan(&device).unwrap().cluster, 16, "{name}");
        Tester::new(&device).unwrap().check(&case).unwrap();
    }
}

#[test]
fn a_preload_loads_what_the_launch_needs_and_runs_nothing() {
    for kind in kinds() {
        let device = Device::simulator(Sm90, 0);
        let (case, mut tester) = (
            Case::usual(kind, Bf16, 300, 512),
            Tester::new(&device).unwrap(),
        );
        tester
            .check_untouched(&case, &|call, _| call.preload(&device))
            .unwrap();
        let loaded = device.loaded_kernels();
        tester.check(&case).unwrap();
        assert!(
            !loaded.is_empty() && loaded == device.loaded_kernels(),
            "{kind}"
        );
    }
}
