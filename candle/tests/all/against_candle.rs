use crate::{
    CPU,
    agreement::{DTYPES, LAYOUTS, Layout, check, close, noise},
    both_ways, cases,
    llama::{Config, Operations, Trainer, check_same_losses},
};
use candle_core::{DType, Module, Result, Tensor, Var};
use candle_nn::Activation;
use rowfuse_candle::{on_simulator, ops, rotary_emb};

#[test]
fn every_operation_agrees_in_every_layout_and_dtype() -> Result<()> {
    both_ways(|| {
        for (first, case) in cases::all(6).iter().enumerate() {
            for (at, layout) in LAYOUTS.into_iter().enumerate() {
                check(case, DTYPES[(first + at) % DTYPES.len()], layout, CPU)?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_kernel_adds_one_node_to_the_graph_even_after_a_copy() -> Result<()> {
    for case in cases::all(16) {
        let nodes = on_simulator(|| check(&case, DType::F32, Layout::TransposedRows, CPU))?;
        // candle's mean is a scalar's division.
        let expected = 1 + usize::from(case.name == "cross_entropy of 16");
        assert_eq!(nodes, expected, "{}", case.name);
        assert!(check(&case, DType::F64, Layout::Contiguous, CPU)? > 1);
    }
    Ok(())
}

#[test]
fn rotations_are_those_of_candles_fused_kernels() -> Result<()> {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let pairs: [(Rope, Rope); 3] = [
        (rotary_emb::rope, candle_nn::rotary_emb::rope),
        (rotary_emb::rope_i, candle_nn::rotary_emb::rope_i),
        (rotary_emb::rope_thd, candle_nn::rotary_emb::rope_thd),
    ];
    let x = noise(&[2, 3, 3, 8], 0, CPU)?;
    both_ways(|| {
        for dims in [&[5, 4][..], &[2, 3, 4]] {
            let (cos, sin) = (noise(dims, 1, CPU)?, noise(dims, 2, CPU)?);
            for (ours, candle) in pairs {
                close(&ours(&x, &cos, &sin)?, &candle(&x, &cos, &sin)?, 1e-6)?;
            }
        }
        Ok(())
    })
}

#[test]
fn trained_tables_get_their_gradient() -> Result<()> {
    let (x, sin) = (noise(&[1, 2, 3, 4], 0, CPU)?, noise(&[3, 2], 1, CPU)?);
    let cos = Var::from_tensor(&noise(&[3, 2], 2, CPU)?)?;
    let expected = crate::gradient(&candle_nn::rotary_emb::rope_slow(&x, &cos, &sin)?, &cos)?;
    both_ways(|| {
        let found = crate::gradient(&rotary_emb::rope(&x, &cos, &sin)?, &cos)?;
        close(&found, &expected, 1e-6)
    })
}

#[test]
fn each_activation_means_what_it_does_in_candle() -> Result<()> {
    use Activation::*;
    let (gate, up) = ((noise(&[2, 8], 0, CPU)? * 4.0)?, noise(&[2, 8], 1, CPU)?);
    both_ways(|| {
        for activation in [Silu, Swish, Gelu, NewGelu, GeluPytorchTanh, Relu2, Sigmoid] {
            let expected = (activation.forward(&gate)? * &up)?;
            close(&ops::glu(&gate, &up, activation)?, &expected, 1e-5)?;
        }
        Ok(())
    })
}

#[test]
fn a_llama_trains_to_the_same_losses() -> Result<()> {
    let losses = |operations| -> Result<Vec<f32>> {
        let mut trainer = Trainer::new(&Config::TINY, operations, DType::F32, CPU)?;
        (0..4).map(|_| trainer.step()).collect()
    };
    let expected = losses(Operations::CANDLE)?;
    both_ways(|| check_same_losses(&expected, &losses(Operations::ROWFUSE)?, 1e-4).map(drop))
}
