"""Computes one of Nexmark's queries with Pathway.

It is given every advantage: each kind of event is a file of its own, which it reads as one batch and
only if the query needs it. It takes only the columns that it needs.
"""

import argparse
import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

# CI does not install it, since it is large.
import pathway as pw  # type: ignore[import-not-found]

TEXTS = {"city", "extra", "name", "state"}
WINDOW = 10_000
HOP = 2_000


def read(folder: Path, events: str, columns: str) -> pw.Table:
    """Pathway keeps the name `id` for itself, so the files call that field `key`."""
    fields = {
        name: pw.column_definition(dtype=str if name in TEXTS else int) for name in columns.split()
    }
    path = folder / f"{events}.jsonl"
    return pw.io.jsonlines.read(path, schema=pw.schema_builder(fields), mode="static")


def opening(time: pw.ColumnExpression, length: int = WINDOW) -> pw.ColumnExpression:
    return time - time % length


def q0(folder: Path) -> pw.Table:
    return read(folder, "bid", "key auction bidder price time extra")


def q1(folder: Path) -> pw.Table:
    return q0(folder).with_columns(euros=0.908 * pw.this.price).without("price")


def q2(folder: Path) -> pw.Table:
    return read(folder, "bid", "key auction price").filter(pw.this.auction % 123 == 0)


def q3(folder: Path) -> pw.Table:
    auctions = read(folder, "auction", "key seller category").filter(pw.this.category == 10)
    state = pw.this.state
    people = read(folder, "person", "key name city state")
    local = people.filter((state == "or") | (state == "id") | (state == "ca"))
    joined = auctions.join(local, pw.left.seller == pw.right.key)
    return joined.select(pw.left.key, pw.right.name, pw.right.city, pw.right.state)


def finals(folder: Path, by: str) -> pw.Table:
    """Each auction's winning price."""
    auctions = read(folder, "auction", f"key {by} time expires")
    bids = read(folder, "bid", "auction price time")
    in_time = auctions.join(bids, pw.left.key == pw.right.auction).filter(
        (pw.right.time >= pw.left.time) & (pw.right.time <= pw.left.expires)
    )
    prices = in_time.select(pw.left.key, pw.left[by], pw.left.expires, pw.right.price)
    groups = [pw.this.key, pw.this[by], pw.this.expires]
    return prices.groupby(*groups).reduce(*groups, final=pw.reducers.max(pw.this.price))


def q4(folder: Path) -> pw.Table:
    by_category = finals(folder, "category").groupby(pw.this.category)
    return by_category.reduce(pw.this.category, average=pw.reducers.avg(pw.this.final))


def q5(folder: Path) -> pw.Table:
    latest = opening(pw.this.time, HOP)
    openings = pw.make_tuple(*(latest - back for back in range(0, WINDOW, HOP)))
    bids = read(folder, "bid", "auction time").select(pw.this.auction, opened=openings)
    groups = [pw.this.opened, pw.this.auction]
    counts = bids.flatten(pw.this.opened).groupby(*groups).reduce(*groups, bids=pw.reducers.count())
    most = counts.groupby(pw.this.opened).reduce(pw.this.opened, bids=pw.reducers.max(pw.this.bids))
    hottest = counts.join(most, pw.left.opened == pw.right.opened, pw.left.bids == pw.right.bids)
    return hottest.select(*pw.left)


def mean_of_last_ten(sales: tuple[tuple[int, int, int], ...]) -> float:
    return sum(final for _, _, final in sales[-10:]) / len(sales[-10:])


def q6(folder: Path) -> pw.Table:
    sale = pw.make_tuple(pw.this.expires, pw.this.key, pw.this.final)
    by_seller = finals(folder, "seller").groupby(pw.this.seller)
    sales = by_seller.reduce(pw.this.seller, sales=pw.reducers.sorted_tuple(sale))
    return sales.select(pw.this.seller, average=pw.apply(mean_of_last_ten, pw.this.sales))


def q7(folder: Path) -> pw.Table:
    bids = read(folder, "bid", "key auction bidder price time")
    bids = bids.with_columns(opened=opening(pw.this.time))
    best = bids.groupby(pw.this.opened).reduce(pw.this.opened, price=pw.reducers.max(pw.this.price))
    highest = bids.join(best, pw.left.opened == pw.right.opened, pw.left.price == pw.right.price)
    return highest.select(*pw.left)


def q8(folder: Path) -> pw.Table:
    opened = opening(pw.this.time)
    people = read(folder, "person", "key name time").with_columns(opened=opened)
    auctions = read(folder, "auction", "seller time").select(pw.this.seller, opened=opened)
    groups = [pw.this.seller, pw.this.opened]
    sellers = auctions.groupby(*groups).reduce(*groups)
    new = people.join(sellers, pw.left.key == pw.right.seller, pw.left.opened == pw.right.opened)
    return new.select(*pw.left)


QUERIES: dict[str, Callable[[Path], pw.Table]] = {
    query.__name__: query for query in [q0, q1, q2, q3, q4, q5, q6, q7, q8]
}


def settle(path: Path) -> None:
    """Replaces Pathway's updates by the rows that they leave."""
    copies: Counter[str] = Counter()
    for update in map(json.loads, path.read_text().splitlines()):
        row = {name.removeprefix("the_"): update[name] for name in update if name[:4] == "the_"}
        copies[json.dumps(row | {"id": row.get("key")})] += update["diff"]
    path.write_text("".join(f"{row}\n" for row in copies.elements()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path, help="the folder that has a file for each kind")
    parser.add_argument("name", choices=QUERIES)
    parser.add_argument("--out", type=Path, help="write OUT/NAME.jsonl instead of discarding it")
    flags = parser.parse_args()
    path = flags.out / f"{flags.name}.jsonl" if flags.out else Path(os.devnull)
    # An update has a `time` of its own.
    pw.io.jsonlines.write(QUERIES[flags.name](flags.events).with_prefix("the_"), path)
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)
    if flags.out:
        settle(path)


if __name__ == "__main__":
    main()
