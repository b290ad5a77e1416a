//! An RMSNorm forward and backward through the safe API, checked against the formula.
//!
//! `cargo run --example forward_backward`

use rowfuse::{Architecture, Buffer, Device, Error, Norm, NormBackward, NormForward, Stream};

const ROWS: usize = 64;
const COLUMNS: usize = 1000;
const EPS: f32 = 1e-6;

fn main() -> Result<(), Error> {
    let device = match Device::cuda(0) {
        Err(Error::NoDevice { reason }) => {
            println!("No GPU ({reason}), so this runs on the CPU simulator.");
            Device::simulator(Architecture::Sm90, 0)
        }
        opened => opened?,
    };
    let stream = Stream::new(&device)?;

    let wave = |len, step: f32| {
        (0..len)
            .map(|i| (i as f32 * step).sin())
            .collect::<Vec<_>>()
    };
    let (host_x, host_dy) = (wave(ROWS * COLUMNS, 0.37), wave(ROWS * COLUMNS, 0.11));
    let host_weight = wave(COLUMNS, 0.05);

    let shape = [ROWS, COLUMNS];
    let x = Buffer::from_slice(&stream, &host_x)?;
    let weight = Buffer::from_slice(&stream, &host_weight)?;
    let mut y = Buffer::<f32>::zeros(&stream, x.len())?;
    let mut rstd = Buffer::zeros(&stream, ROWS)?;
    NormForward::new(Norm::Rms, x.view(shape)?, y.view_mut(shape)?, EPS)
        .weight(&weight)
        .rstd(&mut rstd)
        .launch(&stream)?;

    // dx takes the place of dy.
    let mut gradient = Buffer::from_slice(&stream, &host_dy)?;
    let mut dweight = Buffer::<f32>::zeros(&stream, COLUMNS)?;
    let backward =
        NormBackward::in_place(Norm::Rms, x.view(shape)?, gradient.view_mut(shape)?, &rstd)
            .weight(&weight)
            .dweight(&mut dweight);
    let mut workspace = Buffer::zeros(&stream, backward.workspace_bytes()?)?;
    backward.workspace(&mut workspace).launch(&stream)?;

    let [expected_y, expected_dx, expected_dweight] = on_cpu(&host_x, &host_weight, &host_dy);
    check("y", &y.to_vec(&stream)?, &expected_y);
    check("dx", &gradient.to_vec(&stream)?, &expected_dx);
    check("dweight", &dweight.to_vec(&stream)?, &expected_dweight);
    println!("y, dx and dweight of {ROWS} x {COLUMNS} are right on {device:?}.");
    Ok(())
}

/// y, dx and dweight.
fn on_cpu(x: &[f32], weight: &[f32], dy: &[f32]) -> [Vec<f32>; 3] {
    let mean = |term: &dyn Fn(usize) -> f32| (0..COLUMNS).map(term).sum::<f32>() / COLUMNS as f32;
    let (mut y, mut dx, mut dweight) = (Vec::new(), Vec::new(), vec![0.0; COLUMNS]);
    for (x, dy) in x.chunks(COLUMNS).zip(dy.chunks(COLUMNS)) {
        let rstd = (mean(&|i| x[i] * x[i]) + EPS).sqrt().recip();
        let along_x = mean(&|i| dy[i] * weight[i] * x[i] * rstd);
        for i in 0..COLUMNS {
            y.push(x[i] * rstd * weight[i]);
            dx.push((dy[i] * weight[i] - x[i] * rstd * along_x) * rstd);
            dweight[i] += dy[i] * x[i] * rstd;
        }
    }
    [y, dx, dweight]
}

fn check(name: &str, found: &[f32], expected: &[f32]) {
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (found - expected).abs() <= 1e-4 * (1.0 + expected.abs());
        assert!(close, "{name}[{i}] is {found}, not {expected}");
    }
}
