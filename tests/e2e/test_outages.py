"""The store, the table's host or the images' host goes away for a while, at each stage of each command."""

import pytest

from tests.support.runs import command
from tests.support.servers import QuietHandler

# Longer than the few tries that a bad image gets, under the `patient` fixture's waits.
OUTAGE_S = 1.2
STAGES = {
    "start": "GET .*/lookalike-store.json",
    "catalogue": "GET .*/catalogue.csv",
    "tokens": "GET .*prefix=images",
    "plan": "GET .*prefix=store(/|%2F)vectors",
    "cut shards": "PUT .*/runs/",
    "read images": "GET .*/images/extra",
    "store vectors": "PUT .*/vectors/",
    "upload": "PUT .*/versions/",
    "record": "PUT .*/releases/0",
    "clean up": "POST .*delete",
}


@pytest.fixture
def in_bucket(shop, s3, s3_client, s3_proxy, patient):
    """`in_bucket()` puts the shop in the bucket that holds its store, and reindexes it."""
    shop.store, uploaded = f"{s3}/store", set()
    shop.write(shop.rows()[:24])

    def reindex(*options, status=0):
        for name in {"catalogue.csv", *({row["uri"] for row in shop.rows()} - uploaded)}:
            s3_client.upload_file(str(shop.folder / name), s3[5:], name)
            uploaded.add(name)
        arguments = f"{s3}/catalogue.csv", "--store", shop.store, "--model", shop.model, "--json", *options
        return command("reindex", *arguments, status=status)

    return reindex


@pytest.mark.parametrize("how", ["refuse", "503"])
def test_a_reindex_outlasts_an_outage_at_every_stage(shop, in_bucket, s3_proxy, how):
    in_bucket()
    for number, (stage, request) in enumerate(STAGES.items(), 1):
        shop.add(2, seed=number)
        s3_proxy.cut(OUTAGE_S if stage == "read images" else 0.3, how, at=request, landed=stage == "record")
        run = in_bucket().json
        assert s3_proxy.outages == number, stage
        assert (run["status"], run["embedded"], run["rejected"], run["stale"]) == ("published", 2, 0, 0), stage
    assert shop.items().keys() == {row["uri"] for row in shop.rows()}
    assert len(command("versions", shop.store, "--json").json) == len(STAGES) + 1


def test_promote_rollback_download_and_prune_outlast_an_outage(shop, in_bucket, s3_proxy, tmp_path):
    first = in_bucket().json["version"]
    shop.add(2)
    staged = in_bucket("--stage").json["version"]

    s3_proxy.cut(0.3, at="PUT .*/releases/0", landed=True)
    command("promote", shop.store, staged)
    assert shop.live() == staged
    s3_proxy.cut(0.3, "503", at="PUT .*/releases/0")
    command("rollback", shop.store)
    assert shop.live() == first
    s3_proxy.cut(OUTAGE_S, at="GET .*/index.faiss")
    assert "Waiting up to" in command("download", shop.store, tmp_path / "copy").err
    assert (tmp_path / "copy" / first / "index.faiss").exists()
    s3_proxy.cut(0.3, "503", at="GET .*prefix=store(/|%2F)versions")
    command("prune", shop.store, "--keep", 1, "--grace-days", 0)
    assert shop.live() == first and s3_proxy.outages == 4


def test_an_outage_that_lasts_is_one_error_and_the_next_run_recovers(shop, in_bucket, s3_proxy, monkeypatch):
    monkeypatch.setenv("LOOKALIKE_PATIENCE_S", "0.5")
    live = in_bucket().json["version"]
    shop.add(2)
    s3_proxy.cut(at="PUT .*/versions/")
    assert in_bucket(status=1).err.splitlines()[-1].startswith(f"error: {shop.store}")
    s3_proxy.restore()
    assert shop.live() == live and in_bucket().json["indexed"] == 26


@pytest.mark.parametrize(("how", "request_"), [("503", "catalogue.csv"), ("refuse", r"/05\.jpg"), ("503", r"\.jpg")])
def test_a_web_host_that_goes_away_costs_no_image(shop, serve, proxy, patient, how, request_):
    site = proxy(serve(shop.folder))
    site.cut(OUTAGE_S, how, at=request_)
    run = command("reindex", f"{site.url}/catalogue.csv", "--store", shop.store, "--model", shop.model, "--json").json
    assert (site.outages, run["indexed"], run["rejected"]) == (1, 60, 0)


def test_a_url_that_always_fails_among_good_ones_is_not_waited_for(shop, serve, patient):
    class Site(QuietHandler):
        def do_GET(self):
            if self.path[1:] != bad:
                return super().do_GET()
            asked.append(self.path)
            return self.send_error(503)

    bad, asked = shop.rows()[30]["uri"], []
    table = f"{serve(shop.folder, Site)}/catalogue.csv"
    command("reindex", table, "--store", shop.store, "--model", shop.model)
    assert shop.rejected() == {bad: "can't be read: HTTP 503"}
    assert len(asked) < 10  # Waiting out the patience takes more than fourteen.
