//! What a product refuses, and the plans that it gets. `rowfuse check` has its results.

use rowfuse::{
    Architecture::{self, Sm80, Sm90},
    DType::*,
    Device, Error, Stream,
    raw::{Array, Linear, Matrix, Operation},
};
use rowfuse_ops::product::{Listing, Pairing, Product};

/// At made-up addresses, which a dry run never touches.
fn linear([m, n, k]: [usize; 3]) -> Linear {
    let matrix = |place: u64, rows, columns| Matrix::new(place << 40, Bf16, rows, columns);
    let mut linear = Linear::new(matrix(1, m, k), matrix(2, n, k), matrix(3, m, n));
    linear.bias = Some(Array::new(4 << 40, Bf16, n));
    linear.workspace = Some(Array::new(5 << 40, U8, 1 << 30));
    linear
}

fn card(architecture: Architecture, compute_capability: (u32, u32)) -> Device {
    let mut info = Device::simulator(architecture, 0).info().clone();
    (info.compute_capability, info.multiprocessors) = (compute_capability, 132);
    info.resident_clusters[2] = if architecture == Sm90 { 66 } else { 0 };
    Device::dry_run(info)
}

/// The entries that it launches, and its error.
fn launch(device: &Device, linear: &Linear) -> (Vec<&'static str>, Option<Error>) {
    // SAFETY: a dry run touches no memory.
    let error = unsafe { linear.launch(&Stream::new(device).unwrap()) }.err();
    (
        device.take_launches().into_iter().map(|it| it.0).collect(),
        error,
    )
}

#[test]
fn a_bad_operand_is_a_typed_error_before_any_launch() {
    type Spoil = fn(&mut Linear);
    let device = card(Sm90, (9, 0));
    let spoilers: [(&str, &str, Spoil); 15] = [
        ("DType", "x", |it| it.x.dtype = F32),
        ("DType", "weight", |it| it.weight.dtype = F16),
        ("DType", "y", |it| it.y.dtype = F16),
        ("DType", "y", |it| it.accumulate = true),
        ("DType", "bias", |it| {
            it.bias = Some(Array::new(4 << 40, F32, 128))
        }),
        ("Shape", "weight", |it| it.weight.columns -= 1),
        ("Shape", "weight", |it| it.transposed_weight = true),
        ("Shape", "y", |it| it.y.rows += 1),
        ("Shape", "bias", |it| {
            it.bias = Some(Array::new(4 << 40, Bf16, 127))
        }),
        ("Invalid", "x", |it| it.x.column_stride = 2),
        ("Invalid", "sm_margin", |it| it.options.sm_margin = 132),
        ("Null", "weight", |it| it.weight.address = 0),
        ("Misaligned", "x", |it| it.x.address += 1),
        ("Overlap", "y", |it| it.y.address = it.weight.address),
        ("Workspace", "workspace", |it| it.workspace = None),
    ];
    for (variant, argument, spoil) in spoilers {
        let mut spoilt = linear([64, 128, 16384]);
        spoil(&mut spoilt);
        let (launched, error) = launch(&device, &spoilt);
        let error = error.expect(argument);
        assert!(
            format!("{error:?}").starts_with(variant) && launched.is_empty(),
            "{error:?}"
        );
        assert_eq!(error.argument(), Some(argument));
    }
    let (_, error) = launch(&device, &linear([1 << 30, 1 << 30, 0]));
    assert_eq!(error.and_then(|it| it.argument()), Some("size"));
}

#[test]
fn only_hopper_gets_wgmma_and_only_for_rows_that_tma_can_read() {
    let (large, hopper) = (linear([4096; 3]), card(Sm90, (9, 0)));
    assert!(launch(&hopper, &large).0[0].starts_with("linear_wgmma"));
    assert_eq!(
        launch(&hopper, &linear([4096, 4096, 4095])).0,
        ["linear_mma_bf16"]
    );
    for other in [card(Sm80, (8, 6)), card(Sm80, (9, 0)), card(Sm90, (12, 0))] {
        assert_eq!(launch(&other, &large), (vec!["linear_mma_bf16"], None));
        let mut planned = large;
        planned.options.plan = Some(large.plan(&hopper).unwrap());
        assert_eq!(launch(&other, &planned).1.unwrap().argument(), Some("plan"));
    }
}

#[test]
fn a_long_k_is_cut_unless_rows_must_not_depend_on_the_batch() {
    let (mut long, device) = (linear([1024, 1024, 16384]), card(Sm90, (9, 0)));
    assert_eq!(launch(&device, &long).0.last(), Some(&"linear_sum_bf16"));
    long.options.batch_invariant = true;
    assert_eq!(
        (
            launch(&device, &long).0.len(),
            long.workspace_bytes(&device)
        ),
        (1, Ok(0))
    );
}

#[test]
fn a_margin_leaves_its_multiprocessors() {
    for device in [card(Sm90, (9, 0)), card(Sm80, (8, 0))] {
        for margin in [1, 16, 131] {
            let mut linear = linear([4096; 3]);
            linear.options.sm_margin = margin;
            // SAFETY: a dry run touches no memory.
            unsafe { linear.launch(&Stream::new(&device).unwrap()) }.unwrap();
            assert!(device.take_launches()[0].1.blocks.x <= 132 - margin);
        }
    }
}

#[test]
fn the_tiles_of_a_listed_product_keep_within_its_columns() {
    let device = card(Sm90, (9, 0));
    for [n, k] in [[2048, 768], [2048, 1536], [768, 2048], [2880, 2880]] {
        let mut product = Product::new(73600, n, k);
        product.listing = Some(Listing::Rows(128));
        let plan = product.default_plan(device.info());
        let across = plan.engine.tile()[1] << u32::from(plan.pairing == Pairing::Beside);
        assert!(n.is_multiple_of(across as usize), "{plan} for {n} columns");
    }
}
