#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| flowc_fuzz::check_json(input));
