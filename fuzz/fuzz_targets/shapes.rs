#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| rowfuse_fuzz::shapes(text));
