//! Keeps changing the banking example's tables in PostgreSQL, and shows a SQLite file following.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tempfile::TempDir;
use testbed::{PASSWORD, Postgres, Running, Sql, SqliteFile, eventually};

const LOAD: &str = "
    INSERT INTO customers SELECT gen_random_uuid(), 'Customer ' || n, 'c' || n || '@example.com', \
    'Graz' FROM generate_series(1, 200) AS n;
    INSERT INTO accounts SELECT gen_random_uuid(), customer_id, 'current', 1000 FROM customers;
    INSERT INTO merchants VALUES (gen_random_uuid(), 'Corner Grocer', 'grocery', 'Graz');";
const PAY: &str = "
    INSERT INTO payments
    SELECT gen_random_uuid(), account_id, merchant_id, round((1 + random() * 99)::numeric, 2), \
    'approved', 'demo', now(), '{food}'
    FROM accounts, merchants";
const CHANGES: [(&str, &str); 4] = [
    ("new payments", PAY),
    ("amounts corrected", "UPDATE payments SET amount = amount + 1 WHERE random() < 0.1"),
    ("payments declined", "UPDATE payments SET status = 'declined' WHERE random() < 0.05"),
    ("payments deleted", "DELETE FROM payments WHERE random() < 0.05"),
];
const IN_SOURCE: &str =
    "SELECT count(*), sum(amount * 100)::int8 FROM payments WHERE status = 'approved'";
const IN_DESTINATION: &str = "SELECT sum(payments), sum(total_cents) FROM \"account-totals\"";

pub fn run(seconds: u64) -> Result<()> {
    let folder = TempDir::new()?;
    crate::copy_example("banking", folder.path())?;
    Postgres::provide()?;
    let source = Postgres::new()?;
    source.try_rows(&format!(
        "{} {LOAD} {PAY}",
        fs::read_to_string(folder.path().join("schema.sql"))?
    ))?;
    let catalog = folder.path().join("capture.flow.yaml");
    fs::write(
        &catalog,
        fs::read_to_string(&catalog)?
            .replace("localhost:5432", &format!("127.0.0.1:{}", source.port)),
    )?;
    let (binary, file) =
        (folder.path().join("pipeline"), SqliteFile(folder.path().join("bank.db")));
    crate::run(
        crate::flowc().arg("build").arg(catalog).arg("-o").arg(&binary).stdout(Stdio::null()),
    )?;

    let mut pipeline = Command::new(binary);
    pipeline
        .args(["--live", "--state", "state", "--to", "bank.db"])
        .current_dir(&folder)
        .env("PGPASSWORD", PASSWORD);
    let _running = Running(pipeline.stderr(fs::File::create(folder.path().join("log"))?).spawn()?);
    println!(
        "Approved payments and their cents, by a query on PostgreSQL and in `account-totals` in SQLite:\n"
    );
    println!("{:<24} {:>18} {:>18} {:>9}", "", "PostgreSQL", "SQLite", "after");
    let (mut client, started) = (source.client()?, Instant::now());
    for (story, sql) in CHANGES.iter().cycle().take_while(|_| started.elapsed().as_secs() < seconds)
    {
        let (count, committed) = (client.execute(*sql, &[])?, Instant::now());
        let expected = source.sql(IN_SOURCE);
        let found = eventually(|| {
            let found = file.try_rows(IN_DESTINATION)?.concat();
            ensure!(
                found == expected,
                "SQLite has {found}. {}",
                fs::read_to_string(folder.path().join("log"))?
            );
            Ok(found)
        })?;
        let [expected, found] = [expected, found].map(|pair| pair.replace('|', "  "));
        println!(
            "{count:>4} {story:<19} {expected:>18} {found:>18} {:>6} ms",
            committed.elapsed().as_millis()
        );
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}
