//! The fuzz targets' properties, on seeded inputs.
#![cfg(feature = "cli")]

mod properties;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use rowfuse::results::Row;

const RESULT_FILES: [&str; 3] = [
    include_str!("../data/results-v1.tsv"),
    include_str!("../data/results-v1.json"),
    include_str!("../data/results-original.tsv"),
];
const CACHE: &str = include_str!("../data/plans-v1.json");

/// Text that is rich in the characters that mean something to a parser.
const TEXT: &str = "([\t\n\r \"'#=+@,;.\\\\u{}0-9e-]|\u{feff}|\u{a0}|\0|.){0,8}";

/// One of `samples`, with a few short stretches replaced.
fn damaged(samples: &[&'static str]) -> impl Strategy<Value = Vec<u8>> + use<> {
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, TEXT), 1..3);
    (prop::sample::select(samples.to_vec()), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.as_bytes().to_vec();
        for (place, len, text) in edits {
            let start = place.index(bytes.len());
            bytes.splice(start..(start + len).min(bytes.len()), text.bytes());
        }
        bytes
    })
}

fn plan_number() -> impl Strategy<Value = u32> {
    prop_oneof![0..4u32, (0..32).prop_map(|bits| 1u32 << bits), any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn shapes(text in "( ?[0-9]{0,11} ?[xX×*-] ?[0-9]{0,21}[,; ]?){0,3}|.{0,12}") {
        properties::shapes(&text);
    }

    #[test]
    fn damaged_result_files(bytes in damaged(&RESULT_FILES)) {
        properties::result_file(&bytes);
    }

    #[test]
    fn any_text_and_time_survive(tag in TEXT, note in TEXT, scale in -5.0..5.0, m: u64) {
        let [kind, dtype, quant] = ["fwd", "float16", "none"].map(String::from);
        let ms = Some(10f64.powf(scale));
        let row = Row { kind, tag, dtype, quant, m, ms, note, ..Row::default() };
        properties::rows_survive_writing(&[row]);
    }

    #[test]
    fn damaged_caches(bytes in damaged(&[CACHE])) {
        properties::tuning_cache(&bytes);
    }

    #[test]
    fn caches_with_any_numbers(numbers in prop::array::uniform5(plan_number())) {
        let mut cache: serde_json::Value = serde_json::from_str(CACHE).unwrap();
        let fields = ["threads", "teams", "cluster", "stages", "blocks_per_multiprocessor"];
        for (field, number) in fields.into_iter().zip(numbers) {
            cache["entries"][0]["plan"][field] = number.into();
            properties::tuning_cache(cache.to_string().as_bytes());
        }
    }
}
