use crate::{
    CPU,
    agreement::{close, noise},
    both_ways,
};
use candle_core::{DType, Module, Result};
use candle_nn::{LayerNormConfig, VarBuilder, VarMap};
use std::collections::HashMap;

#[test]
fn modules_load_candles_weights_and_give_its_results() -> Result<()> {
    let names = ["new.weight", "new.bias", "old.gamma", "old.beta"];
    let weights = (0..)
        .zip(names)
        .map(|(seed, name)| Ok((name.into(), noise(&[4], seed, CPU)?)));
    let weights = weights.collect::<Result<HashMap<_, _>>>()?;
    let builder = VarBuilder::from_tensors(weights, DType::F32, CPU);
    let x = noise(&[3, 4], 9, CPU)?;
    let same = |ours: &dyn Module, candle: &dyn Module| {
        close(&ours.forward(&x)?, &candle.forward(&x)?, 1e-5)
    };
    both_ways(|| {
        for prefix in ["new", "old"] {
            let builder = || builder.pp(prefix);
            let ours = rowfuse_candle::rms_norm(4, 0.5, builder())?;
            same(&ours, &candle_nn::rms_norm(4, 0.5, builder())?)?;
            let ours = rowfuse_candle::layer_norm_no_bias(4, 0.5, builder())?;
            same(&ours, &candle_nn::layer_norm_no_bias(4, 0.5, builder())?)?;
            for remove_mean in [true, false] {
                let config = LayerNormConfig {
                    remove_mean,
                    ..0.5.into()
                };
                let ours = rowfuse_candle::layer_norm(4, config, builder())?;
                same(&ours, &candle_nn::layer_norm(4, config, builder())?)?;
            }
        }
        Ok(())
    })
}

#[test]
fn every_variable_of_a_new_module_gets_a_gradient() -> Result<()> {
    both_ways(|| {
        let variables = VarMap::new();
        let builder = VarBuilder::from_varmap(&variables, DType::F32, CPU);
        let first = rowfuse_candle::rms_norm(4, 1e-5, builder.pp("first"))?;
        let second = rowfuse_candle::layer_norm(4, 1e-5, builder.pp("second"))?;
        let gradients = noise(&[3, 4], 0, CPU)?
            .apply(&first)?
            .apply(&second)?
            .backward()?;
        let variables = variables.data().lock().unwrap();
        assert_eq!(variables.len(), 3);
        for name in ["first.weight", "second.weight", "second.bias"] {
            assert!(gradients.get(&variables[name]).is_some(), "{name}");
        }
        Ok(())
    })
}
