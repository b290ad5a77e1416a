//! The autotuner and its cache, on the simulator and on a GPU where there is one.
#![cfg(feature = "sim")]

use rowfuse::{
    Architecture, Buffer, DType, Device, Error, Norm, Plan, Result, Schedule, Stream,
    raw::{
        Array, CrossEntropy, CrossEntropyBackward, Matrix, NormBackward, NormForward, Operation,
    },
    timing::{ColdTimer, Effort},
    tune::{
        Tunable, Tuner,
        cache::{self, Cache, Entry, Key},
    },
};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

const VERSION_1: &str = include_str!("data/plans-v1.json");

fn simulator() -> Stream {
    Stream::new(&Device::simulator(Architecture::Sm90, 0)).unwrap()
}

/// A forward on memory that does not exist, which the tuner must not mind.
fn forward(columns: usize) -> NormForward {
    let matrix = |address| Matrix::new(address, DType::F16, 4, columns);
    NormForward::new(Norm::Rms, matrix(1 << 20), matrix(2 << 20), 1e-6)
}

fn cache_path() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("plans.json");
    (folder, path)
}

fn entries(path: &Path) -> Vec<Entry> {
    cache::parse(&fs::read(path).unwrap()).unwrap()
}

fn assert_tunes(operation: &impl Tunable, stream: &Stream) -> Result<()> {
    let (tuner, device) = (Tuner::without_cache(), stream.device());
    assert_eq!(tuner.cached(operation, device)?, None);
    let tuning = tuner.tune(operation, stream)?;
    assert_eq!(tuning.default, operation.plan(device)?);
    assert!(tuning.trials.len() > 1);
    let time = |plan| {
        let mut finalists = tuning.trials.iter().filter(|trial| trial.finalist);
        finalists.find(|trial| trial.plan == plan).unwrap().time
    };
    assert!(Duration::ZERO < time(tuning.best) && time(tuning.best) <= time(tuning.default));
    assert_eq!(tuner.cached(operation, device)?, Some(tuning.best));
    Ok(())
}

fn assert_every_operation_tunes_and_keeps_its_operands(stream: &Stream) -> Result<()> {
    const ROWS: usize = 6;
    const COLUMNS: usize = 1001;
    let contents: Vec<_> = (0..1 << 18).map(|index| (index % 251) as u8).collect();
    let memory = Buffer::from_slice(stream, &contents)?;
    let at = |slot: u64| memory.as_raw().address + (slot << 15);
    let matrix = |address| Matrix::new(address, DType::Bf16, ROWS, COLUMNS);
    let floats = |slot, len| Array::new(at(slot) + 4, DType::F32, len);
    let indices = Array::new(at(7), DType::I64, ROWS);
    let x = matrix(at(0) + 2);

    let mut in_place = NormForward::new(Norm::Layer, x, x, 1e-6);
    (in_place.residual, in_place.sum) = (Some(matrix(at(1))), Some(matrix(at(1))));
    (in_place.weight, in_place.rstd) = (Some(floats(2, COLUMNS)), Some(floats(3, ROWS)));
    assert_tunes(&in_place, stream)?;

    let slice = |index: u64| matrix(at(0) + 2048 * index).with_row_stride(2048);
    assert_tunes(
        &NormForward::new(Norm::Rms, slice(0), slice(1), 1e-6),
        stream,
    )?;

    let upside_down = matrix(at(1)).with_row_stride(-(COLUMNS as i64));
    let mut gather = NormForward::new(Norm::Rms, upside_down, matrix(at(2)), 1e-6);
    gather.row_indices = Some(indices);
    assert_tunes(&gather, stream)?;

    let dy = matrix(at(1));
    let mut backward = NormBackward::new(Norm::Rms, x, dy, floats(2, ROWS), dy);
    (backward.weight, backward.dweight) = (Some(floats(3, COLUMNS)), Some(floats(4, COLUMNS)));
    backward.workspace = Some(Array::new(at(5), DType::U8, 1 << 15));
    assert_tunes(&backward, stream)?;

    let mut loss = CrossEntropy::new(x, indices, floats(1, 1));
    loss.gradient = Some(x);
    assert_tunes(&loss, stream)?;
    assert_tunes(
        &CrossEntropyBackward::new(x, indices, floats(1, ROWS), x),
        stream,
    )?;

    assert!(memory.to_vec(stream)? == contents);
    Ok(())
}

/// The simulator also stops any access outside the scratch, and any read of what was not filled.
#[test]
fn the_simulator_tunes() -> Result<()> {
    assert_every_operation_tunes_and_keeps_its_operands(&simulator())
}

#[test]
fn a_gpu_tunes_if_there_is_one() -> Result<()> {
    let stream = match Device::cuda(0) {
        Err(Error::NoDevice { reason }) => {
            eprintln!("The GPU test of tuning DID NOT RUN: {reason}.");
            return Ok(());
        }
        device => Stream::new(&device?)?,
    };
    assert_every_operation_tunes_and_keeps_its_operands(&stream)?;
    assert_nothing_is_tuned_during_a_capture(&stream)
}

#[test]
fn the_schedule_that_was_asked_for_is_kept_and_bad_operands_are_refused() -> Result<()> {
    let (tuner, stream, mut operation) = (Tuner::without_cache(), simulator(), forward(512));
    for schedule in [Schedule::Tiled, Schedule::Persistent, Schedule::Gather] {
        operation.options.schedule = schedule;
        assert_eq!(tuner.plan(&operation, &stream)?.schedule, schedule);
    }
    operation.y.rows = 0;
    assert_eq!(
        tuner.plan(&operation, &stream).unwrap_err().argument(),
        Some("y")
    );
    operation.x.rows = 0;
    assert_eq!(tuner.plan(&operation, &stream)?.schedule, Schedule::Gather);
    Ok(())
}

fn assert_nothing_is_tuned_during_a_capture(stream: &Stream) -> Result<()> {
    let memory = Buffer::<f32>::zeros(stream, 4096)?;
    let x = Matrix::new(memory.as_raw().address, DType::F32, 4, 1024);
    let (tuner, operation) = (
        Tuner::without_cache(),
        NormForward::new(Norm::Rms, x, x, 1e-6),
    );
    let mut calls = 0;
    let captured = |_| {
        calls += 1;
        // The timer makes its first call before the capture begins.
        if calls == 1 {
            return Ok(());
        }
        assert_eq!(
            tuner.plan(&operation, stream)?,
            operation.plan(stream.device())?
        );
        assert_eq!(
            tuner.tune(&operation, stream).unwrap_err().argument(),
            Some("stream")
        );
        // SAFETY: `memory` outlives the replays.
        unsafe { operation.launch(stream) }
    };
    let effort = Effort {
        warmup: Duration::ZERO,
        measure: Duration::ZERO,
    };
    // SAFETY: as above.
    unsafe { ColdTimer::new(stream.device())?.time(stream, effort, 1, captured)? };
    assert_eq!(calls, 2);
    assert_eq!(tuner.cached(&operation, stream.device())?, None);
    Ok(())
}

#[test]
fn a_stored_plan_serves_only_its_own_device_build_and_problem_and_only_if_legal() -> Result<()> {
    let (stream, operation) = (simulator(), forward(512));
    let (_folder, path) = cache_path();
    let best = Tuner::with_cache(&path).plan(&operation, &stream)?;
    let cached = |operation| Tuner::with_cache(&path).cached(&operation, stream.device());
    assert_eq!(
        (cached(operation)?, cached(forward(520))?),
        (Some(best), None)
    );

    let key = entries(&path).remove(0).key;
    assert_eq!(key.device, "CPU simulator");
    let store_alone = |key: &Key, plan: Plan| {
        fs::remove_file(&path).unwrap();
        Cache::new(path.clone()).put(key, plan);
    };
    let changes: [fn(&mut Key); 4] = [
        |key| key.device.push('2'),
        |key| key.multiprocessors += 1,
        |key| key.architecture = "sm_80".into(),
        |key| key.kernel_build.push('0'),
    ];
    for change in changes {
        let mut other = key.clone();
        change(&mut other);
        store_alone(&other, best);
        assert_eq!(cached(operation)?, None, "{other:?}");
    }

    let mut illegal = best;
    illegal.threads = 33;
    store_alone(&key, illegal);
    assert_eq!(cached(operation)?, None);
    let retuned = Tuner::with_cache(&path).plan(&operation, &stream)?;
    assert_eq!(
        (cached(operation)?, entries(&path).len()),
        (Some(retuned), 1)
    );
    Ok(())
}

/// The key that the tuner stores `operation` under.
fn stored_problem(operation: &impl Tunable) -> Result<String> {
    let (_folder, path) = cache_path();
    Tuner::with_cache(&path).plan(operation, &simulator())?;
    Ok(entries(&path).remove(0).key.problem)
}

#[test]
fn problems_that_want_other_plans_have_other_keys() -> Result<()> {
    let gather = |x: fn(Matrix) -> Matrix| {
        let mut operation = forward(63);
        operation.options.schedule = Schedule::Gather;
        operation.options.batch_invariant = true;
        operation.x = x(operation.x);
        stored_problem(&operation)
    };
    let dense = gather(|x| x)?;
    assert!(dense.starts_with("NormForward f16 4x63 "), "{dense}");
    assert_eq!(
        gather(|x| x.with_row_stride(1).with_column_stride(4))?,
        format!("{dense} column_stride=4")
    );
    assert_eq!(
        gather(|x| Matrix::new(x.address, x.dtype, 2, 63).with_slabs(2, 1000))?,
        format!("{dense} slab_rows=2")
    );

    let NormForward { x, y, .. } = forward(64);
    let array = |megabytes: u64, dtype, len| Array::new(megabytes << 20, dtype, len);
    let plain = CrossEntropy::new(x, array(3, DType::I64, 4), array(4, DType::F32, 1));
    let mut capped = plain;
    capped.loss_options.softcap = Some(30.0);
    assert_ne!(stored_problem(&plain)?, stored_problem(&capped)?);

    let mut lean = NormBackward::new(Norm::Rms, x, y, array(3, DType::F32, 4), y);
    lean.dweight = Some(array(4, DType::F32, 64));
    let mut roomy = lean;
    roomy.dbias = Some(array(5, DType::F32, 64));
    assert_ne!(stored_problem(&lean)?, stored_problem(&roomy)?);
    Ok(())
}

#[test]
fn version_1_opens_whole_and_survives_a_write() -> Result<()> {
    let (_folder, path) = cache_path();
    fs::write(&path, VERSION_1).unwrap();
    let before = entries(&path);
    let plan = |entry: &Entry| Cache::new(path.clone()).get(&entry.key).unwrap();
    let teams = before
        .iter()
        .map(plan)
        .map(|plan| (plan.schedule, plan.teams, plan.threads));
    assert!(teams.eq([(Schedule::Tiled, 1, 256), (Schedule::Persistent, 8, 64)]));

    Tuner::with_cache(&path).plan(&forward(512), &simulator())?;
    assert_eq!(
        (&entries(&path)[..2], entries(&path).len()),
        (&before[..], 3)
    );
    Ok(())
}

const PROBLEMS_EACH: usize = 10;
const PROCESS_INDEX: &str = "ROWFUSE_TEST_PROCESS";

/// Tunes problems that no other process has, with the default cache.
#[test]
#[ignore = "other tests run it as a child process"]
fn child_process() {
    let Ok(index) = env::var(PROCESS_INDEX) else {
        return;
    };
    let (tuner, stream) = (Tuner::new(), simulator());
    let first = 1 + PROBLEMS_EACH * index.parse::<usize>().unwrap();
    for operation in (first..first + PROBLEMS_EACH).map(forward) {
        let plan = tuner.plan(&operation, &stream).unwrap();
        assert_eq!(tuner.cached(&operation, stream.device()), Ok(Some(plan)));
    }
}

/// Runs `count` child processes at once on the cache at `path`, and returns their warnings.
fn tune_in_processes(path: &Path, count: usize) -> String {
    let spawn = |index: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["child_process", "--ignored", "--nocapture"]);
        command
            .env(PROCESS_INDEX, index.to_string())
            .env("ROWFUSE_TUNE_CACHE", path);
        command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = (0..count).map(spawn).collect();
    let warnings = children.into_iter().map(|child| {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    });
    warnings.collect()
}

#[test]
fn processes_that_share_a_cache_lose_no_entry() {
    let (_folder, path) = cache_path();
    assert_eq!(tune_in_processes(&path, 6), "");
    assert_eq!(entries(&path).len(), 6 * PROBLEMS_EACH);
}

#[test]
fn a_damaged_cache_is_kept_aside_with_a_warning() {
    let (_folder, path) = cache_path();
    let damage = [("damaged", &VERSION_1[..200]), ("damaged-2", "")];
    for (_, text) in damage {
        fs::write(&path, text).unwrap();
        let warnings = tune_in_processes(&path, 1);
        assert_eq!(warnings.matches("it is damaged").count(), 2, "{warnings}");
        assert_eq!(entries(&path).len(), PROBLEMS_EACH);
    }
    for (extension, text) in damage {
        assert_eq!(
            fs::read_to_string(path.with_added_extension(extension)).unwrap(),
            text
        );
    }
}

#[test]
fn a_newer_or_unwritable_cache_is_left_as_it_is_with_a_warning() {
    let (folder, path) = cache_path();
    let newer = r#"{"format": 2, "devices": {}}"#;
    fs::write(&path, newer).unwrap();
    assert!(tune_in_processes(&path, 1).contains("it has format 2"));
    assert!(tune_in_processes(&path.join("below-a-file"), 1).contains("not writing"));
    assert!(tune_in_processes(folder.path(), 1).contains("not a regular file"));
    assert_eq!(fs::read_to_string(&path).unwrap(), newer);
}
