//! Checks each kernel of `docs/guide.md`, times it with a cold cache, and prints the guide's table.
//! With no GPU, it only checks them, on a few rows on the simulator.

use anyhow::{Context, Result};
use rowfuse::{
    Buffer, DType, Stream, bf16,
    check::DeviceChoice,
    guide::{self, Step, expected},
    reference::compare,
    timing::{self, ColdTimer, Effort},
};
use std::time::Duration;

/// The elements of x at every width, so that each call moves the same bytes.
const GPU_ELEMENTS: usize = 1 << 26;
const SIMULATOR_ELEMENTS: usize = 2 * WIDE;
/// The data repeats after this many elements. It is a prime, so no two rows are alike.
const PERIOD: usize = 1_000_003;

const NARROW: usize = 256;
const USUAL: usize = 4096;
const WIDE: usize = 65536;
const WIDTHS: [usize; 3] = [NARROW, USUAL, WIDE];

const EFFORT: Effort = Effort {
    warmup: Duration::from_millis(10),
    measure: Duration::from_millis(40),
};

#[derive(Clone, Copy)]
enum Kernel {
    Norm(Step),
    Softmax,
}

/// The lines of the table, each with the widths that show its point.
const LINES: [(&str, Kernel, &[usize]); 9] = {
    use {Kernel::*, Step::*};
    [
        ("1. A thread for each row", Norm(Naive), &[NARROW, USUAL]),
        ("2. Coalescing", Norm(Coalesced), &[NARROW, USUAL]),
        ("3. Warp shuffles", Norm(Shuffles), &[NARROW, USUAL]),
        ("4. Wide loads", Norm(Wide), &[NARROW, USUAL]),
        ("5. Shared memory", Norm(Shared), &[USUAL, WIDE]),
        ("6. Clusters", Norm(Clusters), &[WIDE]),
        ("7. Persistent blocks", Norm(Persistent), &[NARROW, USUAL]),
        ("The library's default", Norm(Library), &WIDTHS),
        ("The softmax example", Softmax, &WIDTHS),
    ]
};

fn main() -> Result<()> {
    let device = DeviceChoice::Auto.open(None)?;
    let mut bench = Bench::new(Stream::new(&device)?)?;
    let unit = match bench.timer {
        Some(_) => "GB/s of x and y, with a cold cache,",
        None => "Checked, and not timed,",
    };
    println!("{unit} in bf16 on {device:?}:\n");
    let shapes = WIDTHS.map(|width| format!("{} x {width}", bench.elements / width));
    println!("| Kernel | {} |", shapes.join(" | "));
    println!("|---|{}", "---:|".repeat(WIDTHS.len()));
    for (name, kernel, widths) in LINES {
        let mut cells = Vec::new();
        for width in WIDTHS {
            let cell = widths.contains(&width).then(|| bench.cell(kernel, width));
            let cell = cell.transpose();
            let cell = cell.with_context(|| format!("{name}, at {width} columns"))?;
            cells.push(cell.unwrap_or_default());
        }
        println!("| {name} | {} |", cells.join(" | "));
    }
    Ok(())
}

struct Bench {
    stream: Stream,
    timer: Option<ColdTimer>,
    elements: usize,
    /// Copies of x, each with its y. Calls take them in turn, so none finds its input in L2.
    sets: Vec<[Buffer<bf16>; 2]>,
    /// A y full of NaN, which fails the check wherever a kernel does not write.
    poison: Vec<bf16>,
}

impl Bench {
    fn new(stream: Stream) -> Result<Self> {
        let (timer, elements, sets) = if stream.device().is_simulator() {
            (None, SIMULATOR_ELEMENTS, 1)
        } else {
            let sets = timing::rotation(traffic(GPU_ELEMENTS), timing::ROTATION_BYTES);
            (Some(ColdTimer::new(stream.device())?), GPU_ELEMENTS, sets)
        };
        let period = to_bf16(&expected::random_values(DType::Bf16, PERIOD, 1));
        let x = &period.repeat(elements.div_ceil(PERIOD))[..elements];
        let set = |_| {
            let y = Buffer::zeros(&stream, elements)?;
            Ok([Buffer::from_slice(&stream, x)?, y])
        };
        Ok(Self {
            sets: (0..sets).map(set).collect::<Result<_>>()?,
            poison: vec![bf16::NAN; elements],
            stream,
            timer,
            elements,
        })
    }

    fn cell(&mut self, kernel: Kernel, width: usize) -> Result<String> {
        let stream = &self.stream;
        let weights = expected::random_values(DType::Bf16, width, 2);
        let weight = Buffer::from_slice(stream, &to_bf16(&weights))?;
        let launch = |[x, y]: &mut [Buffer<bf16>; 2]| match kernel {
            Kernel::Norm(step) => step.launch(stream, x, &weight, y),
            // SAFETY: these are two buffers of the device, and freeing one waits for the kernel.
            Kernel::Softmax => unsafe { guide::softmax(stream, x.as_raw(), y.as_raw(), width) },
        };

        let checked = &mut self.sets[0];
        checked[1].write(stream, 0, &self.poison)?;
        match launch(checked) {
            Err(error) if error.argument() == Some("step") => return Ok("cannot run".into()),
            launched => launched?,
        }
        let rows = self.elements / width;
        for row in [0, rows / 3, rows / 2, rows - 1] {
            let read = |buffer: &Buffer<bf16>| -> Result<Vec<f64>> {
                let values = buffer.read(stream, row * width..(row + 1) * width)?;
                Ok(values.into_iter().map(f64::from).collect())
            };
            let (x, y) = (read(&checked[0])?, read(&checked[1])?);
            let expected = match kernel {
                Kernel::Norm(_) => expected::rms_norm(&x, &weights),
                Kernel::Softmax => expected::softmax(&x),
            };
            compare(DType::Bf16, &expected, &y).with_context(|| format!("row {row} is wrong"))?;
        }

        let Some(timer) = &mut self.timer else {
            return Ok("right".into());
        };
        let sets = &mut self.sets;
        // SAFETY: the buffers outlive the call.
        let timing = unsafe { timer.time(stream, EFFORT, sets.len(), |at| launch(&mut sets[at])) }?;
        let bytes_per_second = traffic(self.elements) as f64 / timing.seconds;
        Ok(format!("{:.0}", bytes_per_second / 1e9))
    }
}

/// The bytes that a call has to move: x once, and y once.
fn traffic(elements: usize) -> usize {
    2 * elements * size_of::<bf16>()
}

fn to_bf16(values: &[f64]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f64).collect()
}
