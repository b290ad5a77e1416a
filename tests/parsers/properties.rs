//! What must hold for any input to a parser. The fuzz targets check the same.

use rowfuse::{
    Architecture, DType, Device, Norm, Plan,
    bench::parse_shapes,
    raw::{Array, Matrix, NormBackward, NormForward, Operation},
    results::{Format, ResultFile, Row},
    tune::cache,
};
use std::sync::LazyLock;

/// Shapes that are accepted have a size that can be computed, and read back as they print.
pub fn shapes(text: &str) {
    let Ok(shapes) = parse_shapes(text) else {
        return;
    };
    for shape in &shapes {
        let bytes = shape
            .rows
            .checked_mul(shape.columns)
            .and_then(|n| n.checked_mul(16));
        assert!(bytes > Some(0), "{shape}");
    }
    let printed: Vec<_> = shapes.iter().map(ToString::to_string).collect();
    assert_eq!(parse_shapes(&printed.join(",")), Ok(shapes));
}

/// A file that is accepted has usable times, and keeps them and its texts when it is written again.
pub fn result_file(bytes: &[u8]) {
    let Ok(file) = ResultFile::parse(bytes) else {
        return;
    };
    assert!(!file.rows.is_empty() && file.rows.len() == file.places.len());
    let mut times = file.rows.iter().filter_map(|row| row.ms);
    assert!(times.all(|ms| ms.is_finite() && ms > 0.0));
    rows_survive_writing(&file.rows);
}

pub fn rows_survive_writing(rows: &[Row]) {
    let exact = |row: &Row| {
        let texts = [
            &row.kind, &row.tag, &row.dtype, &row.quant, &row.note, &row.plan,
        ];
        (
            texts.map(String::clone),
            row.m,
            row.n,
            row.tuned,
            row.extra_bytes,
        )
    };
    for format in [Format::Tsv, Format::Csv, Format::Json] {
        let text = format.render(&Default::default(), rows).unwrap();
        let again = ResultFile::parse(text.as_bytes()).unwrap().rows;
        assert_eq!(again.len(), rows.len(), "{text}");
        for (row, again) in rows.iter().zip(&again) {
            assert_eq!(exact(row), exact(again));
            let (before, after) = (row.ms.unwrap_or(0.0), again.ms.unwrap_or(0.0));
            assert!((before - after).abs() <= before * 1e-5, "{before} {after}");
        }
    }
}

/// Whatever plan a cache holds, an operation either takes it as it is or refuses it.
pub fn tuning_cache(bytes: &[u8]) {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::simulator(Architecture::Sm90, 0));
    let x = Matrix::new(1 << 20, DType::Bf16, 64, 4097);
    let floats = |len| Array::new(1 << 30, DType::F32, len);
    let mut forward = NormForward::new(Norm::Rms, x, x, 1e-6);
    let mut backward = NormBackward::new(Norm::Rms, x, x, floats(x.rows), x);
    (backward.weight, backward.dweight) = (Some(floats(x.columns)), Some(floats(x.columns)));

    let entries = cache::parse(bytes).unwrap_or_default().into_iter();
    for plan in entries.filter_map(|entry| serde_json::from_value::<Plan>(entry.plan).ok()) {
        (forward.options.plan, backward.options.plan) = (Some(plan), Some(plan));
        for verdict in [forward.plan(&DEVICE), backward.plan(&DEVICE)] {
            match verdict {
                Ok(taken) => assert_eq!(taken, plan),
                Err(error) => assert_eq!(error.argument(), Some("plan")),
            }
        }
    }
}
