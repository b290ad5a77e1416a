#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rowfuse_fuzz::tuning_cache(bytes));
