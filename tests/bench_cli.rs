//! `rowfuse bench` and `rowfuse info` as a user runs them, on the simulator.
#![cfg(feature = "cli")]

use rowfuse::results::{Format, Metadata, ResultFile, Row, Writer};
use std::{
    fs,
    io::{self, BufRead, BufReader},
    process::{Command, Output, Stdio},
    time::Instant,
};
use tempfile::TempDir;

const ONE_CELL: &str = "--kinds fwd --quant none --dtypes bf16 --shapes 4x64";

/// A folder to run in, which also holds the tuning cache. No GPU is visible from it.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rowfuse"));
        command.args(words.split_whitespace()).current_dir(&self.0);
        command.env("ROWFUSE_TUNE_CACHE", self.0.path().join("plans.json"));
        command
            .env("CUDA_VISIBLE_DEVICES", "")
            .env_remove("ROWFUSE_ARCH");
        command
    }

    /// Standard output and standard error, of a run that must end with `status`.
    fn run(&self, words: &str, status: i32) -> (String, String) {
        self.finish(self.command(words), status)
    }

    /// The same under a limit, which is given as to `ulimit`.
    fn run_within(&self, limit: &str, words: &str, status: i32) -> (String, String) {
        let mut shell = Command::new("bash");
        shell
            .arg("-c")
            .arg(format!("ulimit {limit} && exec \"$0\" {words}"));
        shell
            .arg(env!("CARGO_BIN_EXE_rowfuse"))
            .current_dir(&self.0);
        self.finish(shell, status)
    }

    fn finish(&self, mut command: Command, status: i32) -> (String, String) {
        let Output {
            status: found,
            stdout,
            stderr,
        } = command.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(
            found.code(),
            Some(status),
            "{command:?}\n{stdout}\n{stderr}"
        );
        (stdout, stderr)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn rows(&self, name: &str) -> Vec<Row> {
        ResultFile::open(&self.0.path().join(name)).unwrap().rows
    }
}

#[test]
fn with_no_gpu_it_says_so_and_labels_every_figure() {
    let sandbox = Sandbox::new();
    let (table, notes) = sandbox.run("bench --out a.tsv --tag first", 0);
    assert!(
        notes.contains("no usable CUDA device") && notes.contains("simulator"),
        "{notes}"
    );
    assert!(table.starts_with("CPU simulator") && table.contains("ceiling, on the simulator"));
    assert!(
        !(table + &notes).contains(['\x1b', '\r']),
        "a pipe gets clean text"
    );

    let file = sandbox.read("a.tsv");
    assert!(file.contains("# device=CPU simulator\n") && file.contains("# tag=first\n"));
    assert!(file.contains("\nkind\ttag\tdtype\tquant\tM\tN\tms\tGBs\tnote\t"));
    let rows = sandbox.rows("a.tsv");
    assert_eq!(rows.len(), 16);
    for row in rows {
        assert!(
            row.note.contains("simulator") && row.timing == "simulator",
            "{row:?}"
        );
        assert!(row.tag == "first" && row.ms > Some(0.0), "{row:?}");
    }
}

#[test]
fn every_suite_runs_and_its_figures_agree_with_each_other() {
    let sandbox = Sandbox::new();
    let (table, _) = sandbox.run("bench --suite all --shapes 5x264 --out all.json", 0);
    let rows = sandbox.rows("all.json");
    assert_eq!(rows.len(), 8 + 1 + 18 + 1 + 2 + 2 + 3);
    let close = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-9;
    for row in &rows {
        if row.suite == "products" {
            let operations = row.gflops.unwrap() * row.ms.unwrap() * 1e6;
            assert!(close(operations, f64::from(2 * 5 * 264 * 264)));
            assert!(row.kind.ends_with("_k264") && table.contains(" TFLOP/s"));
            continue;
        }
        let (ms, ceiling) = (row.ms.expect(&row.note), row.ceiling_ms.unwrap());
        assert!(close(row.ceiling_percent.unwrap(), 100.0 * ceiling / ms));
        assert!(!row.plan.is_empty());
        assert_eq!(row.baseline_ms.is_some(), row.suite == "llama");
        if let Some(schedule) = row.kind.strip_prefix("fwd_").filter(|rest| *rest != "bwd") {
            assert!(row.plan.starts_with(schedule), "{row:?}");
        }
        if row.kind == "ce" {
            let logits = 5 * 264 * 2;
            assert!(close(row.gbs.unwrap() * ms * 1e6, 2.0 * logits as f64));
            assert!(row.extra_bytes < Some(logits) && row.baseline_extra_bytes > Some(3 * logits));
        }
    }
    assert_eq!(
        table.matches("the speed of the unfused baseline").count(),
        2
    );
}

#[test]
fn every_kind_runs_at_any_shape_and_type() {
    let flags = "--kinds all --dtypes all --quant all --shapes 1x1,37x131,2x256 --json";
    let (json, _) = Sandbox::new().run(&format!("bench --device sim {flags}"), 0);
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let rows = json["rows"].as_array().unwrap();
    // Every kind and FP8 form, in three types and three shapes. Blocks suit only the last.
    // The three products have no f32.
    assert_eq!(rows.len(), 3 * (47 * 3 + 7) + 2 * 3 * 3);
    for row in rows {
        assert!(row["ms"].is_f64(), "{row}");
    }
}

#[test]
fn a_cell_that_is_too_large_is_a_row_and_the_run_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.run(
        "bench --kinds bwd --dtypes f32 --shapes 1000000x1000000,4x64 --fail-fast --out a.tsv",
        0,
    );
    let rows = sandbox.rows("a.tsv");
    assert!(rows[0].note.contains("too large") && rows[1].ms.is_some());
    assert!(
        sandbox
            .read("a.tsv")
            .contains("\t1000000\t1000000\tnan\tnan\t")
    );
}

#[test]
fn bad_usage_is_refused_and_leaves_the_file_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("kept.tsv", "earlier results");
    sandbox.run("bench --fail-below 0.9", 2);
    for (flags, message) in [
        ("--shapes 8192", "not a shape"),
        ("--shapes 0x8", "at least 1"),
        ("--shapes 99999999999999999999x8", "impossible"),
        ("--shapes ,", "no shape"),
        (
            "--dtypes bf16,fp64",
            "\"fp64\" is unknown; choose from bf16, fp16, fp32",
        ),
        ("--suite ,", "--suite is empty"),
        ("--quant int4", "\"int4\" is unknown"),
        ("--no-fwd --no-bwd", "no cell"),
        ("--suite widths --kernel layernorm", "no cell"),
        ("--rep-ms -1", "milliseconds"),
        ("--warmup-ms nan", "milliseconds"),
        ("--rep-ms 1e300", "milliseconds"),
        ("--fail-below 0.9", "--fail-below"),
        ("--device cuda", "no usable CUDA device"),
        ("--device cuda:1", "no usable CUDA device"),
        ("--device cuda:", "cuda:N"),
        ("--device cuda:-1", "cuda:N"),
        ("--device sim:0", "cuda:N"),
        ("--strict", "--strict"),
        ("--list", "--list"),
    ] {
        let (table, error) = sandbox.run(&format!("bench --out kept.tsv {flags}"), 2);
        assert!(
            table.is_empty() && error.contains(message),
            "{flags}: {error}"
        );
        assert_eq!(sandbox.read("kept.tsv"), "earlier results");
    }
}

#[test]
fn a_file_that_cannot_be_written_fails_before_the_run() {
    for path in ["absent/a.tsv", "."] {
        let (table, error) = Sandbox::new().run(&format!("bench --out {path}"), 2);
        assert!(
            table.is_empty() && error.contains("cannot write"),
            "{error}"
        );
    }
}

#[test]
fn an_interrupted_run_keeps_its_rows() {
    let sandbox = Sandbox::new();
    for name in ["a.tsv", "a.json"] {
        let mut command = sandbox.command(&format!(
            "bench --device sim --shapes 4x64,1024x4096 --out {name}"
        ));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("4x64")));
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());
        assert_eq!(sandbox.rows(name)[0].m, 4);
    }
}

#[test]
fn a_write_that_fails_part_way_keeps_every_row_before_it() {
    let sandbox = Sandbox::new();
    for name in ["a.tsv", "a.csv", "a.json"] {
        let words = format!("bench --device sim --shapes 1x8,2x8,3x8 --json --out {name}");
        let (json, error) = sandbox.run_within("-f 1", &words, 2);
        assert!(error.contains(&format!("cannot write {name}")), "{error}");
        let printed = ResultFile::parse(json.as_bytes()).unwrap().rows;
        let saved = sandbox.rows(name);
        assert_eq!(saved.len(), printed.len() - 1);
        assert_eq!(saved.last().unwrap().note, printed[0].note);
    }
}

#[test]
fn a_first_write_that_fails_keeps_the_earlier_file() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("bench {ONE_CELL} --out a.tsv"), 0);
    let long_row = format!("bench --device sim {ONE_CELL} --tag {}", "t".repeat(900));
    for words in [&long_row, "plot a.tsv"] {
        for earlier in ["<svg/>".to_owned(), "<svg/>".repeat(999)] {
            sandbox.write("kept", &earlier);
            let (_, error) = sandbox.run_within("-f 1", &format!("{words} --out kept"), 2);
            assert!(error.contains("cannot write kept"), "{error}");
            assert_eq!(sandbox.read("kept"), earlier);
        }
        sandbox.run_within("-f 1", &format!("{words} --out new"), 2);
        assert!(!sandbox.0.path().join("new").exists());
    }
}

#[test]
fn a_file_that_another_run_writes_is_refused_at_once() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("bench {ONE_CELL} --out a.tsv"), 0);
    let (row, path) = (&sandbox.rows("a.tsv")[0], sandbox.0.path().join("b.json"));
    let mut first = Writer::create(&path, Format::Json, &Metadata::default()).unwrap();
    for _ in ["before its first row", "after it"] {
        for words in ["bench --out b.json", "plot a.tsv --out b.json"] {
            let (table, error) = sandbox.run(words, 2);
            assert!(table.is_empty() && error.contains("another run"), "{error}");
        }
        first.write(row).unwrap();
    }
    assert_eq!(sandbox.rows("b.json").len(), 2);
    drop(first);
    sandbox.run(&format!("bench {ONE_CELL} --out b.json"), 0);
}

#[test]
fn a_pipe_gets_a_whole_file() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink("/dev/stderr", sandbox.0.path().join("a.json")).unwrap();
    let (_, json) = sandbox.run(&format!("bench --device sim {ONE_CELL} --out a.json"), 0);
    assert_eq!(ResultFile::parse(json.as_bytes()).unwrap().rows.len(), 1);
}

#[test]
fn the_largest_files_are_compared_or_refused_within_a_gigabyte() {
    let sandbox = Sandbox::new();
    let compare = |text: String, status| {
        sandbox.write("a", &text);
        sandbox.run_within("-v 1000000", "compare a b --strict", status)
    };
    let header = "kind,dtype,quant,M,N,ms,tag,suite,weight_dtype,timing,plan,note\n";
    let text = "x".repeat(50);
    let row = |m| format!("fwd,bf16,none,{m},8,0.5,t,training,bf16,cold,{text},{text}\n");
    let file = |first| header.to_owned() + &(first..first + 400_000).map(row).collect::<String>();
    // Files that share no cell make the most pairs.
    sandbox.write("b", &file(399_999));
    assert!(compare(file(0), 1).0.ends_with("count 1\n"));

    let json_row = r#"{"kind":"a","dtype":"b","quant":"","M":1,"N":1},"#;
    let facts = |fact: fn(u32) -> String| (0..10_001).map(fact).collect::<String>();
    for (start, rest, what) in [
        (header, "a,b,,1,1,1\n".repeat(5_500_000), "400000 rows"),
        (header, ",".repeat(60 << 20), "65536 separators"),
        (header, facts(|key| format!("#{key}=\n")), "10000 facts"),
        (
            r#"{"rowfuse_format":1,"rows":["#,
            json_row.repeat(400_001) + "0]}",
            "400000 rows",
        ),
        (
            r#"{"rowfuse_format":1,"metadata":{"#,
            facts(|key| format!(r#""{key}":"","#)) + r#""":""}}"#,
            "10000 facts",
        ),
    ] {
        let (_, error) = compare(start.to_owned() + &rest, 2);
        assert!(error.contains(what), "{error}");
    }
}

#[test]
fn list_names_the_cells_that_would_run() {
    let sandbox = Sandbox::new();
    let (cells, _) = sandbox.run(&format!("bench {ONE_CELL} --autotune --list"), 0);
    assert_eq!(cells, "training fwd bf16 none 4x64 tuned\n");
    assert!(!sandbox.0.path().join("plans.json").exists());
    assert_eq!(sandbox.run("bench --list", 0).0.lines().count(), 16);
    let (cells, _) = sandbox.run("bench --list --device cuda:1", 0);
    assert!(
        cells.contains("training bwd bf16 none 8192x4096\n"),
        "{cells}"
    );
}

#[test]
fn every_command_takes_a_gpus_number() {
    use rowfuse::check::DeviceChoice;
    for (text, choice) in [
        ("GPU", DeviceChoice::Cuda(0)),
        ("cuda:3", DeviceChoice::Cuda(3)),
    ] {
        assert_eq!(text.parse(), Ok(choice));
        assert_eq!(choice.to_string().parse(), Ok(choice));
    }
    let sandbox = Sandbox::new();
    assert!(
        sandbox
            .run("check --device cuda:1", 2)
            .1
            .contains("no usable CUDA device")
    );
    assert!(
        sandbox
            .run("info --device cuda:1", 0)
            .0
            .contains("a usable GPU: ")
    );
    assert!(
        sandbox
            .run("info --device sim", 0)
            .0
            .contains("CPU simulator")
    );
}

#[test]
fn a_held_lock_on_the_tuning_cache_costs_one_wait_and_no_result() {
    let sandbox = Sandbox::new();
    let lock = fs::File::create(sandbox.0.path().join("plans.json.lock")).unwrap();
    lock.lock().unwrap();
    let start = Instant::now();
    let words = "bench --kinds fwd --quant none --shapes 1x8,2x8,3x8 --autotune --out a.tsv";
    let (_, notes) = sandbox.run(words, 0);
    assert!(start.elapsed().as_secs() < 40, "each of six cells waited");
    for warning in ["waiting up to 10s for the", "not writing the"] {
        assert_eq!(notes.matches(warning).count(), 1, "{notes}");
    }
    assert!(notes.contains("plans.json.lock: another process holds"));
    let rows = sandbox.rows("a.tsv");
    assert!(rows.len() == 6 && rows.iter().all(|row| row.ms.is_some()));
}

#[test]
fn a_damaged_tuning_cache_is_reported_with_its_field() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "plans.json",
        r#"{"format": 1, "entries": [{"key": {"device": 7}}]}"#,
    );
    let (_, notes) = sandbox.run(&format!("bench {ONE_CELL} --autotune"), 0);
    assert!(notes.contains("entries[0].key.device: invalid"), "{notes}");
}

#[test]
fn a_closed_pipe_is_no_error_and_the_file_is_finished() {
    let sandbox = Sandbox::new();
    let cells = "bench -v --kinds fwd --dtypes bf16 --shapes 4x64";
    for words in [
        "info -v",
        cells,
        &format!("{cells} --json"),
        &format!("{cells} --out a.tsv"),
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let mut command = sandbox.command(words);
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(command.status().unwrap().code(), Some(0), "{words}");
    }
    assert_eq!(sandbox.rows("a.tsv").len(), 3);
}

#[test]
fn verbose_autotuning_prints_each_plan_and_uses_the_best() {
    let sandbox = Sandbox::new();
    let (_, log) = sandbox.run(&format!("bench {ONE_CELL} --autotune -v --out a.tsv"), 0);
    let trials: Vec<_> = log
        .lines()
        .filter(|line| line.starts_with("plan fwd bf16 none 4x64"))
        .collect();
    assert!(
        trials.len() > 1 && trials.iter().all(|line| line.contains("on the simulator")),
        "{log}"
    );
    let best = trials.iter().find(|line| line.ends_with(" best")).unwrap();
    let row = &sandbox.rows("a.tsv")[0];
    assert!(row.tuned == Some(true) && best.contains(&format!("[{}]", row.plan)));

    sandbox.run(&format!("bench {ONE_CELL} --autotune --out b.tsv"), 0);
    assert_eq!(sandbox.rows("b.tsv")[0].plan, row.plan);
}

#[test]
fn compare_is_also_a_flag_of_bench() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("bench {ONE_CELL} --out a.tsv"), 0);
    let (report, _) = sandbox.run("bench --compare a.tsv a.tsv", 0);
    assert!(report.lines().last().unwrap().contains("1.000"), "{report}");
    assert_eq!(report, sandbox.run("compare a.tsv a.tsv", 0).0);
    sandbox.run("bench --compare a.tsv a.tsv --fail-below 1.5", 1);
    sandbox.run("bench --compare a.tsv absent.tsv", 2);
}

#[test]
fn info_names_what_is_missing_and_shows_the_ptx() {
    let sandbox = Sandbox::new();
    let (info, _) = sandbox.run("info -v", 0);
    for fact in [
        "a usable GPU: ",
        "sm_90: ",
        "sm_80: ",
        "bench_stream_x1_f32",
    ] {
        assert!(info.contains(fact), "{info}");
    }
    let (ptx, _) = sandbox.run("info --ptx bench_stream_x1_f32", 0);
    assert!(ptx.starts_with(".version") && ptx.contains("ld.global.v4"));
    // The library's kernels share an archive, and this one lies deep inside a frame of it.
    if rowfuse::check::is_built_for(rowfuse::Architecture::Sm90) {
        let (ptx, _) = sandbox.run("info --ptx rescale_f16", 0);
        assert!(ptx.starts_with(".version") && ptx.trim_end().ends_with('}'));
        assert_eq!(ptx.matches(".entry ").count(), 1);
        assert!(ptx.contains(".entry rescale_f16("));
    } else {
        assert!(info.contains("sm_90: none"), "{info}");
    }
    assert!(sandbox.run("info --ptx absent", 2).1.contains("no entry"));
}
