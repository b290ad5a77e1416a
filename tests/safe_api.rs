//! The safe interface on the simulator: views stay in bounds, and each option reaches the kernels.
#![cfg(feature = "sim")]

use proptest::prelude::*;
use rowfuse::*;

fn stream() -> Stream {
    Stream::new(&Device::simulator(Architecture::Sm90, 0)).unwrap()
}

fn poisoned(stream: &Stream, len: usize) -> Result<Buffer<f32>> {
    Buffer::from_slice(stream, &vec![f32::NAN; len])
}

#[track_caller]
fn assert_holds(stream: &Stream, buffer: &Buffer<f32>, expected: &[f32]) {
    let found = buffer.to_vec(stream).unwrap();
    let mut pairs = found.iter().zip(expected);
    let close = found.len() == expected.len() && pairs.all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(close, "{found:?} is not {expected:?}");
}

proptest! {
    #[test]
    fn a_view_is_granted_just_when_every_element_is_in_the_buffer(
        offset in 0..=40usize,
        [slabs, rows, columns] in prop::array::uniform3(0..4usize),
        strides in prop::array::uniform3(-12..12i64),
    ) {
        let buffer = Buffer::<f32>::zeros(&stream(), 40).unwrap();
        let layout = Layout::new(rows, columns)
            .with_offset(offset)
            .with_slabs(slabs, strides[0])
            .with_row_stride(strides[1])
            .with_column_stride(strides[2]);
        let inside = (0..slabs * rows * columns).all(|i| {
            let place = [i / columns / rows, i / columns % rows, i % columns];
            let steps = place.iter().zip(strides).map(|(&index, stride)| index as i64 * stride);
            (0..40).contains(&(offset as i64 + steps.sum::<i64>()))
        });
        prop_assert_eq!(buffer.view(layout).is_ok(), inside);
    }
}

#[test]
fn a_layout_cannot_wrap_round_into_the_buffer() -> Result<()> {
    let mut buffer = Buffer::<f32>::zeros(&stream(), 16)?;
    let everything = |stride| {
        Layout::new(usize::MAX, usize::MAX)
            .with_slabs(usize::MAX, stride)
            .with_row_stride(stride)
            .with_column_stride(stride)
    };
    for layout in [
        Layout::new(1, 1).with_offset(usize::MAX),
        Layout::new(1, 1).with_offset(1 << 62),
        Layout::new(0, 4).with_offset(17),
        Layout::new(1 << 32, 1 << 32),
        Layout::new(5, 1).with_row_stride(1 << 62),
        Layout::new(3, 1).with_row_stride(i64::MIN),
        everything(i64::MAX),
        everything(i64::MIN),
    ] {
        let refused = buffer.view_mut(layout).unwrap_err();
        assert_eq!(refused.argument(), Some("layout"), "{layout:?}");
    }
    Ok(())
}

#[test]
fn a_bad_argument_is_named_and_nothing_is_written() -> Result<()> {
    let (stream, elsewhere) = (stream(), stream());
    let x = Buffer::from_slice(&stream, &[1.0f32; 8])?;
    let foreign = Buffer::from_slice(&elsewhere, &[1.0f32; 4])?;
    let mut y = Buffer::from_slice(&stream, &[7.0f32; 8])?;
    let mut blamed = |weight: View<f32>, layout: Layout, eps: f32, stream: &Stream| {
        let forward = NormForward::new(Norm::Rms, x.view([2, 4])?, y.view_mut(layout)?, eps);
        Ok::<_, Error>(
            forward
                .weight(weight)
                .launch(stream)
                .unwrap_err()
                .argument(),
        )
    };
    let (weight, dense) = (x.view(0..4)?, Layout::new(2, 4));
    let sparse = x.view(Layout::new(1, 4).with_column_stride(2))?;
    let repeated = x.view(Layout::new(2, 2).with_row_stride(0))?;

    assert_eq!(blamed(weight, dense, 0.0, &elsewhere)?, Some("stream"));
    for bad in [(&foreign).into(), sparse, repeated, x.view(0..3)?] {
        assert_eq!(blamed(bad, dense, 0.0, &stream)?, Some("weight"));
    }
    assert_eq!(blamed(weight, dense, -1.0, &stream)?, Some("eps"));
    for bad in [Layout::new(1, 4), dense.with_row_stride(2)] {
        assert_eq!(blamed(weight, bad, 0.0, &stream)?, Some("y"));
    }
    assert_holds(&stream, &y, &[7.0; 8]);
    Ok(())
}

#[test]
fn layer_norm_with_every_operand() -> Result<()> {
    let stream = stream();
    let x = Buffer::from_slice(&stream, &[1.0f32, 2.0])?;
    let residual = Buffer::from_slice(&stream, &[0.0f32, 3.0])?;
    let parameters = Buffer::from_slice(&stream, &[1.0f32, 2.0, 10.0, 20.0])?;
    let [mut y, mut sum] = [poisoned(&stream, 2)?, poisoned(&stream, 2)?];
    let [mut mean, mut rstd] = [poisoned(&stream, 1)?, poisoned(&stream, 1)?];

    NormForward::new(Norm::Layer, x.view([1, 2])?, y.view_mut([1, 2])?, 0.0)
        .residual(residual.view([1, 2])?)
        .sum(sum.view_mut([1, 2])?)
        .weight(parameters.view(0..2)?)
        .weight_offset(1.0)
        .bias(parameters.view(2..4)?)
        .mean(&mut mean)
        .rstd(&mut rstd)
        .launch(&stream)?;

    assert_holds(&stream, &sum, &[1.0, 5.0]);
    assert_holds(&stream, &mean, &[3.0]);
    assert_holds(&stream, &rstd, &[0.5]);
    assert_holds(&stream, &y, &[8.0, 23.0]);
    Ok(())
}

#[test]
fn heads_of_a_packed_buffer_and_their_residual_in_place() -> Result<()> {
    let stream = stream();
    let token = [9.0, 1.0, 1.0, -3.0, 3.0, 9.0];
    let mut packed = Buffer::from_slice(&stream, &token.repeat(2))?;
    let mut residual = Buffer::from_slice(&stream, &[1.0, -3.0, 0.0, 0.0].repeat(2))?;
    let heads = Layout::new(2, 2).with_offset(1).with_slabs(2, 6);

    NormForward::in_place(Norm::Rms, packed.view_mut(heads)?, 0.0)
        .residual_in_place(residual.view_mut([4, 2])?)
        .launch(&stream)?;

    assert_holds(
        &stream,
        &packed,
        &[9.0, 1.0, -1.0, -1.0, 1.0, 9.0].repeat(2),
    );
    assert_holds(&stream, &residual, &[2.0, -2.0, -3.0, 3.0].repeat(2));
    Ok(())
}

#[test]
fn listed_rows_of_a_transposed_input() -> Result<()> {
    let stream = stream();
    let x = Buffer::from_slice(&stream, &[2.0f32, -3.0, 2.0, 3.0])?;
    let indices = Buffer::from_slice(&stream, &[1i64, 1, 0])?;
    let mut y = poisoned(&stream, 6)?;
    let by_column = Layout::new(2, 2).with_row_stride(1).with_column_stride(2);

    NormForward::new(Norm::Rms, x.view(by_column)?, y.view_mut([3, 2])?, 0.0)
        .row_indices(&indices)
        .launch(&stream)?;

    assert_holds(&stream, &y, &[-1.0, 1.0, -1.0, 1.0, 1.0, 1.0]);
    Ok(())
}

#[test]
fn listed_rows_cannot_be_normalised_in_place() -> Result<()> {
    let stream = stream();
    let mut x = Buffer::from_slice(&stream, &[2.0f32; 4])?;
    let indices = Buffer::from_slice(&stream, &[1i32, 0])?;

    let refused = NormForward::in_place(Norm::Rms, x.view_mut([2, 2])?, 0.0)
        .row_indices(&indices)
        .launch(&stream);

    assert!(matches!(refused, Err(Error::Overlap { .. })), "{refused:?}");
    assert_holds(&stream, &x, &[2.0; 4]);
    Ok(())
}

#[test]
fn a_unit_gradient_is_kept_only_where_upstream_is_one() -> Result<()> {
    let stream = stream();
    let logits = Buffer::<f32>::zeros(&stream, 4)?;
    let targets = Buffer::from_slice(&stream, &[0i32, 0])?;
    let lse = Buffer::from_slice(&stream, &[2f32.ln(); 2])?;
    let upstream = Buffer::from_slice(&stream, &[1.0, 4.0])?;
    // The first row is not the true gradient, which shows that it is skipped.
    let mut gradient = Buffer::from_slice(&stream, &[7.0f32, 7.0, -0.5, 0.5])?;
    let mut options = LossOptions::default();
    options.reduction = Reduction::None;

    let shape = [2, 2];
    CrossEntropyBackward::new(
        logits.view(shape)?,
        &targets,
        &lse,
        gradient.view_mut(shape)?,
    )
    .loss_options(options)
    .upstream(&upstream)
    .held_upstream(Some(1.0))
    .launch(&stream)?;

    assert_holds(&stream, &gradient, &[7.0, 7.0, -2.0, 2.0]);
    Ok(())
}

#[test]
fn rounding_and_a_tuned_plan() -> Result<()> {
    let stream = stream();
    let x = Buffer::from_slice(&stream, &[3.0, 4.0].map(bf16::from_f32))?;
    let weight = Buffer::from_slice(&stream, &[bf16::from_f32(3.0); 2])?;
    let mut y = Buffer::<bf16>::zeros(&stream, 2)?;
    for (rounding, expected) in [(Rounding::Single, 3.390625), (Rounding::Llama, 3.40625)] {
        let forward = NormForward::new(Norm::Rms, x.view([1, 2])?, y.view_mut([1, 2])?, 0.0)
            .weight(&weight)
            .rounding(rounding);
        let mut options = LaunchOptions::default();
        options.schedule = Schedule::Persistent;
        let forward = forward.options(options);
        assert_eq!(forward.plan()?.schedule, Schedule::Persistent);

        options.plan = Some(tune::Tuner::without_cache().plan(forward.as_raw()?, &stream)?);
        forward.options(options).launch(&stream)?;
        assert_eq!(y.to_vec(&stream)?[1].to_f32(), expected);
    }
    Ok(())
}

#[test]
fn fp8_with_one_scale_or_one_for_each_row() -> Result<()> {
    let stream = stream();
    let x = Buffer::from_slice(&stream, &[2.0f32, 2.0, -2.0, -2.0])?;
    let scale = Buffer::from_slice(&stream, &[2.0])?;
    let mut y = Buffer::<E4M3>::zeros(&stream, 4)?;
    let mut transposed = Buffer::<E4M3>::zeros(&stream, 4)?;
    let mut amax = Buffer::zeros(&stream, 1)?;
    let [mut scale_inv, mut row_scale_inv] = [poisoned(&stream, 1)?, poisoned(&stream, 2)?];

    NormForward::new(Norm::Rms, x.view([2, 2])?, y.view_mut([2, 2])?, 0.0)
        .scale(&scale)
        .scale_inv(&mut scale_inv)
        .amax(&mut amax)
        .transposed(transposed.view_mut([2, 2])?)
        .launch(&stream)?;
    assert_eq!(y.to_vec(&stream)?, [0x40, 0x40, 0xC0, 0xC0].map(E4M3));
    assert_eq!(
        transposed.to_vec(&stream)?,
        [0x40, 0xC0, 0x40, 0xC0].map(E4M3)
    );
    assert_holds(&stream, &scale_inv, &[0.5]);
    assert_holds(&stream, &amax, &[1.0]);

    NormForward::new(Norm::Rms, x.view([2, 2])?, y.view_mut([2, 2])?, 0.0)
        .row_scale_inv(&mut row_scale_inv)
        .launch(&stream)?;
    assert_eq!(y.to_vec(&stream)?, [0x7E, 0x7E, 0xFE, 0xFE].map(E4M3));
    assert_holds(&stream, &row_scale_inv, &[1.0 / 448.0; 2]);
    Ok(())
}

#[test]
fn backward_apart_added_to_dx_and_over_dy() -> Result<()> {
    let stream = stream();
    let shape = [1, 4];
    let x = Buffer::from_slice(&stream, &[1.0f32, 5.0, 1.0, 5.0])?;
    let statistics = Buffer::from_slice(&stream, &[3.0, 0.5])?;
    let weight = Buffer::from_slice(&stream, &[1.0f32; 4])?;
    let mut dy = Buffer::from_slice(&stream, &[4.0f32, 0.0, 0.0, 0.0])?;
    let [mut dx, mut dweight, mut dbias] = [4; 3].map(|len| poisoned(&stream, len).unwrap());
    let (x, mean, rstd) = (
        x.view(shape)?,
        statistics.view(0..1)?,
        statistics.view(1..2)?,
    );

    let backward = NormBackward::new(Norm::Layer, x, dy.view(shape)?, rstd, dx.view_mut(shape)?)
        .mean(mean)
        .weight(&weight)
        .weight_offset(1.0)
        .dsum(x)
        .dweight(&mut dweight)
        .dbias(&mut dbias);
    let mut workspace = Buffer::zeros(&stream, backward.workspace_bytes()?)?;
    backward.workspace(&mut workspace).launch(&stream)?;
    assert_holds(&stream, &dx, &[3.0, 5.0, -1.0, 5.0]);
    assert_holds(&stream, &dweight, &[-4.0, 0.0, 0.0, 0.0]);
    assert_holds(&stream, &dbias, &[4.0, 0.0, 0.0, 0.0]);

    NormBackward::new(Norm::Layer, x, dy.view(shape)?, rstd, dx.view_mut(shape)?)
        .mean(mean)
        .dsum_in_place()
        .launch(&stream)?;
    assert_holds(&stream, &dx, &[4.0, 5.0, -2.0, 5.0]);

    NormBackward::in_place(Norm::Layer, x, dy.view_mut(shape)?, rstd)
        .mean(mean)
        .launch(&stream)?;
    assert_holds(&stream, &dy, &[1.0, 0.0, -1.0, 0.0]);
    Ok(())
}

#[test]
fn cross_entropy_and_its_backward_agree() -> Result<()> {
    let stream = stream();
    let mut logits = Buffer::<f32>::zeros(&stream, 4)?;
    let targets = Buffer::from_slice(&stream, &[0i32, 1])?;
    let weights = Buffer::from_slice(&stream, &[1.0f32, 3.0])?;
    let upstream = Buffer::from_slice(&stream, &[2.0, 4.0])?;
    let [mut loss, mut lse, mut gradient] = [2, 2, 4].map(|len| poisoned(&stream, len).unwrap());
    let mut options = LossOptions::default();
    options.reduction = Reduction::None;
    let (ln2, expected) = (2f32.ln(), [-1.0, 1.0, 6.0, -6.0]);

    let forward = CrossEntropy::new(logits.view([2, 2])?, &targets, &mut loss)
        .loss_options(options)
        .class_weights(&weights)
        .lse(&mut lse)
        .upstream(&upstream)
        .gradient(gradient.view_mut([2, 2])?);
    let mut workspace = Buffer::zeros(&stream, forward.workspace_bytes()?)?;
    forward.workspace(&mut workspace).launch(&stream)?;
    assert_holds(&stream, &loss, &[ln2, 3.0 * ln2]);
    assert_holds(&stream, &lse, &[ln2; 2]);
    assert_holds(&stream, &gradient, &expected);
    assert_holds(&stream, &logits, &[0.0; 4]);

    let backward = CrossEntropyBackward::in_place(logits.view_mut([2, 2])?, &targets, &lse)
        .loss_options(options)
        .class_weights(&weights)
        .upstream(&upstream);
    let mut workspace = Buffer::zeros(&stream, backward.workspace_bytes()?)?;
    backward.workspace(&mut workspace).launch(&stream)?;
    assert_holds(&stream, &logits, &expected);
    Ok(())
}

#[test]
fn a_bad_target_raises_the_flag() -> Result<()> {
    let stream = stream();
    let mut logits = Buffer::<f16>::zeros(&stream, 4)?;
    let targets = Buffer::from_slice(&stream, &[4i64])?;
    let (mut loss, mut flag) = (Buffer::zeros(&stream, 1)?, Buffer::zeros(&stream, 1)?);

    let call = CrossEntropy::in_place(logits.view_mut([1, 4])?, &targets, &mut loss);
    let mut workspace = Buffer::zeros(&stream, call.workspace_bytes()?)?;
    (call.bad_target(&mut flag).workspace(&mut workspace)).launch(&stream)?;

    assert!(loss.to_vec(&stream)?[0].is_nan());
    assert_eq!(flag.to_vec(&stream)?, [1]);
    Ok(())
}

#[test]
fn empty_buffers_make_no_rows() -> Result<()> {
    let stream = stream();
    let nothing = Buffer::<f32>::zeros(&stream, 0)?;
    let mut dx = Buffer::<f32>::zeros(&stream, 0)?;
    let mut dbias = poisoned(&stream, 8)?;
    let x = nothing.view([0, 8])?;

    let backward =
        NormBackward::new(Norm::Rms, x, x, &nothing, dx.view_mut([0, 8])?).dbias(&mut dbias);
    let mut workspace = Buffer::zeros(&stream, backward.workspace_bytes()?)?;
    backward.workspace(&mut workspace).launch(&stream)?;

    assert_holds(&stream, &dbias, &[0.0; 8]);
    Ok(())
}

/// Every other row of 500 columns starts within a sector, which moves its spans to other threads.
#[test]
fn an_aligned_matrix_gives_the_same_bits_wherever_it_lies() -> Result<()> {
    let (stream, [rows, columns]) = (stream(), [16, 500]);
    let values: Vec<_> = (0..rows * columns)
        .map(|index| (index as f32).sin())
        .collect();
    let bits_at = |offset| -> Result<Vec<u32>> {
        let mut x = Buffer::<f32>::zeros(&stream, offset + values.len())?;
        x.write(&stream, offset, &values)?;
        let mut y = poisoned(&stream, values.len())?;
        let x = x.view(Layout::new(rows, columns).with_offset(offset))?;
        NormForward::new(Norm::Layer, x, y.view_mut([rows, columns])?, 1e-6).launch(&stream)?;
        let y = y.to_vec(&stream)?;
        assert!(y.iter().all(|value| value.is_finite()));
        Ok(y.into_iter().map(f32::to_bits).collect())
    };
    assert_eq!(bits_at(0)?, bits_at(4)?);
    Ok(())
}
