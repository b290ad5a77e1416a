use crate::{
    CPU,
    agreement::{close, noise},
    both_ways, expect, gradient, variable,
};
use candle_core::{DType, Result, Tensor, Var};
use rowfuse_candle::{
    loss::{LossOptions, Reduction, cross_entropy, cross_entropy_with},
    on_simulator,
};

const LN_4: f64 = 1.386_294_4;

fn is_nan(loss: &Tensor) -> Result<bool> {
    loss.to_scalar().map(f32::is_nan)
}

#[test]
fn candles_skipped_rows_count_in_its_mean() -> Result<()> {
    let logits = variable(&[[0f32; 4]; 2])?;
    for targets in [
        Tensor::new(&[1, u32::MAX], CPU)?,
        Tensor::new(&[1, i64::MAX], CPU)?,
    ] {
        expect(
            &candle_nn::loss::cross_entropy(&logits, &targets)?,
            LN_4 / 2.0,
        )?;
        both_ways(|| {
            let loss = cross_entropy(&logits, &targets)?;
            expect(&loss, LN_4 / 2.0)?;
            expect(
                &gradient(&loss, &logits)?,
                &[[0.125, -0.375, 0.125, 0.125], [0.0; 4]],
            )
        })?;
    }
    Ok(())
}

#[test]
fn ignored_rows_are_left_out_of_pytorchs_mean_whatever_they_hold() -> Result<()> {
    let logits = variable(&[[0f32; 4], [f32::NAN; 4]])?;
    for (targets, ignore_index) in [
        (Tensor::new(&[1i64, -100], CPU)?, -100),
        (Tensor::new(&[1i32, -100], CPU)?, -100),
        (Tensor::new(&[1u32, 0], CPU)?, 0),
        (Tensor::new(&[1, u32::MAX], CPU)?, u32::MAX.into()),
    ] {
        let mut options = LossOptions::default();
        options.ignore_index = ignore_index;
        both_ways(|| {
            let loss = cross_entropy_with(&logits, &targets, options)?;
            expect(&loss, LN_4)?;
            expect(
                &gradient(&loss, &logits)?,
                &[[0.25, -0.75, 0.25, 0.25], [0.0; 4]],
            )
        })?;
    }
    Ok(())
}

#[test]
fn a_target_out_of_range_gives_nan() -> Result<()> {
    let logits = variable(&[[0f32; 4]])?;
    both_ways(|| {
        for targets in [
            Tensor::new(&[4u32], CPU)?,
            Tensor::new(&[(-100i32).cast_unsigned()], CPU)?,
            Tensor::new(&[-1i64], CPU)?,
            Tensor::new(&[(1i64 << 32) + 1], CPU)?,
        ] {
            let pytorchs = cross_entropy_with(&logits, &targets, LossOptions::default())?;
            for loss in [cross_entropy(&logits, &targets)?, pytorchs] {
                assert!(is_nan(&loss)?, "{targets}");
                let row = gradient(&loss, &logits)?.get(0)?.to_vec1::<f32>()?;
                assert!(row.iter().all(|it| it.is_nan()), "{targets}");
            }
        }
        Ok(())
    })
}

#[test]
fn masked_logits_add_nothing() -> Result<()> {
    let logits = variable(&[[f32::NEG_INFINITY, 0.0, 0.0]])?;
    both_ways(|| {
        let loss = cross_entropy(&logits, &Tensor::new(&[2u32], CPU)?)?;
        expect(&loss, LN_4 / 2.0)?;
        expect(&gradient(&loss, &logits)?, &[[0.0, 0.5, -0.5]])
    })
}

#[test]
fn a_mean_of_nothing_is_nan_or_zero_and_has_a_zero_gradient() -> Result<()> {
    both_ways(|| {
        for (rows, empty_mean_is_zero) in [(0, false), (0, true), (2, false), (2, true)] {
            let logits = Var::ones((rows, 4), DType::F32, CPU)?;
            let targets = Tensor::from_vec(vec![-100i64; rows], rows, CPU)?;
            let mut options = LossOptions::default();
            options.empty_mean_is_zero = empty_mean_is_zero;
            let loss = cross_entropy_with(&logits, &targets, options)?;
            match empty_mean_is_zero {
                true => expect(&loss, 0.0)?,
                false => assert!(is_nan(&loss)?),
            }
            close(&gradient(&loss, &logits)?, &logits.zeros_like()?, 0.0)?;
        }
        Ok(())
    })
}

#[test]
fn the_cpu_agrees_with_the_kernels_on_every_option() -> Result<()> {
    let logits = Var::from_tensor(&(noise(&[3, 7], 0, CPU)? * 5.0)?)?;
    let targets = Tensor::new(&[6i64, -100, 0], CPU)?;
    for reduction in [Reduction::None, Reduction::Sum, Reduction::Mean] {
        let mut options = LossOptions::default();
        (options.reduction, options.softcap) = (reduction, Some(3.0));
        (options.label_smoothing, options.z_loss) = (0.25, 0.125);
        let loss = || cross_entropy_with(&logits, &targets, options)?.sqr();
        let (found, expected) = (loss()?, on_simulator(loss)?);
        close(&found, &expected, 1e-5)?;
        close(
            &gradient(&found, &logits)?,
            &gradient(&expected, &logits)?,
            1e-5,
        )?;
    }
    Ok(())
}

#[test]
fn only_candles_loss_has_the_logits_dtype() -> Result<()> {
    let logits = Tensor::zeros((1, 4), DType::BF16, CPU)?;
    let targets = Tensor::new(&[0u32], CPU)?;
    both_ways(|| {
        assert_eq!(cross_entropy(&logits, &targets)?.dtype(), DType::BF16);
        let loss = cross_entropy_with(&logits, &targets, LossOptions::default())?;
        assert_eq!(loss.dtype(), DType::F32);
        expect(&loss, LN_4)
    })
}
