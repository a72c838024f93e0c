"""Runs the queries of a flowc.toml on DuckDB: checks flowc's rows, and times each on loaded tables."""

import argparse
import json
import math
import statistics
import time
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb

Row = list[Any]


def load(folder: Path, threads: int) -> duckdb.DuckDBPyConnection:
    """Each file of `folder` is a table. Dates stay text, as they are in SQLite."""
    database = duckdb.connect(config={"threads": threads})
    types = "['BIGINT', 'DOUBLE', 'VARCHAR']"
    for path in folder.glob("*.csv"):
        reader = f"read_csv(?, header = true, delim = '|', auto_type_candidates = {types})"
        database.execute(f"CREATE TABLE {path.stem} AS FROM {reader}", [str(path)])
    return database


def is_same(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, int | float | Decimal):
        return math.isclose(ours, theirs, rel_tol=1e-9)
    return ours == theirs


def check(database: duckdb.DuckDBPyConnection, sql: str, written: Path) -> None:
    result = database.execute(sql)
    names = [column[0] for column in result.description]
    theirs = [list(row) for row in result.fetchall()]
    ours = [[json.loads(line)[name] for name in names] for line in written.open()]
    exact = [at for at in range(len(names)) if all(type(row[at]) in (int, str) for row in theirs)]

    def order(row: Row) -> Row:
        return [row[at] for at in exact]

    pairs = zip(sorted(ours, key=order), sorted(theirs, key=order), strict=False)
    differing = next((pair for pair in pairs if not all(map(is_same, *pair))), None)
    if differing or len(ours) != len(theirs) or not theirs:
        raise SystemExit(f"{written}: {len(ours)} rows, and DuckDB {len(theirs)}; {differing}")


def seconds(database: duckdb.DuckDBPyConnection, sql: str) -> float:
    """The rows stay in DuckDB, so that Python's share does not count."""
    start = time.perf_counter()
    database.execute(f"CREATE OR REPLACE TEMP TABLE result AS {sql}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", type=Path, help="a flowc.toml")
    parser.add_argument("tables", type=Path, help="a folder with a CSV file for each table")
    parser.add_argument("--check", type=Path, help="compare each NAME.jsonl in this folder")
    parser.add_argument("--rounds", type=int, default=0, help="print each query's median time")
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    database = load(flags.tables, flags.threads)
    for name, view in tomllib.loads(flags.settings.read_text())["views"].items():
        if flags.check:
            check(database, view["sql"], flags.check / f"{name}.jsonl")
        if flags.rounds:
            print(statistics.median(seconds(database, view["sql"]) for _ in range(flags.rounds)))


if __name__ == "__main__":
    main()
