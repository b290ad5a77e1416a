//! Widths, numbers of rows, and the plans that serve them.

use crate::{
    DType::*,
    Result,
    spec::{Case, FLOATS, Kind, PlanChoice, Size, Table},
};

/// Around each width at which a row outgrows an access, a warp, a block or a cluster.
const WIDTHS: &[usize] = &[
    1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 64, 96, 127, 128, 255, 256, 257, 512, 768, 1023, 1024,
    2049, 4096, 5120, 8192, 12288, 16384, 17389, 32768, 65536, 65537, 131_072, 262_144, 262_145,
    1_048_579,
];

/// Enough rows that a persistent block takes several, and shapes that fill a GPU.
const BATCHES: &[(usize, usize)] = &[
    (1, 264),
    (33, 40),
    (301, 64),
    (1031, 5),
    (130, 523),
    (70_001, 8),
    (20_011, 72),
    (3001, 1024),
    (1201, 1027),
    (601, 4096),
    (281, 8200),
    (141, 16384),
    (37, 65536),
];

/// `first_turn` makes the types fall on other shapes for each kind.
pub fn add(table: &mut Table, kind: Kind, first_turn: usize) -> Result<()> {
    let widths = WIDTHS
        .iter()
        .map(|&columns| (if columns < 20_000 { 3 } else { 2 }, columns));
    for (turn, (rows, columns)) in widths.chain(BATCHES.iter().copied()).enumerate() {
        for (place, dtype) in FLOATS.into_iter().enumerate() {
            let has_turn = (first_turn + turn) % FLOATS.len() == place;
            let size = if has_turn { Size::Medium } else { Size::Large };
            // The reference's time goes on the largest shapes, so they have one type.
            if has_turn || rows * columns < 600_000 {
                for case in table.schedules(&Case::usual(kind, dtype, rows, columns)) {
                    table.add(size, "shape", case);
                }
            }
        }
    }
    every_candidate(table, Size::Medium, &Case::usual(kind, Bf16, 19, 520))?;
    every_candidate(table, Size::Medium, &Case::full(kind, F32, 19, 203))?;
    every_candidate(table, Size::Large, &Case::usual(kind, F16, 277, 333))?;
    every_candidate(table, Size::Large, &Case::usual(kind, Bf16, 5, 16392))?;
    every_candidate(table, Size::Large, &Case::full(kind, Bf16, 5, 9001))?;
    Ok(())
}

/// Whatever the autotuner may pick must be right.
fn every_candidate(table: &mut Table, size: Size, case: &Case) -> Result<()> {
    for index in 0..case.unplaced().candidates(table.device)?.len() {
        let case = case
            .clone()
            .set(|it| it.plan = PlanChoice::Candidate(index));
        table.add(size, "plan", case);
    }
    Ok(())
}
