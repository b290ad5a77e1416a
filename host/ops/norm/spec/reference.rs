//! RMSNorm and LayerNorm.

use crate::{
    DType, Norm, Rounding,
    spec::reference::{Approx, Sum, round},
};

/// An exact number, or one that was computed.
pub trait Value: Copy + Into<Approx> {}

impl<T: Copy + Into<Approx>> Value for T {}

/// What all the rows of a norm share.
#[derive(Clone, Copy, Debug)]
pub struct NormDefinition<'a> {
    pub norm: Norm,
    /// The type of x in the forward and of dy in the backward, which Llama rounding rounds to.
    pub dtype: DType,
    pub eps: f32,
    pub weight: Option<&'a [f64]>,
    pub weight_offset: f32,
    pub bias: Option<&'a [f64]>,
    pub rounding: Rounding,
}

/// One row of the forward.
#[derive(Clone, Debug)]
pub struct ForwardRow {
    /// Before any FP8 scale.
    pub y: Vec<Approx>,
    /// 0 for RMSNorm.
    pub mean: Approx,
    pub rstd: Approx,
}

/// One row of the backward. A [`Sum`] for each column adds up the terms of all rows.
#[derive(Clone, Debug)]
pub struct BackwardRow {
    /// The forward's result, by the statistics that were given.
    pub y: Vec<Approx>,
    pub dx: Vec<Approx>,
    pub dweight_terms: Vec<Approx>,
    pub dbias_terms: Vec<Approx>,
}

/// The sum that the norm sees. It is one f32 addition, so it has no tolerance.
pub fn add_residual(x: &[f64], residual: &[f64], sum_dtype: DType) -> Vec<f64> {
    let add = |(&x, &residual)| round(sum_dtype, f64::from(x as f32 + residual as f32));
    x.iter().zip(residual).map(add).collect()
}

impl NormDefinition<'_> {
    /// A norm with no weight or bias.
    pub fn new(norm: Norm, dtype: DType, eps: f32) -> Self {
        Self {
            norm,
            dtype,
            eps,
            weight: None,
            weight_offset: 0.0,
            bias: None,
            rounding: Rounding::Single,
        }
    }

    /// The mean and rstd of a row.
    pub fn statistics(&self, x: &[impl Value]) -> (Approx, Approx) {
        let mean = self.centre_of(x.iter().map(|&x| x.into()));
        let centred = x.iter().map(|&x| self.centred(x, mean));
        let variance = mean_of(centred.map(|x| x * x));
        (mean, (variance + f64::from(self.eps)).rsqrt())
    }

    /// Normalises a row. With a residual, `x` comes from [`add_residual`].
    pub fn forward(&self, x: &[impl Value]) -> ForwardRow {
        let (mean, rstd) = self.statistics(x);
        let y = (0..x.len()).map(|at| self.affine(self.centred(x[at], mean) * rstd, at));
        let y = y.collect();
        ForwardRow { y, mean, rstd }
    }

    /// The gradients of a row, from the `mean` and `rstd` that the kernel is given.
    pub fn backward(
        &self,
        x: &[impl Value],
        dy: &[impl Value],
        mean: f64,
        rstd: f64,
        dsum: Option<&[f64]>,
    ) -> BackwardRow {
        let columns = || 0..x.len();
        let mean = Approx::computed(mean, 0.0, 1.0);
        let normed: Vec<_> = x.iter().map(|&x| self.centred(x, mean) * rstd).collect();
        let dnormed = columns().map(|at| self.weighted(dy[at].into(), at));
        let dnormed: Vec<_> = dnormed.collect();

        let along_x = mean_of(columns().map(|at| dnormed[at] * normed[at]));
        let along_ones = self.centre_of(dnormed.iter().copied());
        let dx = columns().map(|at| {
            let dx = (dnormed[at] - normed[at] * along_x - along_ones) * rstd;
            dsum.map_or(dx, |dsum| dx + dsum[at])
        });
        let dweight_terms = columns().map(|at| self.as_weight_sees(normed[at]) * dy[at]);
        BackwardRow {
            y: columns().map(|at| self.affine(normed[at], at)).collect(),
            dx: dx.collect(),
            dweight_terms: dweight_terms.collect(),
            dbias_terms: dy.iter().map(|&dy| dy.into()).collect(),
        }
    }

    fn centre_of(&self, values: impl ExactSizeIterator<Item = Approx>) -> Approx {
        match self.norm {
            Norm::Rms => Approx::exact(0.0),
            Norm::Layer => mean_of(values),
        }
    }

    fn centred(&self, x: impl Value, mean: Approx) -> Approx {
        match self.norm {
            Norm::Rms => x.into(),
            Norm::Layer => x.into() - mean,
        }
    }

    fn affine(&self, normed: Approx, column: usize) -> Approx {
        let weighted = self.weighted(self.as_weight_sees(normed), column);
        self.bias.map_or(weighted, |bias| weighted + bias[column])
    }

    fn as_weight_sees(&self, normed: Approx) -> Approx {
        match self.rounding {
            Rounding::Single => normed,
            Rounding::Llama => normed.rounded_to(self.dtype),
        }
    }

    fn weighted(&self, value: Approx, column: usize) -> Approx {
        match self.weight {
            Some(weight) => value * f64::from(weight[column] as f32 + self.weight_offset),
            None => value,
        }
    }
}

fn mean_of(values: impl ExactSizeIterator<Item = Approx>) -> Approx {
    let count = values.len() as f64;
    Sum::of(values) / count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        DType::*,
        spec::reference::{compare, slopes::*},
    };
    use proptest::{prelude::*, sample::select};

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn a_norms_gradients_are_its_slopes(
            norm in select(&[Norm::Rms, Norm::Layer][..]),
            (x, weight, bias, dy) in (row(), row(), row(), row()),
        ) {
            let plain = NormDefinition { weight_offset: 1.0, ..NormDefinition::new(norm, F32, 0.25) };
            let projected = |x: &[f64], weight: &[f64], bias: &[f64]| {
                let y = NormDefinition { weight: Some(weight), bias: Some(bias), ..plain }.forward(x).y;
                y.iter().zip(&dy).map(|(y, dy)| y.value * dy).sum()
            };
            let (mean, rstd) = plain.statistics(&x);
            let weighted = NormDefinition { weight: Some(&weight), ..plain };
            let row = weighted.backward(&x, &dy, mean.value, rstd.value, None);
            prop_assert!(agree(&row.dx, &slopes(&x, |x| projected(x, &weight, &bias))));
            prop_assert!(agree(&row.dweight_terms, &slopes(&weight, |weight| projected(&x, weight, &bias))));
            prop_assert!(agree(&row.dbias_terms, &slopes(&bias, |bias| projected(&x, &weight, bias))));
        }
    }

    #[test]
    fn a_16_bit_output_must_be_the_nearest_value() {
        let y = NormDefinition::new(Norm::Rms, Bf16, 0.0)
            .forward(&[1.0, 3.0])
            .y;
        assert_eq!(compare(Bf16, &y, &[0.447265625, 1.34375]), Ok(()));
        for neighbour in [0.4453125, 0.44921875] {
            assert!(compare(Bf16, &y, &[neighbour, 1.34375]).is_err());
        }
    }

    #[test]
    fn an_f32_output_must_have_five_digits() {
        let x: Vec<_> = (1..=4096).map(f64::from).collect();
        let y = NormDefinition::new(Norm::Rms, F32, 0.0).forward(&x).y;
        assert!(y.iter().all(|y| y.error < 3e-6 * y.value));
    }
}
