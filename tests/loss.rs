//! What the tolerances of the table are too wide to show of cross-entropy.
#![cfg(feature = "sim")]

use rowfuse::*;

fn stream() -> Result<Stream> {
    match Device::cuda(0) {
        Err(Error::NoDevice { .. }) => Stream::new(&Device::simulator(Architecture::Sm90, 0)),
        device => Stream::new(&device?),
    }
}

/// The mean loss, the log-sum-exps and the gradient, for an expected upstream gradient.
fn forward<T: Element>(
    stream: &Stream,
    logits: View<T>,
    targets: &Buffer<i64>,
    expected: f32,
) -> Result<(f32, Buffer<f32>, Buffer<T>)> {
    let shape = [targets.len(), logits.as_raw().columns];
    let (mut loss, mut lse) = (Buffer::zeros(stream, 1)?, Buffer::zeros(stream, shape[0])?);
    let mut gradient = Buffer::<T>::zeros(stream, shape[0] * shape[1])?;
    let mut workspace = Buffer::zeros(stream, 1024)?;
    CrossEntropy::new(logits, targets, &mut loss)
        .gradient(gradient.view_mut(shape)?)
        .expected_upstream(Some(expected))
        .lse(&mut lse)
        .workspace(&mut workspace)
        .launch(stream)?;
    Ok((loss.to_vec(stream)?[0], lse, gradient))
}

#[test]
fn a_confident_row_keeps_its_small_loss() -> Result<()> {
    let stream = &stream()?;
    let targets = Buffer::from_slice(stream, &[0])?;
    let logits = Buffer::from_slice(stream, &[17.0_f32, 0.0])?;
    let (loss, lse, early) = forward(stream, logits.view([1, 2])?, &targets, 1.0)?;
    let (mut late, mut workspace) = (Buffer::zeros(stream, 2)?, Buffer::zeros(stream, 64)?);
    CrossEntropyBackward::new(logits.view([1, 2])?, &targets, &lse, late.view_mut([1, 2])?)
        .workspace(&mut workspace)
        .launch(stream)?;

    let found = [vec![loss], early.to_vec(stream)?, late.to_vec(stream)?].concat();
    for (value, sign) in found.iter().zip([1.0, -1.0, 1.0, -1.0, 1.0]) {
        assert!(
            (value * sign / 4.139_938e-8 - 1.0).abs() < 1e-5,
            "{found:?}"
        );
    }
    Ok(())
}

#[test]
fn a_wrong_expectation_changes_no_bit() -> Result<()> {
    let stream = &stream()?;
    for shape @ [rows, classes] in [[3, 10], [70, 1000], [5, 4099], [3, 50_257], [2, 128_256]] {
        let values = (0..rows * classes).map(|at| (at * 7919 % 1009) as f32 / 100.0);
        let logits = Buffer::from_slice(stream, &Vec::from_iter(values))?;
        let targets = Buffer::from_slice(
            stream,
            &Vec::from_iter((0..rows as i64).map(|row| row % 10)),
        )?;
        let (_, _, right) = forward(stream, logits.view(shape)?, &targets, 0.3)?;
        let (_, lse, mut mended) = forward(stream, logits.view(shape)?, &targets, 1.0)?;

        let (upstream, mut seen) = (
            Buffer::from_slice(stream, &[0.3])?,
            Buffer::zeros(stream, 1)?,
        );
        let mut workspace = Buffer::zeros(stream, 64)?;
        CrossEntropyBackward::new(logits.view(shape)?, &targets, &lse, mended.view_mut(shape)?)
            .held_upstream(Some(1.0))
            .upstream(&upstream)
            .upstream_seen(&mut seen)
            .workspace(&mut workspace)
            .launch(stream)?;
        assert!(mended.to_vec(stream)? == right.to_vec(stream)?, "{shape:?}");
        assert_eq!(seen.to_vec(stream)?, [0.3]);
    }
    Ok(())
}
