//! These run on a GPU if there is one, and else on the simulator.

use own_kernel::{add, open, softmax, transpose};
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
