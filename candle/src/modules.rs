//! Modules that take the place of `candle_nn`'s. Each wraps candle's own, which names and initialises
//! the weights, so checkpoints load as before.

use crate::norm::normalise;
use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};
use rowfuse::Norm;

/// [`candle_nn::LayerNorm`], fused and trainable.
#[derive(Clone, Debug)]
pub struct LayerNorm(candle_nn::LayerNorm);

impl LayerNorm {
    /// With a weight and a bias.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }

    /// With only a weight.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
    }

    /// With only a weight, and without subtracting the mean.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, eps))
    }

    /// The factor of each column.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// The term of each column.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// Whether the mean is subtracted.
    pub fn remove_mean(&self) -> bool {
        self.0.remove_mean()
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let norm = match self.remove_mean() {
            true => Norm::Layer,
            false => Norm::Rms,
        };
        normalise(norm, x, self.weight(), self.bias(), self.eps() as f32)
    }
}

impl From<candle_nn::LayerNorm> for LayerNorm {
    fn from(module: candle_nn::LayerNorm) -> Self {
        Self(module)
    }
}

/// [`candle_nn::RmsNorm`], fused and trainable.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// With this weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same function as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The factor of each column.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same as `forward`. In candle, this is the one that has a gradient.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl From<candle_nn::RmsNorm> for RmsNorm {
    fn from(module: candle_nn::RmsNorm) -> Self {
        Self(module.into_inner().into())
    }
}

/// Loads or creates the variables of [`candle_nn::layer_norm()`].
pub fn layer_norm(
    size: usize,
    config: impl Into<LayerNormConfig>,
    builder: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, builder).map(Into::into)
}

/// Loads or creates the variable of [`candle_nn::layer_norm_no_bias`].
pub fn layer_norm_no_bias(size: usize, eps: f64, builder: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, builder).map(Into::into)
}

/// Loads or creates the variable of [`candle_nn::rms_norm`].
pub fn rms_norm(size: usize, eps: f64, builder: VarBuilder) -> Result<RmsNorm> {
    candle_nn::rms_norm(size, eps, builder).map(Into::into)
}
