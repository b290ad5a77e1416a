//! The guide's kernels against the f64 reference, on the simulator and on a GPU if there is one.
#![cfg(feature = "cli")]

use rowfuse::{
    Architecture::{Sm80, Sm90},
    Buffer, DType, Device, Error, Result, Stream, bf16,
    guide::{
        self,
        Step::{self, *},
        expected::{self, random_values},
    },
    raw::Array,
    reference::{Approx, compare, decode, encode},
};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];
/// The NaN elements after a softmax's operands.
const GUARD: usize = 16;

fn simulator() -> Stream {
    Stream::new(&Device::simulator(Sm90, 0)).unwrap()
}

/// `tests/check` says so when there is no GPU.
fn streams() -> Vec<Stream> {
    let mut devices = vec![Device::simulator(Sm90, 1), Device::simulator(Sm80, 2)];
    for architecture in [Sm90, Sm80] {
        match Device::cuda_with(0, architecture) {
            Err(Error::NoDevice { .. }) => {}
            opened => devices.push(opened.unwrap()),
        }
    }
    devices.iter().map(|it| Stream::new(it).unwrap()).collect()
}

fn upload(stream: &Stream, values: &[f64]) -> Buffer<bf16> {
    let values: Vec<_> = values.iter().copied().map(bf16::from_f64).collect();
    Buffer::from_slice(stream, &values).unwrap()
}

/// Returns the launch's error, and panics on a wrong result.
fn try_step(stream: &Stream, step: Step, rows: usize, columns: usize) -> Result<()> {
    let mut x = random_values(DType::Bf16, rows * columns, 1);
    // Without eps, this row would become NaN.
    x[..columns].fill(0.0);
    let weight = random_values(DType::Bf16, columns, 2);
    let inputs = [&x, &weight].map(|values| upload(stream, values));
    let mut y = upload(stream, &vec![f64::NAN; x.len()]);
    step.launch(stream, &inputs[0], &inputs[1], &mut y)?;

    let norm = |row| expected::rms_norm(row, &weight);
    let expected: Vec<_> = x.chunks(columns).flat_map(norm).collect();
    let found: Vec<_> = y.to_vec(stream)?.into_iter().map(f64::from).collect();
    let (verdict, device) = (compare(DType::Bf16, &expected, &found), stream.device());
    assert_eq!(verdict, Ok(()), "{step:?}, {rows}x{columns}, {device:?}");
    Ok(())
}

#[test]
fn every_step_is_right() {
    let any_width = [Naive, Coalesced, Shuffles, Persistent, Library];
    for stream in streams() {
        for step in any_width.into_iter().chain([Wide, Shared, Clusters]) {
            for (rows, columns) in [(259, 8), (11, 264), (3, 4104)] {
                try_step(&stream, step, rows, columns).unwrap();
            }
        }
        for step in any_width {
            for (rows, columns) in [(2, 1), (9, 333)] {
                try_step(&stream, step, rows, columns).unwrap();
            }
        }
    }
}

#[test]
fn clusters_take_rows_that_one_block_cannot() {
    for stream in streams() {
        assert_refused(try_step(&stream, Shared, 2, 200_008), "step");
        for columns in [8200, 20_000, 200_008] {
            let outcome = try_step(&stream, Clusters, 3, columns);
            match stream.device().info().architecture {
                Sm80 => assert_refused(outcome, "step"),
                _ => outcome.unwrap(),
            }
        }
    }
}

fn assert_refused(outcome: Result<()>, argument: &str) {
    assert_eq!(outcome.unwrap_err().argument(), Some(argument));
}

#[test]
fn bad_arguments_are_refused() {
    let stream = simulator();
    for step in [Wide, Shared, Clusters] {
        assert_refused(try_step(&stream, step, 2, 12), "step");
    }
    let launch = |on: &Stream, lens: [usize; 3]| {
        let [x, weight, mut y] = lens.map(|len| upload(&stream, &vec![1.0; len]));
        Naive.launch(on, &x, &weight, &mut y)
    };
    assert_refused(launch(&stream, [9, 8, 9]), "x");
    assert_refused(launch(&stream, [0, 8, 0]), "x");
    assert_refused(launch(&stream, [8, 0, 8]), "x");
    assert_refused(launch(&stream, [16, 8, 8]), "y");
    assert_refused(launch(&simulator(), [8, 8, 8]), "stream");

    let integers = Buffer::<i32>::zeros(&stream, 4).unwrap();
    // SAFETY: the buffer is live.
    let outcome = unsafe { guide::softmax(&stream, integers.as_raw(), integers.as_raw(), 4) };
    assert_refused(outcome, "x");
}

/// x and y start `offsets` elements into buffers of NaN, which must stay NaN around y.
fn check_softmax(stream: &Stream, dtype: DType, x: &[f64], columns: usize, offsets: [usize; 2]) {
    let place = |values: &[f64], offset: usize| {
        let padded = [&vec![f64::NAN; offset], values, &[f64::NAN; GUARD]].concat();
        let buffer = Buffer::from_slice(stream, &encode(dtype, &padded)).unwrap();
        let address = buffer.as_raw().address + (offset * dtype.size()) as u64;
        (buffer, Array::new(address, dtype, values.len()))
    };
    let (_input, x_array) = place(x, offsets[0]);
    let (output, y_array) = place(&vec![f64::NAN; x.len()], offsets[1]);
    // SAFETY: the arrays lie in two buffers, which live until the result has been read.
    unsafe { guide::softmax(stream, x_array, y_array, columns) }.unwrap();

    let mut expected = vec![Approx::NAN; offsets[1]];
    expected.extend(x.chunks(columns).flat_map(expected::softmax));
    expected.extend([Approx::NAN; GUARD]);
    let found = decode(dtype, &output.to_vec(stream).unwrap());
    let (verdict, device) = (compare(dtype, &expected, &found), stream.device());
    let case = format!("{dtype}, {columns} columns at {offsets:?}, {device:?}");
    assert_eq!(verdict, Ok(()), "{case}");
}

#[test]
fn the_softmax_takes_any_width_and_alignment() {
    for stream in streams() {
        for dtype in FLOATS {
            for (rows, columns) in [(70, 1), (37, 7), (9, 64), (5, 1001), (3, 4096)] {
                let x = random_values(dtype, rows * columns, 3);
                for offsets in [[0, 0], [1, 1], [0, 3], [5, 2]] {
                    check_softmax(&stream, dtype, &x, columns, offsets);
                }
            }
        }
    }
}

/// These need a cluster, or are too wide to stay on chip.
#[test]
fn the_softmax_takes_wide_rows() {
    for stream in streams() {
        for columns in [131_072, 150_001, 1_000_003] {
            let x = random_values(DType::Bf16, 2 * columns, 4);
            check_softmax(&stream, DType::Bf16, &x, columns, [0, 0]);
        }
    }
}

#[test]
fn the_softmax_survives_large_and_masked_values() {
    let masked = f64::NEG_INFINITY;
    let rows = [
        [8192.0, 8192.0, 0.0],
        [-8192.0, -8192.0, masked],
        [masked, 1.0, masked],
        [1.0, f64::NAN, 2.0],
    ];
    let values = |row: &[f64; 3]| Vec::from_iter(expected::softmax(row).iter().map(|y| y.value));
    assert_eq!(values(&rows[0]), [0.5, 0.5, 0.0]);
    assert_eq!(values(&rows[2]), [0.0, 1.0, 0.0]);
    for stream in streams() {
        for dtype in FLOATS {
            check_softmax(&stream, dtype, rows.as_flattened(), 3, [0, 0]);
        }
    }
}
