use crate::{CPU, both_ways, expect, gradient, variable};
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::Activation;
use rowfuse_candle::{on_simulator, ops, rotary_emb};
use std::{env, process::Command};

#[test]
fn gradients_pass_through_a_norm_and_its_residual() -> Result<()> {
    both_ways(|| {
        let (x, weight, r) = (
            variable(&[1f32, 1.0])?,
            variable(&[1f32, 1.0])?,
            variable(&[0f32, 0.0])?,
        );
        let z = (ops::rms_norm(&x, &weight, 0.0)? + &r)?;
        let gradients = (z * Tensor::new(&[1f32, 0.0], CPU)?)?.backward()?;
        expect(gradients.get(&x).unwrap(), &[0.5, -0.5])?;
        expect(gradients.get(&weight).unwrap(), &[1.0, 0.0])?;
        expect(gradients.get(&r).unwrap(), &[1.0, 0.0])
    })
}

#[test]
fn statistics_neither_cancel_nor_overflow() -> Result<()> {
    both_ways(|| {
        let ones = Tensor::ones(2, DType::F32, CPU)?;
        let close = Tensor::new(&[8192f32, 8193.0], CPU)?;
        expect(
            &ops::layer_norm(&close, &ones, &ones.zeros_like()?, 0.0)?,
            &[-1.0, 1.0],
        )?;
        let large = Tensor::new(&[300f32, -300.0], CPU)?.to_dtype(DType::F16)?;
        expect(&ops::rms_norm(&large, &ones, 0.0)?, &[1.0, -1.0])
    })
}

#[test]
fn a_norm_rounds_once() -> Result<()> {
    let bf16 = |values: &[f32; 2]| Tensor::new(values, CPU)?.to_dtype(DType::BF16);
    both_ways(|| {
        let y = ops::rms_norm(&bf16(&[3.0, 4.0])?, &bf16(&[3.0, 3.0])?, 0.0)?;
        assert_eq!(y.dtype(), DType::BF16);
        expect(&y.get(1)?, 3.390625)
    })
}

#[test]
fn one_tensor_may_be_both_inputs() -> Result<()> {
    both_ways(|| {
        let x = variable(&[0f32, 1.0])?;
        let y = ops::glu(&x, &x, Activation::Silu)?;
        expect(&gradient(&y, &x)?, &[0.0, 1.658729])
    })
}

#[test]
fn each_call_keeps_its_own_statistics_for_any_later_backward() -> Result<()> {
    let (weight, x) = (variable(&[1f32, 1.0])?, variable(&[1f32, 1.0])?);
    let (near, far) = on_simulator(|| {
        let norm = |x: &Tensor| ops::rms_norm(x, &weight, 0.0)?.get(0);
        Result::Ok((norm(&x)?, norm(&(&x + 3.0)?)?))
    })?;
    for _ in 0..2 {
        expect(&gradient(&near, &x)?, &[0.5, -0.5])?;
        expect(&gradient(&far, &x)?, &[0.125, -0.125])?;
    }
    Ok(())
}

#[test]
fn empty_tensors_give_empty_results_and_zero_gradients() -> Result<()> {
    both_ways(|| {
        for dims in [[0, 2, 3, 4], [2, 2, 0, 4], [2, 2, 3, 0]] {
            let x = Var::zeros(&dims, DType::F32, CPU)?;
            let weight = Var::ones(dims[3], DType::F32, CPU)?;
            let table = Tensor::ones((3, dims[3] / 2), DType::F32, CPU)?;
            let norms = [
                ops::rms_norm(&x, &weight, 0.0)?,
                ops::layer_norm(&x, &weight, &weight, 0.0)?,
            ];
            for y in &norms {
                assert_eq!(gradient(y, &weight)?.to_vec1::<f32>()?, vec![0.0; dims[3]]);
            }
            let others = [
                ops::glu(&x, &x, Activation::Silu)?,
                rotary_emb::rope(&x, &table, &table)?,
            ];
            for y in norms.iter().chain(&others) {
                assert_eq!((y.dims(), gradient(y, &x)?.dims()), (x.dims(), x.dims()));
            }
            assert_eq!(gradient(&ops::swiglu(&x)?, &x)?.dims(), dims);
        }
        Ok(())
    })
}

#[test]
fn second_derivatives_are_kept_when_candle_is_asked_for_them() -> Result<()> {
    const SWITCH: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    // It is read once, so it needs a process of its own.
    if env::var_os(SWITCH).is_none() {
        let mut command = Command::new(env::current_exe()?);
        let output = command
            .arg("second_derivatives")
            .env(SWITCH, "1")
            .output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("ok. 1 passed"), "{text}");
        return Ok(());
    }
    both_ways(|| {
        let x = variable(&[0f32])?;
        let slope = gradient(&ops::glu(&x, &x, Activation::Silu)?, &x)?;
        expect(&gradient(&slope, &x)?, &[1.0])
    })
}
