use crate::{CPU, both_ways};
use candle_core::{DType::*, Result, Tensor};
use candle_nn::Activation::Silu;
use rowfuse_candle::{
    loss::{LossOptions, cross_entropy, cross_entropy_with},
    ops::{glu, layer_norm, rms_norm, swiglu},
    rotary_emb::{rope, rope_thd},
};

#[test]
fn a_bad_argument_is_named() -> Result<()> {
    let ones = |dims: &[usize], dtype| Tensor::ones(dims, dtype, CPU).unwrap();
    let (x, row, targets) = (ones(&[2, 4], F32), ones(&[4], F32), ones(&[2], U32));
    let (heads, table) = (ones(&[2, 5, 3, 4], F32), ones(&[3, 2], F32));
    let loss = |change: fn(&mut LossOptions)| {
        let mut options = LossOptions::default();
        change(&mut options);
        cross_entropy_with(&x, &targets, options)
    };
    both_ways(|| {
        for (result, message) in [
            (rms_norm(&ones(&[], F32), &row, 0.0), "`x` is a scalar"),
            (rms_norm(&ones(&[2, 4], U32), &row, 0.0), "`x` has dtype"),
            (rms_norm(&x, &ones(&[2, 2], F32), 0.0), "`weight` has shape"),
            (rms_norm(&x, &ones(&[4], BF16), 0.0), "`weight` has dtype"),
            (rms_norm(&x, &row, -1.0), "`eps`"),
            (rms_norm(&x, &row, f32::NAN), "`eps`"),
            (
                layer_norm(&x, &row, &ones(&[1], F32), 0.0),
                "`bias` has shape",
            ),
            (cross_entropy(&x, &ones(&[4], U32)), "`targets` has shape"),
            (cross_entropy(&x, &ones(&[2], F32)), "`targets` has dtype"),
            (cross_entropy(&ones(&[2, 0], F32), &targets), "no classes"),
            (loss(|it| it.label_smoothing = 2.0), "`label_smoothing`"),
            (loss(|it| it.softcap = Some(0.0)), "`softcap`"),
            (loss(|it| it.z_loss = -1.0), "`z_loss`"),
            (glu(&x, &ones(&[4, 2], F32), Silu), "`up` has shape"),
            (glu(&x, &ones(&[2, 4], F16), Silu), "`up` has dtype"),
            (swiglu(&ones(&[2, 3], F32)), "no halves"),
            (rope(&x, &table, &table), "`x` has shape"),
            (rope(&heads, &ones(&[3, 4], F32), &table), "`cos` has shape"),
            (
                rope(&heads, &table, &ones(&[3, 3, 2], F32)),
                "`sin` has shape",
            ),
            (rope(&heads, &table, &ones(&[3, 2], F16)), "`sin` has dtype"),
            (rope_thd(&heads, &table, &table), "`cos` has shape"),
        ] {
            let error = result.expect_err(message).to_string();
            assert!(error.contains(message), "{error}");
        }
        Ok(())
    })
}
