"""Computes one of the benchmark's derived collections with Pathway.

It is given every advantage: each table is a file of its own, whose changes are numbered. It reads
them as one batch, takes only the columns that it needs, and checks no schema. Its file connectors
cannot be told where a commit ends, so with --every-commit it uses a Python connector instead.
"""

import argparse
import json
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

# CI does not install it, since it is large.
import pathway as pw  # type: ignore[import-not-found]

PAYMENT = "payment_id account_id amount merchant_id paid_at reference status tags"
META = {"op": "c", "source": {"schema": "public", "table": "payments"}}


def split(fixture: Path, folder: Path) -> None:
    with ExitStack() as stack, fixture.open() as lines:
        tables = ["accounts", "customers", "merchants", "payments"]
        files = {name: stack.enter_context((folder / name).open("w")) for name in tables}
        commit = 0
        for number, line in enumerate(map(json.loads, lines)):
            if isinstance(line, dict):
                commit += 1
            else:
                change = line[1] | {"number": number, "commit": commit}
                change["op"] = change.pop("_meta")["op"]
                print(json.dumps(change), file=files[line[0].removeprefix("bank/")])


def live_rows(path: Path, columns: str) -> pw.Table:
    """The last change to each key, unless it deletes. The first column is the key."""
    names = columns.split()
    types = {name: list[str] | None if name == "tags" else str | None for name in names}
    optional = {
        name: pw.column_definition(dtype=kind, default_value=None) for name, kind in types.items()
    }
    always = {"number": pw.column_definition(dtype=int), "op": pw.column_definition(dtype=str)}
    changes = pw.io.jsonlines.read(path, schema=pw.schema_builder(optional | always), mode="static")
    last = changes.groupby(changes[names[0]]).reduce(change=pw.reducers.argmax(changes.number))
    rows = changes.ix(last.change).filter(pw.this.op != "d")
    return rows.select(*(rows[name] for name in names))


class Commits(pw.io.python.ConnectorSubject):  # type: ignore[misc]
    """Upserts and deletes the rows of one table, and commits wherever the fixture does."""

    def __init__(self, path: Path, names: list[str]) -> None:
        super().__init__(session_type="upsert")
        self.path, self.names = path, names

    def run(self) -> None:
        commit = 0
        with self.path.open() as lines:
            for change in map(json.loads, lines):
                if change["commit"] != commit:
                    commit = change["commit"]
                    self.commit()
                send = self.delete if change["op"] == "d" else self.next
                send(**{name: change.get(name) for name in self.names})


def committed_rows(path: Path, columns: str) -> pw.Table:
    """The same rows as `live_rows`, changing from commit to commit."""
    key, *others = names = columns.split()
    schema = pw.schema_builder(
        {key: pw.column_definition(dtype=str, primary_key=True)}
        | {name: pw.column_definition(dtype=str | None) for name in others}
    )
    return pw.io.python.read(Commits(path, names), schema=schema, autocommit_duration_ms=None)


def approved(folder: Path) -> pw.Table:
    return live_rows(folder / "payments", PAYMENT).filter(pw.this.status == "approved")


def spending(folder: Path, rows: Callable[[Path, str], pw.Table] = live_rows) -> pw.Table:
    payments = rows(folder / "payments", "payment_id account_id amount status")
    cents = pw.cast(int, pw.unwrap(pw.this.amount).str.parse_float() * 100 + 0.5)
    return payments.filter(pw.this.status == "approved").select(pw.this.account_id, cents=cents)


def totals(folder: Path, rows: Callable[[Path, str], pw.Table] = live_rows) -> pw.Table:
    by_account = spending(folder, rows).groupby(pw.this.account_id)
    return by_account.reduce(
        pw.this.account_id,
        payments=pw.reducers.count(),
        total_cents=pw.reducers.sum(pw.this.cents),
        smallest_cents=pw.reducers.min(pw.this.cents),
        largest_cents=pw.reducers.max(pw.this.cents),
    )


def averages(folder: Path) -> pw.Table:
    by_account = spending(folder).groupby(pw.this.account_id)
    count, cents = pw.reducers.count(), pw.reducers.sum(pw.this.cents)
    return by_account.reduce(pw.this.account_id, payments=count, average_cents=cents / count)


def details(folder: Path) -> pw.Table:
    accounts = live_rows(folder / "accounts", "account_id customer_id product")
    customers = live_rows(folder / "customers", "customer_id name email")
    merchants = live_rows(folder / "merchants", "merchant_id name trade city")
    owners = accounts.join(customers, pw.left.customer_id == pw.right.customer_id).select(
        pw.left.account_id, pw.left.product, pw.right.email, customer=pw.right.name
    )
    payments = live_rows(folder / "payments", PAYMENT)
    owned = payments.join(owners, pw.left.account_id == pw.right.account_id).select(
        *pw.left, pw.right.product, pw.right.email, pw.right.customer
    )
    return owned.join(merchants, pw.left.merchant_id == pw.right.merchant_id).select(
        *pw.left, pw.right.trade, pw.right.city, merchant=pw.right.name
    )


def tags(folder: Path) -> pw.Table:
    payments = live_rows(folder / "payments", PAYMENT).filter(pw.this.tags.is_not_none())
    return payments.with_columns(tag=pw.unwrap(pw.this.tags)).without("tags").flatten(pw.this.tag)


DERIVATIONS: dict[str, Callable[[Path], pw.Table]] = {
    "bank/approved": approved,
    "bank/account-totals": totals,
    "bank/account-averages": averages,
    "bank/payment-details": details,
    "bank/payment-tags": tags,
}


def settle(path: Path) -> None:
    """Replaces Pathway's updates by the documents that they leave."""
    copies: Counter[str] = Counter()
    for update in map(json.loads, path.read_text().splitlines()):
        del update["time"]
        diff = update.pop("diff")
        copies[json.dumps(update | {"_meta": META})] += diff
    path.write_text("".join(f"{document}\n" for document in copies.elements()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="the folder that has a file for each table")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--split", type=Path, help="write those files from this fixture")
    task.add_argument("--name", choices=DERIVATIONS)
    parser.add_argument("--out", type=Path, help="write OUT/NAME.jsonl instead of discarding it")
    parser.add_argument("--every-commit", action="store_true", help="only for the totals")
    flags = parser.parse_args()
    if flags.split:
        split(flags.split, flags.tables)
        return

    path = flags.out / f"{flags.name}.jsonl" if flags.out else Path(os.devnull)
    path.parent.mkdir(parents=True, exist_ok=True)
    if flags.every_commit:
        pw.io.jsonlines.write(totals(flags.tables, committed_rows), path)
    else:
        pw.io.jsonlines.write(DERIVATIONS[flags.name](flags.tables), path)
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)
    if flags.out:
        settle(path)


if __name__ == "__main__":
    main()
