"""After any history, an incremental store holds what a cold one would."""

import os
import random
from dataclasses import replace

import pytest

import lookalike
from lookalike.store import parts, releases, versions
from lookalike.tasks import indexing
from tests.support.runs import assert_same_items, command, picture

_ANYTHING = ("--accept", "coverage,label-recall,hold", "--shard-images", 5)
_CRASHES = [(parts, "write_part"), (indexing, "merge_index"), (versions, "write_manifest"), (releases, "append")]


class History:
    def __init__(self, shop, seed):
        self.shop, self.random, self.clock = shop, random.Random(seed), 0

    def put(self, name, content):
        self.clock += 1
        (self.shop.folder / name).write_bytes(content)
        os.utime(self.shop.folder / name, (self.clock, self.clock))

    def some(self):
        return self.random.sample(self.shop.rows(), 2)

    def add(self):
        self.shop.add(3, seed=self.random.getrandbits(32))

    def edit(self):
        for row in self.some():
            # Few enough seeds that content comes back, and is shared between items.
            self.put(row["uri"], picture(self.random.randrange(4)))

    def swap(self):
        first, second = (row["uri"] for row in self.some())
        contents = [(self.shop.folder / name).read_bytes() for name in (first, second)]
        self.put(first, contents[1])
        self.put(second, contents[0])

    def spoil(self):
        self.put(self.some()[0]["uri"], b"spoilt")

    def relabel(self):
        chosen = self.some()
        self.shop.write([row | {"label": "other"} if row in chosen else row for row in self.shop.rows()])

    def remove(self):
        chosen = self.some()
        self.shop.write([row for row in self.shop.rows() if row not in chosen])

    def night(self):
        self.shop.reindex(*_ANYTHING)

    def backfill(self):
        self.shop.run("backfill", "--max-images", 2)

    def crash(self):
        self.add()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*self.random.choice(_CRASHES), lambda *_: 1 / 0)
            self.shop.reindex(*_ANYTHING, status=1)

    def rollback(self):
        listed = command("versions", self.shop.store, "--json").json
        if any(version["status"] == "superseded" for version in listed):
            command("rollback", self.shop.store)

    def prune(self):
        command("prune", self.shop.store, "--grace-days", 0, "--keep", 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_HISTORIES", 3))))
def test_an_incremental_run_holds_the_same_items_as_a_cold_one(shop, tmp_path, seed):
    shop.write(shop.rows()[::3])
    history = History(shop, seed)
    names = ["add", "edit", "swap", "spoil", "relabel", "remove", "night", "backfill", "crash", "rollback", "prune"]
    for name in ["night", *history.random.sample(names * 2, len(names) * 2), "night"]:
        getattr(history, name)()
    cold = replace(shop, store=str(tmp_path / "cold"))
    cold.reindex(*_ANYTHING)

    assert_same_items(shop.items(), cold.items())
    assert shop.rejected() == cold.rejected()
    assert lookalike.open(shop.store).items.sort_by("id") == lookalike.open(cold.store).items.sort_by("id")
