"""Computes the benchmark's derived collections with DuckDB, from the same fixture as flowc.

It is given every advantage: it reads only the columns that it needs, checks no schema, and
relies on an update carrying its whole row.
"""

import argparse
import os
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import duckdb


class Derivation(NamedTuple):
    reads: dict[str, str]
    """For each source, the columns that it needs. The first is the key."""
    query: str


PAYMENT = "payment_id account_id amount merchant_id paid_at reference status tags"
SPENDING = {"payments": "payment_id account_id amount status"}
CENTS = "round(amount::DOUBLE * 100)::BIGINT"
APPROVED = f"(SELECT account_id, {CENTS} AS cents FROM payments WHERE status = 'approved')"
DAY_IN_SECONDS = 86_400

DERIVATIONS = {
    "bank/approved": Derivation(
        {"payments": PAYMENT},
        "SELECT * EXCLUDE (arrival) FROM payments WHERE status = 'approved'",
    ),
    "bank/account-totals": Derivation(
        SPENDING,
        f"""SELECT account_id, count(*) AS payments, sum(cents)::BIGINT AS total_cents,
                   min(cents) AS smallest_cents, max(cents) AS largest_cents
            FROM {APPROVED} GROUP BY account_id""",
    ),
    "bank/account-averages": Derivation(
        SPENDING,
        f"""SELECT account_id, count(*) AS payments, sum(cents)::DOUBLE / count(*) AS average_cents
            FROM {APPROVED} GROUP BY account_id""",
    ),
    "bank/payment-details": Derivation(
        {
            "payments": PAYMENT,
            "accounts": "account_id customer_id product",
            "customers": "customer_id name email",
            "merchants": "merchant_id name trade city",
        },
        """SELECT p.* EXCLUDE (arrival), c.name AS customer, c.email, a.product,
                  m.name AS merchant, m.trade, m.city
           FROM payments p JOIN accounts a USING (account_id)
           JOIN customers c USING (customer_id) JOIN merchants m USING (merchant_id)""",
    ),
    "bank/payment-tags": Derivation(
        {"payments": PAYMENT},
        "SELECT * EXCLUDE (arrival, tags), unnest(tags) AS tag FROM payments",
    ),
    "bank/velocity": Derivation(
        {"payments": "payment_id account_id amount paid_at"},
        f"""SELECT payment_id, count(*) OVER so_far - count(*) OVER gone AS day_payments,
                   (sum(cents) OVER so_far - ifnull(sum(cents) OVER gone, 0))::BIGINT AS day_cents,
                   day_payments > 20 AS flagged
            FROM (SELECT payment_id, account_id, arrival, {CENTS} AS cents,
                         epoch(paid_at::TIMESTAMP)::BIGINT AS second FROM payments)
            WINDOW so_far AS (PARTITION BY account_id ORDER BY second, arrival
                              ROWS UNBOUNDED PRECEDING),
                   gone AS (PARTITION BY account_id ORDER BY second
                            RANGE BETWEEN UNBOUNDED PRECEDING AND {DAY_IN_SECONDS} PRECEDING)""",
    ),
    "plant/alarms": Derivation(
        {"readings": "id sensor c07 c21"},
        "SELECT id, sensor, c07 - c21 AS spread FROM events WHERE spread > 80000",
    ),
    "plant/hours": Derivation(
        {"readings": "id sensor second c00 c01 c02 c39"},
        """SELECT sensor, second // 3600 AS hour, count(*) AS readings,
                  sum(c00 + c01 + c02)::BIGINT AS energy, max(c39) AS peak
           FROM events WHERE sensor IS NOT NULL GROUP BY ALL""",
    ),
}


def literal(text: object) -> str:
    return "'{}'".format(str(text).replace("'", "''"))


def type_of(column: str) -> str:
    if column.endswith("_id"):
        return "UUID"
    return "VARCHAR[]" if column == "tags" else "VARCHAR"


def documents(fixture: Path, types: dict[str, str]) -> str:
    """A query for the documents. Whatever is not one, such as a commit, comes out as NULLs."""
    members = ", ".join(f'"{name}" {kind}' for name, kind in types.items())
    return f"""SELECT unnest(json[2]) FROM read_json({literal(fixture)}, records = false,
                   format = 'newline_delimited', ignore_errors = true,
                   columns = {{json: 'STRUCT({members})[]'}})"""


def load(db: duckdb.DuckDBPyConnection, fixture: Path, names: list[str]) -> None:
    """Defines `events`, and the live rows of each table. What is used twice is stored."""
    reads: dict[str, dict[str, None]] = {}
    for name in names:
        for source, columns in DERIVATIONS[name].reads.items():
            reads.setdefault(source, {}).update(dict.fromkeys(columns.split()))
    kind = "TABLE" if len(names) > 1 else "VIEW"
    if "readings" in reads:
        types = dict.fromkeys(reads["readings"], "BIGINT")
        db.execute(
            f"SET preserve_insertion_order = false; CREATE {kind} events AS {documents(fixture, types)}"
        )
        return

    types = {"_meta": 'STRUCT(op VARCHAR, source STRUCT("schema" VARCHAR, "table" VARCHAR))'}
    types |= {column: type_of(column) for each in reads.values() for column in each}
    db.execute(f"CREATE TABLE events AS {documents(fixture, types)}")
    # Until here the order mattered: it makes rowid a document's place in the file.
    db.execute("SET preserve_insertion_order = false")
    for source, wanted in reads.items():
        db.execute(f"""
            CREATE {kind} {source} AS
            SELECT {{op: 'c', source: _meta.source}} AS _meta, {", ".join(wanted)}, arrival
            FROM events JOIN (
                SELECT min(rowid) AS arrival, max(rowid) AS latest FROM events
                WHERE _meta.source."table" = '{source}' GROUP BY {next(iter(wanted))}
            ) ON events.rowid = latest
            WHERE _meta.op != 'd'""")


def follow(db: duckdb.DuckDBPyConnection, name: str) -> None:
    """Applies each commit to a table of payments, and stores the query's result after each."""
    columns = DERIVATIONS[name].reads["payments"].replace(" ", ", ")
    db.execute(f"DROP VIEW payments; CREATE TABLE payments AS SELECT {columns} FROM events LIMIT 0")
    ends = db.sql("""SELECT rowid FROM events WHERE _meta.op IS NULL
                     UNION SELECT max(rowid) FROM events ORDER BY 1""").fetchall()
    for (start,), (end,) in pairwise([(-1,), *ends]):
        db.execute(f"""
            CREATE OR REPLACE TABLE latest AS SELECT _meta.op, {columns} FROM events
            WHERE rowid > {start} AND rowid <= {end} AND _meta.source."table" = 'payments'
            QUALIFY row_number() OVER (PARTITION BY payment_id ORDER BY rowid DESC) = 1;
            DELETE FROM payments WHERE payment_id IN (SELECT payment_id FROM latest WHERE op != 'c');
            INSERT INTO payments SELECT {columns} FROM latest WHERE op != 'd';
            CREATE OR REPLACE TABLE result AS {DERIVATIONS[name].query}""")


def differences(db: duckdb.DuckDBPyConnection, query: str, path: Path) -> int:
    """How many rows are in only one of the query and the file. A missing member counts as null."""
    ours = db.sql(query)
    types = ", ".join(
        f'"{name}": {literal(kind)}' for name, kind in zip(ours.columns, ours.types, strict=True)
    )
    theirs = f"FROM read_json({literal(path)}, format = 'newline_delimited', columns = {{{types}}})"
    signed = f"SELECT hash(r) AS digest, 1 AS sign FROM ({query}) r UNION ALL SELECT hash(r), -1 FROM ({theirs}) r"
    return len(db.sql(f"SELECT 1 FROM ({signed}) GROUP BY digest HAVING sum(sign) != 0"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixture", type=Path, required=True)
    parser.add_argument("--name", action="append", choices=DERIVATIONS, required=True)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, help="write OUT/NAME.jsonl instead of discarding it")
    parser.add_argument(
        "--compare", type=Path, help="fail unless COMPARE/NAME.jsonl has the same rows"
    )
    parser.add_argument(
        "--every-commit", action="store_true", help="run one aggregate again after each commit"
    )
    flags = parser.parse_args()

    db = duckdb.connect(config={"threads": flags.workers})
    db.execute("SET enable_progress_bar = false")
    load(db, flags.fixture, flags.name)
    for name in flags.name:
        query = DERIVATIONS[name].query
        if flags.every_commit:
            follow(db, name)
            query = "FROM result"
        if flags.compare:
            if count := differences(db, query, flags.compare / f"{name}.jsonl"):
                sys.exit(f"flowc and DuckDB differ in {count} rows of {name}")
            continue
        path = Path(os.devnull)
        if flags.out:
            path = flags.out / f"{name}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
        db.execute(f"COPY ({query}) TO {literal(path)} (FORMAT json, USE_TMP_FILE false)")


if __name__ == "__main__":
    main()
