use crate::{
    CPU,
    agreement::{Layout, check, noise},
    both_ways,
    cases::{Case, Function, Input},
    expect, gradient,
};
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::Activation::{Relu, Silu};
use rowfuse_candle::{
    loss::{LossOptions, Reduction, cross_entropy_with, linear_cross_entropy},
    on_simulator,
    ops::linear_glu,
};

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.broadcast_matmul(&weight.contiguous()?.t()?)
}

/// The tolerance does not cover the rounding of a large logit. This adds a node.
fn small(x: &Tensor) -> Result<Tensor> {
    x * 0.0625
}

fn each_row() -> LossOptions {
    let mut options = LossOptions::default();
    (options.reduction, options.ignore_index) = (Reduction::None, 1);
    options
}

fn cases(width: usize) -> [Case; 2] {
    let case = |name: &str, inputs, ours: Function, candle: Function| Case {
        name: format!("{name} of {width}"),
        inputs,
        ours,
        candle,
    };
    let (x, weight) = (
        (Input::Trained, vec![2, 3, width]),
        (Input::Trained, vec![16, width]),
    );
    let targets = (Input::Classes(16, DType::U32), vec![2, 3]);
    [
        case(
            "linear_glu",
            vec![x.clone(), weight.clone(), weight.clone()],
            |it| linear_glu(&small(&it[0])?, &it[1], &it[2], Silu),
            |it| linear(&small(&it[0])?, &it[1])?.silu()? * linear(&small(&it[0])?, &it[2])?,
        ),
        case(
            "linear_cross_entropy",
            vec![x, weight, (Input::Trained, vec![16]), targets],
            |it| linear_cross_entropy(&small(&it[0])?, &it[1], Some(&it[2]), &it[3], each_row()),
            |it| {
                cross_entropy_with(
                    &linear(&small(&it[0])?, &it[1])?.broadcast_add(&it[2])?,
                    &it[3],
                    each_row(),
                )
            },
        ),
    ]
}

#[test]
fn a_product_is_one_node_just_where_the_kernels_take_it() -> Result<()> {
    for (width, dtype, layout, is_fused) in [
        (8, DType::BF16, Layout::Offset, true),
        (8, DType::F16, Layout::TransposedRows, true),
        (8, DType::F32, Layout::NarrowedRows, false),
        (6, DType::BF16, Layout::Contiguous, false),
    ] {
        for case in cases(width) {
            let nodes = on_simulator(|| check(&case, dtype, layout, CPU))?;
            assert_eq!(nodes == 2, is_fused, "{} in {dtype:?}", case.name);
            assert!(check(&case, dtype, layout, CPU)? > 2);
        }
    }
    Ok(())
}

#[test]
fn the_mean_skips_ignored_rows_and_the_weight_may_be_frozen() -> Result<()> {
    let input = Var::ones((2, 8), DType::BF16, CPU)?;
    let weight = Tensor::new(&[[1f32, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], [0.0; 8]], CPU)?
        .to_dtype(DType::BF16)?;
    let targets = Tensor::new(&[-100i64, 1], CPU)?;
    both_ways(|| {
        let loss = linear_cross_entropy(&input, &weight, None, &targets, LossOptions::default())?;
        expect(&loss, 2f64.ln())?;
        expect(
            &gradient(&loss, &input)?,
            &[[0.0; 8], [0.5, -0.5, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]],
        )
    })
}

#[test]
fn no_rows_give_gradients_of_zeros_and_a_wrong_weight_is_named() -> Result<()> {
    let weight = Var::ones((8, 8), DType::BF16, CPU)?;
    let none = Tensor::zeros((0, 8), DType::BF16, CPU)?;
    both_ways(|| {
        let y = linear_glu(&none, &weight, &weight, Silu)?;
        expect(&gradient(&y, &weight)?, &[[0.0; 8]; 8])?;
        let error = linear_glu(&none, &weight, &noise(&[8, 8], 0, CPU)?, Relu).unwrap_err();
        assert!(
            error.to_string().contains("`up_weight` has dtype"),
            "{error}"
        );
        Ok(())
    })
}
