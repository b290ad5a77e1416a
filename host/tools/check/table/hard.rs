//! Inputs on which any operation may go wrong.

use crate::spec::{Case, FLOATS, Kind, Table, Values};

pub fn add(table: &mut Table, kind: Kind) {
    let (input, _) = kind.input_and_output();

    // In a wide random row, an element that is dropped or counted twice would hardly show.
    table.add_across(
        "hard/heavy-ends",
        &FLOATS,
        &[1031, 50_257],
        |dtype, columns| {
            let ends = Values::new(move |_, at| match at == 0 || at == columns - 1 {
                true => 20.0,
                false => 0.001 * (at % 7) as f64,
            });
            Case::usual(kind, dtype, 3, columns).holding(input, ends)
        },
    );

    // A row that is not finite spoils itself, and not its neighbours.
    table.add_across("hard/nan-row", &FLOATS, &[8, 75, 1032], |dtype, columns| {
        Case::usual(kind, dtype, 3, columns)
            .holding(input, Values::ending_second_row(f64::NAN, columns))
    });
}
