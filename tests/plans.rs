//! A plan that nearly suits its problem is adjusted, and gives right results.
#![cfg(feature = "cli")]

use rowfuse::{
    Architecture,
    DType::*,
    Device, Plan, Schedule,
    check::{Case, Strides, Tester, kind},
};

/// Checks the case with a changed default plan.
fn runs_with(case: Case, change: impl Fn(&mut Plan)) {
    let device = Device::simulator(Architecture::Sm90, 0);
    let outcome = Tester::new(&device)
        .unwrap()
        .check_with(&case, &|call, stream| {
            let mut call = call.clone();
            let mut plan = call.plan(&device)?;
            change(&mut plan);
            call.options_mut().plan = Some(plan);
            assert_eq!(call.plan(&device)?, plan);
            // SAFETY: the simulator checks every access.
            unsafe { call.launch(stream) }
        });
    outcome.unwrap();
}

fn forward(rows: usize, columns: usize) -> Case {
    Case::usual(kind("rms-fwd"), Bf16, rows, columns)
}

#[test]
fn more_blocks_than_fit_on_a_multiprocessor() {
    runs_with(forward(3, 4096), |plan| {
        (plan.threads, plan.teams, plan.cluster) = (512, 1, 1);
        plan.blocks_per_multiprocessor = 6;
    });
}

#[test]
fn too_few_threads_for_the_ends_of_a_row() {
    runs_with(forward(70, 47), |plan| (plan.threads, plan.teams) = (2, 32));
}

/// Some of these rows are aligned in a call of their own.
#[test]
fn few_threads_keep_a_sum_invariant() {
    let case = Case::usual(kind("rms-fwd"), F32, 17, 128).laid_out("x", Strides::rows(129));
    let case = case.set(|it| {
        it.options.batch_invariant = true;
        it.excerpts = (0..17).map(|row| row..row + 1).collect();
    });
    runs_with(case, |plan| (plan.threads, plan.teams) = (4, 8));
}

#[test]
fn too_many_stages_for_the_ends_of_a_row() {
    let case = forward(40, 8191).with(&["residual"]).typed("residual", F32);
    runs_with(case, |plan| {
        (plan.schedule, plan.stages, plan.blocks_per_multiprocessor) = (Schedule::Persistent, 4, 1);
        (plan.threads, plan.teams, plan.cluster) = (512, 1, 1);
    });
}
