"""Writes the banking payments as CSV and Parquet, and computes their totals from such a file."""

import argparse
import os
import sys
from pathlib import Path

import duckdb
from duckdb_peer import DERIVATIONS, PAYMENT, differences, literal, load

TOTALS = "bank/account-totals"


def export(db: duckdb.DuckDBPyConnection, fixture: Path, folder: Path) -> None:
    load(db, fixture, ["bank/approved", TOTALS])
    db.execute("SET preserve_insertion_order = true")
    typed = ", ".join(PAYMENT.split())
    text = typed.replace("tags", "to_json(tags) AS tags")
    changes = f"""SELECT _meta.op AS "_meta/op", {text} FROM events
                  WHERE _meta.source."table" = 'payments'"""
    for name, query in {
        "changes.csv": changes,
        "rows.csv": f"SELECT {text} FROM payments ORDER BY arrival",
        "rows.parquet": f"SELECT {typed} FROM payments ORDER BY arrival",
        "tenfold.parquet": f"SELECT {typed} FROM range(10), payments",
    }.items():
        db.execute(f"COPY ({query}) TO {literal(folder / name)}")


def read(db: duckdb.DuckDBPyConnection, file: Path) -> None:
    """Defines `payments`. Only a stream of changes has to be reduced to each key's last."""
    source = literal(file)
    if file.suffix == ".csv":
        source = f"read_csv({source}, types = {{payment_id: 'UUID', account_id: 'UUID'}})"
    if file.stem != "changes":
        db.execute(f"SET preserve_insertion_order = false; CREATE VIEW payments AS FROM {source}")
        return
    db.execute(f"""
        CREATE TABLE events AS
        SELECT "_meta/op" AS op, payment_id, account_id, amount, status FROM {source};
        SET preserve_insertion_order = false;
        CREATE VIEW payments AS FROM events
        WHERE rowid IN (SELECT max(rowid) FROM events GROUP BY payment_id) AND op != 'd'""")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--export", type=Path, help="write the files of this fixture into a folder")
    parser.add_argument("--compare", type=Path, help="fail unless this has the same totals")
    flags = parser.parse_args()

    db = duckdb.connect(config={"threads": flags.workers})
    db.execute("SET enable_progress_bar = false")
    if flags.export:
        export(db, flags.file, flags.export)
        return
    read(db, flags.file)
    query = DERIVATIONS[TOTALS].query
    if not flags.compare:
        db.execute(f"COPY ({query}) TO {literal(os.devnull)} (FORMAT json, USE_TMP_FILE false)")
    elif count := differences(db, query, flags.compare / f"{TOTALS}.jsonl"):
        sys.exit(f"flowc and DuckDB differ in {count} rows")


if __name__ == "__main__":
    main()
