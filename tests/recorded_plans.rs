//! The plan, workspace, entries and grids of a sweep of calls, against a record of them.
//!
//! After a change that is meant, `ROWFUSE_RECORD=tests/data/launches.txt` writes the record anew.
//! With `ROWFUSE_RECORD_EVERY=1` it has the whole sweep, to compare two commits.
#![cfg(feature = "sim")]

use rowfuse::{
    Architecture, DType, DType::*, Device, LaunchOptions, Norm, Reduction, Rounding, Schedule,
    Stream, raw::*,
};
use std::{env, fmt::Write, fs};

/// The record has one of this many calls. It is prime, so that it keeps some of every sort.
const EVERY: usize = 53;

const ROWS: [usize; 7] = [1, 29, 128, 1024, 8191, 8192, 262_144];
const COLUMNS: [usize; 26] = [
    8, 64, 65, 77, 96, 128, 257, 512, 768, 769, 1000, 1024, 1600, 2048, 3840, 4096, 4097, 5120,
    8192, 12288, 17389, 32768, 50257, 65536, 128_256, 262_144,
];

fn devices() -> [(&'static str, Device); 3] {
    let hopper = [0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7];
    let ampere = std::array::from_fn(|size| 108 * u32::from(size == 1));
    let device = |architecture, shared_bytes, clusters: [u32; 17], bandwidth| {
        let mut info = Device::simulator(architecture, 0).info().clone();
        (info.multiprocessors, info.resident_clusters) = (clusters[1], clusters);
        (info.shared_per_multiprocessor, info.memory_bandwidth) = (shared_bytes, bandwidth);
        Device::dry_run(info)
    };
    [
        ("h100", device(Architecture::Sm90, 228 << 10, hopper, 0)),
        ("a100", device(Architecture::Sm80, 164 << 10, ampere, 0)),
        (
            "h200",
            device(Architecture::Sm90, 228 << 10, hopper, 4_800_000_000_000),
        ),
    ]
}

/// Hands out operands that are far apart.
struct Operands {
    dtype: DType,
    rows: usize,
    columns: usize,
    made: u64,
}

impl Operands {
    fn array(&mut self, dtype: DType, len: usize) -> Array {
        self.made += 1;
        Array::new(self.made << 44, dtype, len)
    }

    fn matrix(&mut self, dtype: DType) -> Matrix {
        Matrix::new(self.array(dtype, 0).address, dtype, self.rows, self.columns)
    }

    fn options(words: &str) -> LaunchOptions {
        let mut options = LaunchOptions::default();
        options.batch_invariant = words.contains("invariant");
        options.sm_margin = 12 * u32::from(words.contains("margin"));
        if words.contains("persistent") {
            options.schedule = Schedule::Persistent;
        }
        options
    }

    fn forward(&mut self, words: &str) -> NormForward {
        let (has, dtype) = (|word| words.contains(word), self.dtype);
        let norm = if has("layer") { Norm::Layer } else { Norm::Rms };
        let y = self.matrix(if has("fp8") { E4M3 } else { dtype });
        let mut call = NormForward::new(norm, self.matrix(dtype), y, 1e-6);
        let vector = if has("wide") { F32 } else { dtype };
        call.weight = (!has("bare")).then(|| self.array(vector, self.columns));
        call.bias = has("bias").then(|| self.array(vector, self.columns));
        call.residual = has("residual").then(|| self.matrix(vector));
        call.sum = has("residual").then(|| self.matrix(vector));
        call.rstd = Some(self.array(F32, self.rows));
        call.row_indices = has("indexed").then(|| self.array(I64, self.rows));
        call.scale = has("fp8-one").then(|| self.array(F32, 1));
        call.row_scale_inv = has("fp8-row").then(|| self.array(F32, self.rows));
        let flipped = Matrix::new(self.matrix(E4M3).address, E4M3, self.columns, self.rows);
        call.transposed = has("transposed").then_some(flipped);
        if has("llama") {
            call.rounding = Rounding::Llama;
        }
        if has("slabs") {
            let stride = 3 * (self.columns * self.rows.div_ceil(32)) as i64;
            call.x.rows = self.rows.div_ceil(32);
            call.x = call.x.with_slabs(self.rows / call.x.rows, stride);
        }
        call.x.address += u64::from(has("shifted")) * dtype.size() as u64;
        call.options = Self::options(words);
        call
    }

    fn backward(&mut self, words: &str) -> NormBackward {
        let (has, dtype) = (|word| words.contains(word), self.dtype);
        let norm = if has("layer") { Norm::Layer } else { Norm::Rms };
        let stream = if has("stream") { F32 } else { dtype };
        let [x, dy, dx] = [stream, dtype, stream].map(|dtype| self.matrix(dtype));
        let mut call = NormBackward::new(norm, x, dy, self.array(F32, self.rows), dx);
        let vector = if has("wide") { F32 } else { dtype };
        call.mean = has("layer").then(|| self.array(F32, self.rows));
        call.weight = Some(self.array(vector, self.columns));
        call.dweight = (!has("frozen")).then(|| self.array(vector, self.columns));
        call.dbias = has("bias").then(|| self.array(vector, self.columns));
        call.dsum = has("dsum").then(|| self.matrix(stream));
        if has("llama") {
            call.rounding = Rounding::Llama;
        }
        if has("in-place") {
            call.dx = call.dy;
        }
        call.workspace = Some(self.array(U8, 1 << 40));
        call.options = Self::options(words);
        call
    }

    fn loss(&mut self, words: &str) -> CrossEntropy {
        let has = |word| words.contains(word);
        let (logits, targets) = (self.matrix(self.dtype), self.array(I64, self.rows));
        let losses = if has("rows") { self.rows } else { 1 };
        let mut call = CrossEntropy::new(logits, targets, self.array(F32, losses));
        if has("rows") {
            call.loss_options.reduction = Reduction::None;
        }
        call.loss_options.softcap = has("softcap").then_some(30.0);
        call.gradient = has("gradient").then(|| self.matrix(self.dtype));
        call.workspace = Some(self.array(U8, 1 << 40));
        call.options = Self::options(words);
        call
    }

    fn loss_backward(&mut self, words: &str) -> CrossEntropyBackward {
        let [logits, gradient] = [(); 2].map(|()| self.matrix(self.dtype));
        let [targets, lse] = [I64, F32].map(|dtype| self.array(dtype, self.rows));
        let mut call = CrossEntropyBackward::new(logits, targets, lse, gradient);
        call.upstream = Some(self.array(F32, 1));
        call.held_upstream = words.contains("held").then_some(1.0);
        call.workspace = Some(self.array(U8, 1 << 40));
        call
    }
}

type Make = fn(&mut Operands, &str) -> Box<dyn Operation>;

/// Each operation, with its sorts of call.
const CALLS: [(&str, Make, &str); 4] = [
    (
        "forward",
        |operands, words| Box::new(operands.forward(words)),
        "usual bare wide llama bias residual residual,wide residual,llama fp8-one fp8-row \
         fp8-one,transposed indexed slabs shifted persistent invariant margin layer,bare \
         layer,bias layer,bias,residual layer,fp8-one,transposed",
    ),
    (
        "backward",
        |operands, words| Box::new(operands.backward(words)),
        "usual frozen wide llama bias dsum dsum,stream in-place invariant margin layer layer,bias \
         layer,bias,wide layer,bias,dsum",
    ),
    (
        "loss",
        |operands, words| Box::new(operands.loss(words)),
        "alone rows gradient gradient,softcap gradient,margin gradient,invariant",
    ),
    (
        "loss-backward",
        |operands, words| Box::new(operands.loss_backward(words)),
        "usual held",
    ),
];

fn describe(call: &dyn Operation, device: &Device) -> rowfuse::Result<String> {
    let (plan, workspace) = (call.plan(device)?, call.workspace_bytes(device)?);
    // SAFETY: a dry run touches no memory.
    unsafe { call.launch(&Stream::new(device)?) }?;
    let launches = device.take_launches().into_iter().map(|(entry, grid)| {
        let (blocks, threads, bytes) = (grid.blocks.x, grid.threads, grid.shared_bytes);
        let (cluster, early) = (grid.cluster, if grid.dependent { ", early" } else { "" });
        format!(
            "{entry} <<<{blocks}/{cluster}, {}x{}, {bytes}{early}>>>",
            threads.x, threads.y
        )
    });
    let launches = launches.collect::<Vec<_>>().join(" ");
    Ok(format!("{plan} | {workspace} | {launches}"))
}

fn sweep(every: usize) -> String {
    let shapes = || ROWS.iter().flat_map(|&m| COLUMNS.map(|n| (m, n)));
    let (mut text, mut count) = (String::new(), 0);
    for (card, device) in devices() {
        for (name, make, sorts) in CALLS {
            for words in sorts.split_whitespace() {
                for dtype in [Bf16, F16, F32] {
                    for (rows, columns) in shapes() {
                        count += 1;
                        if count % every != 0 {
                            continue;
                        }
                        let mut operands = Operands {
                            dtype,
                            rows,
                            columns,
                            made: 0,
                        };
                        let outcome = describe(&*make(&mut operands, words), &device);
                        let outcome = outcome.unwrap_or_else(|error| error.to_string());
                        let call = format!("{card} {name} {words} {dtype} {rows}x{columns}");
                        writeln!(text, "{call}: {outcome}").unwrap();
                    }
                }
            }
        }
    }
    text
}

#[test]
fn calls_launch_what_the_record_says() {
    if let Some(path) = env::var_os("ROWFUSE_RECORD") {
        let every = env::var("ROWFUSE_RECORD_EVERY").map_or(EVERY, |text| text.parse().unwrap());
        return fs::write(path, sweep(every)).unwrap();
    }
    let (found, recorded) = (sweep(EVERY), include_str!("data/launches.txt"));
    for (found, recorded) in found.lines().zip(recorded.lines()) {
        assert_eq!(found, recorded);
    }
    assert_eq!(found.lines().count(), recorded.lines().count());
}

/// The estimates of rival plans lie close together, so a small change of a constant can cost 15%.
#[test]
fn the_backward_gets_plans_that_measured_well() {
    let [(_, h100), ..] = devices();
    for (rows, columns, expected) in [
        (4096, 1024, "6x32 stages=3 blocks=1"),
        (8192, 2048, "6x64 cluster=2 stages=3 blocks=1"),
        (8192, 4096, "16x32 cluster=8 stages=2 blocks=1"),
        (16384, 4096, "16x32 cluster=8 stages=2 blocks=1"),
        (8192, 8192, "8x32 cluster=8 stages=2 blocks=1"),
        (256, 65536, "2x128 cluster=16 stages=3 blocks=1"),
        (465117, 129, "64x8 stages=2 blocks=1"),
        (1035, 17389, "1x384 cluster=2"),
    ] {
        let matrix = |slot: u64| Matrix::new(slot << 32, DType::Bf16, rows, columns);
        let rstd = Array::new(4 << 32, DType::F32, rows);
        let mut backward = NormBackward::new(Norm::Rms, matrix(1), matrix(2), rstd, matrix(3));
        backward.weight = Some(Array::new(5 << 32, DType::Bf16, columns));
        backward.dweight = Some(Array::new(6 << 32, DType::Bf16, columns));
        let plan = backward.plan(&h100).unwrap().to_string();
        assert!(plan.contains(expected), "{rows}x{columns}: {plan}");
    }
}

/// As under LoRA. The entry for dx alone takes up to twice as long.
#[test]
fn a_backward_with_a_frozen_weight_is_one_launch_of_an_entry_that_keeps_sums() {
    for (card, device) in devices() {
        for (words, entry) in [
            ("frozen,dsum", "| 0 | rms_backward"),
            ("frozen,layer", "| 0 | layer_backward"),
        ] {
            for columns in [128, 1152, 3001, 4096, 16384] {
                let mut operands = Operands {
                    dtype: Bf16,
                    rows: 16384,
                    columns,
                    made: 0,
                };
                let found = describe(&operands.backward(words), &device).unwrap();
                // Without clusters, the widest rows have no such entry.
                let is_expected = found.contains(entry) || (card, columns) == ("a100", 16384);
                assert!(is_expected, "{card} {words} {columns}: {found}");
                assert_eq!(found.matches("<<<").count(), 1);
            }
        }
    }
}
