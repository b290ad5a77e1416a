//! Each test runs twice: on the simulator, and with what CPU tensors get by default.

#[path = "../../examples/compare/agreement.rs"]
mod agreement;
#[path = "../../examples/compare/cases.rs"]
mod cases;
#[path = "../../examples/compare/llama.rs"]
#[expect(dead_code, reason = "the larger model is the example's")]
mod llama;

mod against_candle;
mod known_values;
mod loss;
mod modules;
mod products;
mod refusals;

use candle_core::{Device, NdArray, Result, Tensor, Var};

const CPU: &Device = &Device::Cpu;

fn both_ways(test: impl Fn() -> Result<()>) -> Result<()> {
    test().map_err(|error| error.context("with candle's operations"))?;
    rowfuse_candle::on_simulator(test).map_err(|error| error.context("on the simulator"))
}

fn variable(values: impl NdArray) -> Result<Tensor> {
    Var::new(values, CPU).map(Var::into_inner)
}

fn expect(found: &Tensor, expected: impl NdArray) -> Result<()> {
    agreement::close(found, &Tensor::new(expected, CPU)?, 1e-5)
}

fn gradient(of: &Tensor, by: &Tensor) -> Result<Tensor> {
    Ok(of.backward()?.remove(by).expect("a gradient"))
}
