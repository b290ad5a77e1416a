//! A Llama that learns to count, with the operations of either library.

use crate::agreement::noise;
use candle_core::{D::Minus1, DType, Device, Result, Tensor, Var, bail};
use candle_nn::{Activation, AdamW, Optimizer};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    layers: usize,
    width: usize,
    heads: usize,
    mlp_width: usize,
    vocabulary: usize,
    batch: usize,
    positions: usize,
}

impl Config {
    pub const SMALL: Self = Self {
        layers: 4,
        width: 1024,
        heads: 8,
        mlp_width: 2816,
        vocabulary: 32000,
        batch: 8,
        positions: 256,
    };
    pub const TINY: Self = Self {
        layers: 1,
        width: 8,
        heads: 2,
        mlp_width: 12,
        vocabulary: 11,
        batch: 2,
        positions: 3,
    };
}

/// All that differs between the two models.
#[derive(Clone, Copy)]
pub struct Operations {
    pub name: &'static str,
    rms_norm: fn(&Tensor, &Tensor, f32) -> Result<Tensor>,
    rope: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
    glu: fn(&Tensor, &Tensor) -> Result<Tensor>,
    cross_entropy: fn(&Tensor, &Tensor) -> Result<Tensor>,
}

impl Operations {
    /// Those of candle's that have a gradient.
    pub const CANDLE: Self = Self {
        name: "candle",
        rms_norm: candle_nn::ops::rms_norm_slow,
        rope: candle_nn::rotary_emb::rope_slow,
        glu: |gate, up| gate.silu()? * up,
        // In bf16, its sums over the classes and the rows would lose most of their terms.
        cross_entropy: |logits, targets| {
            candle_nn::loss::cross_entropy(&logits.to_dtype(DType::F32)?, targets)
        },
    };
    pub const ROWFUSE: Self = Self {
        name: "rowfuse",
        rms_norm: rowfuse_candle::ops::rms_norm,
        rope: rowfuse_candle::rotary_emb::rope,
        glu: |gate, up| rowfuse_candle::ops::glu(gate, up, Activation::Silu),
        cross_entropy: |logits, targets| {
            rowfuse_candle::loss::cross_entropy_with(logits, targets, Default::default())
        },
    };
}

/// Each matrix is inputs by outputs.
struct Layer {
    norms: [Tensor; 2],
    attention: [Tensor; 4],
    mlp: [Tensor; 3],
}

pub struct Trainer {
    config: Config,
    operations: Operations,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Tensor,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
    optimizer: AdamW,
    steps: usize,
}

impl Trainer {
    /// The same config gives the same weights.
    pub fn new(
        config: &Config,
        operations: Operations,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let Config {
            width,
            mlp_width,
            vocabulary,
            positions,
            ..
        } = *config;
        let mut variables = Vec::new();
        let mut variable = |shape: &[usize]| -> Result<Tensor> {
            let values = match shape {
                [_] => Tensor::ones(shape, dtype, device)?,
                _ => (noise(shape, variables.len(), device)? / (width as f64).sqrt())?,
            };
            let variable = Var::from_tensor(&values.to_dtype(dtype)?)?;
            variables.push(variable.clone());
            Ok(variable.into_inner())
        };
        let mut layers = Vec::new();
        for _ in 0..config.layers {
            let (square, wide) = ([width, width], [width, mlp_width]);
            layers.push(Layer {
                norms: [variable(&[width])?, variable(&[width])?],
                attention: [
                    variable(&square)?,
                    variable(&square)?,
                    variable(&square)?,
                    variable(&square)?,
                ],
                mlp: [
                    variable(&wide)?,
                    variable(&wide)?,
                    variable(&[mlp_width, width])?,
                ],
            });
        }

        let pairs = width / config.heads / 2;
        let table = |columns: usize, entry: &dyn Fn(f32, f32) -> f32| {
            let entries = (0..positions * columns)
                .map(|at| entry((at / columns) as f32, (at % columns) as f32));
            Tensor::from_iter(entries, device)?
                .reshape((positions, columns))?
                .to_dtype(dtype)
        };
        let angle = |position: f32, pair: f32| position * 1e4f32.powf(-pair / pairs as f32);
        Ok(Self {
            config: *config,
            operations,
            embedding: variable(&[vocabulary, width])?,
            layers,
            norm: variable(&[width])?,
            head: variable(&[width, vocabulary])?,
            cos: table(pairs, &|position, pair| angle(position, pair).cos())?,
            sin: table(pairs, &|position, pair| angle(position, pair).sin())?,
            mask: table(positions, &|query, key| {
                if key > query { -1e4 } else { 0.0 }
            })?,
            optimizer: AdamW::new_lr(variables, 0.2 / width as f64)?,
            steps: 0,
        })
    }

    /// Trains on one batch, and returns its loss. Each token is followed by the next number.
    pub fn step(&mut self) -> Result<f32> {
        let Config {
            batch,
            positions,
            vocabulary,
            ..
        } = self.config;
        let tokens = |first: usize| {
            let tokens = (first..first + batch * positions).map(|at| (at % vocabulary) as u32);
            Tensor::from_iter(tokens, self.head.device())
        };
        let logits = self.logits(&tokens(self.steps)?)?;
        let loss = (self.operations.cross_entropy)(&logits, &tokens(self.steps + 1)?)?;
        self.optimizer.backward_step(&loss)?;
        self.steps += 1;
        loss.to_scalar()
    }

    fn logits(&self, tokens: &Tensor) -> Result<Tensor> {
        let norm = |x: &Tensor, weight| (self.operations.rms_norm)(x, weight, 1e-5);
        let mut x = self.embedding.index_select(tokens, 0)?;
        for layer in &self.layers {
            x = (&x + self.attend(&norm(&x, &layer.norms[0])?, &layer.attention)?)?;
            let (h, [gate, up, down]) = (norm(&x, &layer.norms[1])?, &layer.mlp);
            x = (x + (self.operations.glu)(&h.matmul(gate)?, &h.matmul(up)?)?.matmul(down)?)?;
        }
        norm(&x, &self.norm)?.matmul(&self.head)
    }

    fn attend(&self, x: &Tensor, [query, key, value, out]: &[Tensor; 4]) -> Result<Tensor> {
        let Config {
            batch,
            positions,
            heads,
            ..
        } = self.config;
        let project = |weight| {
            x.matmul(weight)?
                .reshape((batch, positions, heads, ()))?
                .transpose(1, 2)
        };
        let rotate = |weight| (self.operations.rope)(&project(weight)?, &self.cos, &self.sin);
        let (q, k, v) = (rotate(query)?, rotate(key)?, project(value)?.contiguous()?);
        let scores = (q.matmul(&k.t()?)? / (q.dim(Minus1)? as f64).sqrt())?;
        let shares = candle_nn::ops::softmax(&scores.broadcast_add(&self.mask)?, Minus1)?;
        shares
            .matmul(&v)?
            .transpose(1, 2)?
            .reshape(x.shape())?
            .matmul(out)
    }
}

/// The largest gap between two runs. It fails if that is too large, or if nothing was learnt.
pub fn check_same_losses(expected: &[f32], found: &[f32], tolerance: f32) -> Result<f32> {
    let gaps = expected.iter().zip(found).map(|(a, b)| (a - b).abs());
    if !(gaps.clone().all(|gap| gap <= tolerance) && found.last() < found.first()) {
        bail!("the losses are {found:?}, but should fall as {expected:?}");
    }
    Ok(gaps.fold(0.0, f32::max))
}
