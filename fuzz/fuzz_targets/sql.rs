#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| flowc_fuzz::check_sql(input));
