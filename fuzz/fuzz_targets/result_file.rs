#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rowfuse_fuzz::result_file(bytes));
