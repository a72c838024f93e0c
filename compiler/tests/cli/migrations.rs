//! Tables that a migration fills, constrains or makes a view of.

use crate::{Project, derived};

const FIELDS: &str = "n: {}, price: { type: string, format: number }";

#[test]
fn seeds_and_constraints_are_compiled_and_fail_as_in_sqlite() {
    let migration = "CREATE TABLE rates (n INTEGER PRIMARY KEY, rate TEXT); INSERT INTO rates VALUES (1, '1.10'), (2, '2.5'); \
        CREATE TABLE seen (id INTEGER PRIMARY KEY, n INT CONSTRAINT small CHECK (n < 5)) STRICT; \
        CREATE VIEW rated AS SELECT id, rate FROM seen LEFT JOIN rates USING (n);";
    let lambda = "INSERT INTO seen VALUES ($id, $n); SELECT id, decimal_mul($price, rate) AS due FROM rated WHERE id = $id;";
    let project = Project::with_table(FIELDS, &[derived("out", "", migration, &[lambda])]);
    project.flowc("check").noted("Estuary");
    let run = |change| {
        project.feed(&[&[r#"{"id":1,"n":1,"price":"0.3"}"#, r#"{"id":2,"n":3}"#], &[change]]);
        project.run("--fixture in --native-only")
    };
    assert_eq!(
        run(r#"{"id":1,"n":"2","price":"0.3"}"#).out,
        "[\"a/out\",{\"due\":\"0.75\",\"id\":1}]\n[\"a/out\",{\"due\":null,\"id\":2}]\n"
    );
    run(r#"{"id":1,"n":5}"#).failed_with("CHECK constraint failed: small");
    run(r#"{"id":1,"n":1.5}"#).failed_with("cannot store REAL value in INT column seen.n");
}
