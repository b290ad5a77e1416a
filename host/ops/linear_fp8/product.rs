//! The product itself, which is a `Linear` of pairs of bytes.

use super::{Factor, raw::LinearFp8, safe::Scaling};
use crate::{
    ops::linear::{Extras, HALVES},
    raw::Linear,
};
use rowfuse_ops::product::{Product, ProductKernels, ProductLaunch};
use rowfuse_runtime::{DType, Error, Matrix, Result, TensorMaps};

rowfuse_ops::product_operation!(LinearFp8);

impl LinearFp8 {
    fn as_linear(&self) -> Result<(Linear, Extras)> {
        let factor = |names: [_; 2], values: Matrix, scales, scaling| {
            let operands = [(names[0], Some(values)), (names[1], Some(scales))];
            let found = Factor::checked(operands, scaling, [values.total_rows(), self.x.columns])?;
            found.ok_or_else(|| Error::invalid(names[0], "it is missing"))
        };
        let x = factor(["x", "x_scales"], self.x, self.x_scales, Scaling::Rows)?;
        let names = ["weight", "weight_scales"];
        let weight = factor(names, self.weight, self.weight_scales, Scaling::Blocks)?;
        let others = [
            Some(self.y.dtype),
            self.bias.map(|it| it.dtype),
            self.low_x.map(|it| it.dtype),
        ];
        let dtype = others.into_iter().flatten().find(|it| HALVES.contains(it));
        let dtype = dtype.unwrap_or(DType::Bf16);
        let mut linear = Linear::new(x.pairs(dtype), weight.pairs(dtype), self.y);
        (linear.second_y, linear.third_y) = (self.second_y, self.third_y);
        (linear.bias, linear.low_x, linear.low_weight) = (self.bias, self.low_x, self.low_weight);
        let is_empty = self.x.is_empty() || self.weight.is_empty();
        let extras = Extras {
            scales: (!is_empty).then_some([x.scales, weight.scales]),
            is_y_joined_down: self.joined_down,
            ..Extras::default()
        };
        Ok((linear, extras))
    }
}

// SAFETY: the kernels keep within the matrices that they are given.
unsafe impl ProductKernels for LinearFp8 {
    const BUILD: &'static str = crate::BUILD;

    fn product(&self) -> Result<Product> {
        let (linear, extras) = self.as_linear()?;
        let product = linear.checked(&extras)?;
        let low_rank = [("low_x", self.low_x), ("low_weight", self.low_weight)];
        let unmapped =
            (low_rank.iter()).find(|(_, it)| it.is_some_and(|it| !TensorMaps::can_map(&it)));
        match unmapped.filter(|_| extras.scales.is_some()) {
            Some((name, _)) => Err(Error::invalid(
                name,
                "it must have rows that start on multiples of 16 bytes, and a column",
            )),
            None => Ok(product),
        }
    }

    unsafe fn queue(&self, launch: &ProductLaunch) -> Result<()> {
        let (linear, extras) = self.as_linear()?;
        // SAFETY: the caller makes the same promise.
        unsafe { linear.queue_with(launch, &extras) }
    }
}
