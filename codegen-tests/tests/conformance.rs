//! A short run of random catalogs. `cargo xtask conformance` makes a long one.

use codegen_tests::conformance::{Tally, run, shrink};
use codegen_tests::{catalogs, sqllogictest, views};

#[test]
fn random_catalogs_agree_with_the_interpreter_and_most_are_lowered() {
    let mut tally = Tally::default();
    run(0..140, &mut tally);
    assert!(tally.is_good(), "{tally}");
}

#[test]
fn shrinking_keeps_only_the_lines_that_matter() {
    let stream: Vec<_> = (0..50).map(|line| format!("<{line}>")).collect();
    assert_eq!(
        shrink(&stream.join("\n"), |rest| rest.contains("<7>") && rest.contains("<31>")),
        "<7>\n<31>"
    );
}

#[test]
fn random_views_agree_with_the_interpreter_and_nearly_all_are_lowered() {
    let mut tally = views::Tally::default();
    views::run(0..110, &mut tally);
    assert!(tally.is_good(), "{tally}");
}

#[test]
fn sqllogictest_counts_the_queries_that_agree_and_those_that_fall_back() {
    let tally = sqllogictest::run(&catalogs().join("small.test")).unwrap().to_string();
    assert!(tally.ends_with("3 queries: 3 agree, 0 differ, 1 fall back"), "{tally}");
}
