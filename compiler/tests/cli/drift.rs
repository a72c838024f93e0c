//! `flowc drift`.

use crate::{Project, root};

fn counts(report: &str, collection: &str) -> Vec<usize> {
    let line = report.lines().find(|line| line.starts_with(&format!("{collection} "))).unwrap();
    line.split_whitespace().skip(1).map(|count| count.parse().unwrap()).collect()
}

fn drift_of_banking(fixture: &str) -> String {
    let project = Project::new(&[("in.jsonl", fixture)]);
    let finished = project
        .command("drift --fixture in.jsonl")
        .arg(root().join("examples/banking/flow.yaml"))
        .output()
        .unwrap();
    assert!(finished.status.success(), "{}", String::from_utf8_lossy(&finished.stderr));
    String::from_utf8(finished.stdout).unwrap()
}

#[test]
fn stale_missing_and_wrong_rows_are_counted_and_failures_skipped() {
    let report = drift_of_banking(
        &std::fs::read_to_string(root().join("examples/banking/fixture.jsonl")).unwrap(),
    );
    // Rows, then stale, missing, wrong and clock only.
    assert_eq!(counts(&report, "bank/approved"), [1, 2, 0, 1, 0], "{report}");
    assert_eq!(counts(&report, "bank/account-totals"), [1, 0, 0, 1, 0], "{report}");
    assert!(
        report.contains("`/largest_cents` is 25000 in Estuary, but should be 3820"),
        "{report}"
    );
    assert!(
        report.contains("flowc's model")
            && report.contains("task for bank/account-totals would fail")
            && report.contains("in.jsonl:11: "),
        "{report}"
    );
}

#[test]
fn a_late_row_differs_only_by_the_clock() {
    let id = |last: u8| format!("00000000-0000-4000-8000-00000000000{last}");
    let payment = |number, time| {
        let document = serde_json::json!({"_meta": {"op": "c"}, "payment_id": id(number), "account_id": id(0), "amount": "1", "paid_at": time});
        format!("[\"bank/payments\",{document}]\n")
    };
    let report = drift_of_banking(
        &(payment(1, "2026-03-05T00:00:00Z") + &payment(2, "2026-03-01T00:00:00Z")),
    );
    assert_eq!(counts(&report, "bank/velocity"), [2, 0, 0, 0, 1], "{report}");
}
