//! Proves that the check before timing can fail, by spoiling what it looks at.

use super::{
    Args,
    baseline::Baseline,
    cell::Cell,
    data::Data,
    expect::{Claim, claims},
    failure::Failure,
    run_cells,
    select::Selection,
    verify::verify,
    workload::Workload,
};
use crate::{
    Architecture, DType, Device, Stream,
    raw::{Array, NormBackward, Operation},
    spec::tables::flat,
};
use std::slice;

fn parse(flags: &str) -> Args {
    use clap::{Args as _, FromArgMatches};
    let command = Args::augment_args(clap::Command::new("bench").no_binary_name(true));
    let matches = command.try_get_matches_from(flags.split_whitespace());
    Args::from_arg_matches(&matches.unwrap()).unwrap()
}

/// The cells that a command line chooses on a GPU.
pub fn cells_of(flags: &str) -> Vec<Cell> {
    Selection::parse(&parse(flags)).unwrap().cells(false)
}

fn prepare(cell: &Cell) -> (Stream, Workload) {
    let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0)).unwrap();
    let workload = Workload::new(&stream, cell, cell.calls()).unwrap();
    (stream, workload)
}

fn is_wrong<T>(verdict: Result<T, Failure>) -> bool {
    matches!(verdict, Err(Failure::Wrong(_)))
}

/// Fills a buffer of any type with bytes that are a finite number in every type.
fn overwrite(stream: &Stream, array: Array) {
    let words = (array.len * array.dtype.size()).div_ceil(4);
    let data = Data::Constant(f32::from_bits(0x7171_7171));
    // SAFETY: the array is a whole buffer of a live pool.
    unsafe { data.fill(stream, Array::new(array.address, DType::F32, words), 0) }.unwrap();
}

#[test]
fn every_claim_fails_on_an_output_that_is_wrong_or_was_not_written() {
    let mut names = Vec::new();
    for cell in cells_of("--kinds all --quant all --dtypes bf16 --shapes 20x40") {
        let (stream, mut workload) = prepare(&cell);
        let claims = workload.check(&stream).unwrap();
        let fails = |workload: &Workload, claim| {
            is_wrong(verify(workload.probe(&stream), slice::from_ref(claim), 0.0))
        };
        for claim in &claims {
            let (name, output) = match claim {
                Claim::Values { name, output, .. } => (*name, flat(*output)),
                Claim::Amax { amax, .. } => {
                    workload.check(&stream).unwrap();
                    ("amax", *amax)
                }
            };
            overwrite(&stream, output);
            assert!(fails(&workload, claim), "{cell}: {name}");
            names.push(name);
        }
        workload.reset(&stream).unwrap();
        assert!(claims.iter().all(|claim| fails(&workload, claim)), "{cell}");
    }
    let outputs = "amax dbias dweight dx gradient loss mean rstd scale_inv sum transposed y";
    for output in outputs.split(' ') {
        assert!(names.contains(&output), "no claim is about {output}");
    }
}

#[test]
fn a_weight_gradient_that_lacks_one_row_is_wrong() {
    let (stream, workload) = prepare(&cells_of("--kinds bwd --dtypes bf16 --shapes 300x64")[0]);
    let (case, call) = (&workload.calls.timed[0], &workload.set(0).timed[0]);
    let mut claims = claims(workload.probe(&stream), case, call, None).unwrap();
    claims.retain(|claim| {
        matches!(
            claim,
            Claim::Values {
                name: "dweight",
                ..
            }
        )
    });
    for (rows, wrong) in [(300, false), (299, true)] {
        let mut short: NormBackward = *call.as_concrete();
        (short.x.rows, short.dy.rows, short.dx.rows, short.rstd.len) = (rows, rows, rows, rows);
        // SAFETY: the operands are the first rows of the workload's.
        unsafe { short.launch(&stream) }.unwrap();
        assert_eq!(
            is_wrong(verify(workload.probe(&stream), &claims, 0.0)),
            wrong
        );
    }
}

#[test]
fn the_baseline_agrees_with_the_reference_and_not_on_other_data() {
    let shapes = "1x1,1x300,2x2,130x33,3x4099";
    for cell in cells_of(&format!("--suite llama --dtypes all --shapes {shapes}")) {
        let (stream, _) = prepare(&cell);
        let mut baseline = Baseline::new(&stream, &cell, cell.baseline().unwrap()).unwrap();
        let claims = baseline.claims(&stream).unwrap();
        let verdict = baseline.check(&stream, &claims);
        assert!(verdict.is_ok(), "{cell}: {verdict:?}");

        if cell.shape.columns > 2 {
            let (x, data) = baseline.workload.set(0).inputs[0];
            // SAFETY: this is one of the workload's inputs.
            unsafe { data.fill(&stream, x, 99) }.unwrap();
            assert!(is_wrong(baseline.check(&stream, &claims)), "{cell}");
        }
    }
}

#[test]
fn a_failed_cell_has_no_time_and_stops_the_run_only_on_request() {
    let mut cells = cells_of("--kinds fwd --no-fp8 --dtypes f32 --shapes 2x8,3x8,4x8");
    // Infinity times an rstd of 0 is NaN.
    cells[0].data = Data::Constant(f32::INFINITY);
    cells[1].recipe.eps = -1.0;
    let device = Device::simulator(Architecture::Sm90, 0);
    let run = |flags| run_cells(&parse(flags), &device, &cells, None).unwrap();

    let all = run("--json");
    let timed: Vec<_> = all.rows.iter().map(|row| row.ms.is_some()).collect();
    assert_eq!((all.failed, timed), (2, vec![false, false, true]));
    for (row, start) in all
        .rows
        .iter()
        .zip(["wrong result: y, row 0", "failed: `eps` is invalid"])
    {
        assert!(row.note.starts_with(start), "{}", row.note);
    }

    let first = run("--json --fail-fast");
    assert_eq!((first.failed, first.rows.len()), (1, 1));
}
