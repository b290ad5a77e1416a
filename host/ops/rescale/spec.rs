//! A rescaling's reference and cases.

use super::raw::Rescale;
use crate::spec::{Call, Case, Expected, Inputs, Kind, Spec, Table, reference::Approx};

pub static KINDS: &[Kind] = &[&Rescaling];

struct Rescaling;

impl Spec for Rescaling {
    fn name(&self) -> &'static str {
        "rescale"
    }

    fn blank(&self) -> Call {
        Box::new(Rescale::new(
            Case::PLACEHOLDER,
            Case::ARRAY,
            Case::PLACEHOLDER,
        ))
    }

    fn expect(&self, _: &Case, inputs: &Inputs) -> Expected {
        let (mut expected, factor) = (Expected::default(), inputs.values["factor"][0]);
        expected.add(
            "y",
            inputs.values["x"]
                .iter()
                .map(|&x| Approx::exact(x) * factor),
        );
        expected
    }

    fn cases(&'static self, table: &mut Table) {
        table.add_option(self, "factor-of-one", |case| case.holding("factor", 1.0));
        table.add_option(self, "factor-of-one-in-place", |case| {
            case.holding("factor", 1.0).in_place("y", "x")
        });
    }
}
