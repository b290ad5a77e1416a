//! The checker must fail. Each test runs a right kernel, and spoils one thing.

use rowfuse::{
    Architecture, Buffer,
    DType::F32,
    Device, Norm, Result, Stream,
    check::{Case, Runner, Strides, Tester, kind},
    raw::{Matrix, NormForward, Operation},
};
use std::cell::Cell;

const COLUMNS: usize = 24;

fn simulator() -> Device {
    Device::simulator(Architecture::Sm90, 0)
}

/// Two rows, with a gap after each row of y.
fn case() -> Case {
    let case = Case::usual(kind("rms-fwd"), F32, 2, COLUMNS);
    case.laid_out("y", Strides::rows(COLUMNS as i64 + 1))
}

fn launch(norm: &NormForward, stream: &Stream) -> Result<()> {
    // SAFETY: the operands are live, and the simulator checks every access.
    unsafe { norm.launch(stream) }
}

/// Stores one f32, as the norm of a 1 with `value` for its weight.
fn overwrite(stream: &Stream, address: u64, value: f32) -> Result<()> {
    let [x, weight] = [1.0, value].map(|value| Buffer::from_slice(stream, &[value]).unwrap());
    let single = |address| Matrix::new(address, F32, 1, 1);
    let mut norm = NormForward::new(Norm::Rms, single(x.as_raw().address), single(address), 0.0);
    norm.weight = Some(weight.as_raw());
    launch(&norm, stream)
}

/// What the checker says when `kernel` takes the place of the norm.
fn complaint(case: &Case, kernel: impl Fn(NormForward, &Stream) -> Result<()>) -> String {
    let mut tester = Tester::new(&simulator()).unwrap();
    let checked = tester.check_with(case, &|call, stream| kernel(*call.as_concrete(), stream));
    format!("{:#}", checked.unwrap_err())
}

fn complaint_after_store(place: fn(&NormForward) -> u64, value: f32) -> String {
    complaint(&case(), |norm, stream| {
        launch(&norm, stream)?;
        overwrite(stream, place(&norm), value)
    })
}

#[track_caller]
fn assert_says(complaint: String, words: &str) {
    assert!(complaint.contains(words), "{complaint}");
}

#[test]
fn the_unspoilt_case_passes() {
    Tester::new(&simulator()).unwrap().check(&case()).unwrap();
}

#[test]
fn one_wrong_element_fails() {
    for value in [1234.0, f32::NAN, f32::INFINITY] {
        let complaint = complaint_after_store(|norm| norm.y.address + 4 * 5, value);
        assert_says(complaint, "y differs from the reference: element 5 ");
    }
    let complaint = complaint_after_store(|norm| norm.rstd.unwrap().address + 4, 0.0);
    assert_says(complaint, "rstd differs from the reference: element 1 ");
}

#[test]
fn an_error_in_the_fifth_digit_fails() {
    let complaint = complaint(&case().holding("weight", 1.0), |mut norm, stream| {
        norm.weight_offset = 1e-5;
        launch(&norm, stream)
    });
    assert_says(complaint, "y differs from the reference");
}

#[test]
fn a_write_to_a_guard_a_gap_or_an_input_fails() {
    let before = complaint_after_store(|norm| norm.y.address - 4, 0.0);
    assert_says(before, "stray write: byte -4 from the start of y");
    let gap = complaint_after_store(|norm| norm.y.address + 4 * 24, 0.0);
    assert_says(gap, "stray write: byte 96 from the start of y");
    let after = complaint_after_store(|norm| norm.y.address + 4 * 49, 0.0);
    assert_says(after, "stray write: byte 196 from the start of y");
    let input = complaint_after_store(|norm| norm.x.address, 0.0);
    assert_says(input, "from the start of x");
}

#[test]
fn an_output_that_is_never_written_fails() {
    assert_says(
        complaint(&case(), |_, _| Ok(())),
        "rstd differs from the reference",
    );
    // Here the first poison is the right result.
    let all_nan = case().holding("x", f64::NAN);
    assert_says(complaint(&all_nan, |_, _| Ok(())), "a second call differs");
}

#[test]
fn a_last_bit_that_changes_between_calls_fails() {
    let exact = case()
        .holding("x", 1.0)
        .holding("weight", 1.0)
        .setting(|it: &mut NormForward| it.eps = 0.0);
    let next = Cell::new(1.0_f32);
    let complaint = complaint(&exact, |norm, stream| {
        launch(&norm, stream)?;
        overwrite(stream, norm.y.address, next.replace(next.get().next_up()))
    });
    assert_says(complaint, "a second call differs: element 0 of y");
}

#[test]
fn a_row_that_depends_on_its_batch_fails() {
    let invariant = case().set(|case| case.excerpts.push(1..2));
    let complaint = complaint(&invariant, |mut norm, stream| {
        norm.weight_offset = if norm.x.rows == 1 { 1e-6 } else { 0.0 };
        launch(&norm, stream)
    });
    assert_says(complaint, "rows 1..2 differ in a call of their own");
}

#[test]
fn a_read_past_an_operand_fails() {
    let complaint = complaint(&case(), |norm, stream| {
        let scratch = Buffer::<f32>::zeros(stream, 1)?;
        let single = |address| Matrix::new(address, F32, 1, 1);
        let past_x = single(norm.x.address + 4 * 2 * COLUMNS as u64);
        let stray = NormForward::new(Norm::Rms, past_x, single(scratch.as_raw().address), 0.0);
        launch(&stray, stream)?;
        launch(&norm, stream)
    });
    assert_says(complaint, "the simulator stopped");
}

#[test]
fn a_runner_reports_a_wrong_stated_result_and_the_entries_it_missed() {
    let cases = [
        case(),
        case()
            .giving("y", 7.0)
            .set(|case| case.name = "wrong".into()),
    ];
    let report = Runner::default().run(&simulator(), &cases).unwrap();
    assert_eq!((report.cases_run, report.failures.len()), (2, 1));
    assert_says(
        report.failures[0].to_string(),
        "FAILED wrong: y differs from the stated result",
    );
    assert!(
        report
            .missed
            .iter()
            .any(|entry| entry.starts_with("cross_entropy"))
    );
}
