//! These run on a GPU if there is one, and else on the simulator.

use own_kernel::{Step, add, open, softmax, squared_relu, transpose};
use rowfuse_runtime::{Architecture, Buffer, Device, Grid, Result, Stream, bf16};

#[test]
fn vectors_add() -> Result<()> {
    let stream = open()?;
    let multiples = |step: f32| Vec::from_iter((0..1000).map(|index| index as f32 * step));
    let a = Buffer::from_slice(&stream, &multiples(1.0))?;
    let b = Buffer::from_slice(&stream, &multiples(2.0))?;
    assert_eq!(add(&stream, &a, &b)?.to_vec(&stream)?, multiples(3.0));
    Ok(())
}

#[test]
fn a_matrix_that_does_not_fill_its_tiles_is_transposed() -> Result<()> {
    let (stream, [rows, columns]) = (open()?, [45, 70]);
    let values = Vec::from_iter((0..rows * columns).map(|at| at as f32));
    let input = Buffer::from_slice(&stream, &values)?;
    let found = transpose(&stream, &input, [rows, columns])?.to_vec(&stream)?;
    let expected = (0..rows * columns).map(|at| values[at % rows * columns + at / rows]);
    assert_eq!(found, Vec::from_iter(expected));
    Ok(())
}

#[test]
fn a_softmax_is_right_at_any_width() -> Result<()> {
    let stream = open()?;
    for columns in [1, 75, 4096, 70_001] {
        let logits = Vec::from_iter((0..3 * columns).map(|at| bf16::from_f32((at % 13) as f32)));
        let x = Buffer::from_slice(&stream, &logits)?;
        let mut y = Buffer::zeros(&stream, logits.len())?;
        softmax(&stream, x.view([3, columns])?, y.view_mut([3, columns])?)?;
        for (x, y) in logits
            .chunks(columns)
            .zip(y.to_vec(&stream)?.chunks(columns))
        {
            let sum: f64 = x.iter().map(|x| x.to_f64().exp()).sum();
            for (x, y) in x.iter().zip(y) {
                let ratio = y.to_f64() * sum / x.to_f64().exp();
                assert!((ratio - 1.0).abs() < 0.004, "{columns} columns: {ratio}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_dependency_and_its_table_work() -> Result<()> {
    let stream = open()?;
    let records = Buffer::from_slice(&stream, b"123456789123456789")?;
    let mut sums = Buffer::zeros(&stream, 2)?;
    stream.launch(
        &kernels::checksum::checksum,
        Grid::new(1, 32),
        (&records, 9, &mut sums),
    )?;
    assert_eq!(sums.to_vec(&stream)?, [0xCBF4_3926; 2]);
    Ok(())
}

/// A second layer of threads would write the same elements as the first.
#[test]
fn the_simulator_finds_a_race() -> Result<()> {
    let stream = Stream::new(&Device::simulator(Architecture::Sm90, 0))?;
    let input = Buffer::zeros(&stream, 32 * 32)?;
    let mut output = Buffer::zeros(&stream, 32 * 32)?;
    let grid = Grid::new(1, [32, 8, 2]).with_shared_bytes(kernels::transpose::SHARED_BYTES);
    let launched = stream.launch(
        &kernels::transpose::transpose,
        grid,
        (&input, &mut output, 32, 32),
    );
    let report = launched.unwrap_err().to_string();
    assert!(report.contains("race"), "{report}");
    Ok(())
}

#[test]
fn a_histogram_adds_to_counts_of_64_bits() -> Result<()> {
    let stream = open()?;
    let bytes = Buffer::from_slice(&stream, &Vec::from_iter((0..1000).map(|at| (at % 3) as u8)))?;
    let mut counts = Buffer::from_slice(&stream, &[u64::from(u32::MAX); 4])?;
    stream.launch(
        &kernels::histogram::histogram,
        Grid::new(4, 256),
        (&bytes, &mut counts),
    )?;
    assert_eq!(
        counts.to_vec(&stream)?,
        [334, 333, 333, 0].map(|count| count + u64::from(u32::MAX))
    );
    Ok(())
}

/// Small integers, whose sums are exact in any order.
fn integers(stream: &Stream, len: usize) -> Result<(Vec<f32>, Buffer<bf16>)> {
    let values = Vec::from_iter((0..len).map(|at| (at * at % 1009 % 5) as f32 - 2.0));
    let buffer = Buffer::from_slice(
        stream,
        &Vec::from_iter(values.iter().copied().map(bf16::from_f32)),
    )?;
    Ok((values, buffer))
}

fn product(a: &[f32], b: &[f32], k: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    a.chunks(k)
        .flat_map(|a| b.chunks(k).map(move |b| dot(a, b)))
        .collect()
}

#[test]
fn every_step_of_the_product_is_right() -> Result<()> {
    let (stream, [m, n, k]) = (open()?, [35, 24, 72]);
    let ((a, a_buffer), (b, b_buffer)) = (integers(&stream, m * k)?, integers(&stream, n * k)?);
    let expected = Vec::from_iter(product(&a, &b, k).into_iter().map(bf16::from_f32));
    for step in Step::all_on(&stream) {
        let mut c = Buffer::zeros(&stream, m * n)?;
        step.multiply(&stream, [&a_buffer, &b_buffer], &mut c, [m, n, k])?;
        assert_eq!(c.to_vec(&stream)?, expected, "{step:?}");
    }
    Ok(())
}

#[test]
fn an_epilogue_runs_on_either_engine() -> Result<()> {
    let stream = open()?;
    for [m, n, k] in [[130, 264, 72], [5, 7, 9]] {
        let [x, weight, bias] = [m * k, n * k, n].map(|len| integers(&stream, len).unwrap());
        let y = squared_relu(&stream, [&x.1, &weight.1, &bias.1], [m, n, k])?;
        let sums = product(&x.0, &weight.0, k)
            .into_iter()
            .zip(bias.0.iter().cycle());
        let expected = sums.map(|(sum, bias)| bf16::from_f32((sum + bias).max(0.0).powi(2)));
        assert_eq!(y.to_vec(&stream)?, Vec::from_iter(expected));
    }
    Ok(())
}
