"""The flows on Ray. TEST_RAY_REAL_MODEL=1 runs those that embed with the model in TEST_MODEL_DIR."""

import ipaddress
import json
import logging
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import lookalike
from lookalike.demo import draw_catalogue
from lookalike.errors import LookalikeError, UsageError
from lookalike.settings import Settings
from lookalike.store.parts import PartGoneError
from lookalike.store.store import Store
from tests.support.ray_cluster import family, is_running, kill, offline_variables, ray_cluster, until
from tests.support.runs import Shop, spawn
from tests.support.servers import QuietHandler

SHARDS = "--shard-images", 5
"""Twelve shards of the shop's sixty images."""


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory, prefect):
    with mock.patch.dict(os.environ, offline_variables(tmp_path_factory.mktemp("home"))):
        pytest.importorskip("ray")
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # In case it was imported earlier.
            mock.patch("lookalike.runtime.ray_executor._LONGEST_WAIT_S", 90),
        ):
            yield


@pytest.fixture(scope="module")
def plain(tmp_path_factory, request, prefect):
    """A shop that was indexed without Ray."""
    folder = tmp_path_factory.mktemp("plain")
    draw_catalogue(folder / "shop", labels=6, per_label=10, size=64)
    model = request.getfixturevalue("real_model" if os.environ.get("TEST_RAY_REAL_MODEL") else "tiny_model")
    shop = Shop(folder / "shop", str(folder / "store"), model)
    shop.reindex()
    return shop


@pytest.fixture(scope="module")
def _two_nodes(s3_variables):
    with ray_cluster(s3_variables) as cluster:
        cluster.add_node(cores=2)
        cluster.add_node(cores=1)
        yield cluster


@pytest.fixture
def cluster(_two_nodes, actors):
    """A head with two cores, and a second node with one."""
    _two_nodes.clear()
    return _two_nodes


@pytest.fixture
def actors(monkeypatch):
    from tests.support import ray_actors

    monkeypatch.setattr("lookalike.runtime.ray_pool.Actor", ray_actors.Watched)
    return ray_actors


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lookalike"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("lookalike"), "propagate", False)
    caplog.set_level(logging.INFO, "lookalike")
    return caplog


@pytest.fixture
def errand(actors, tmp_path):
    (tmp_path / "rows").touch()
    return partial(actors.Errand, store=Store(str(tmp_path)), rows=str(tmp_path / "rows"))


def on_ray(address, device="auto"):
    from lookalike.runtime.executor import executor_for

    return closing(executor_for(Settings(ray=address, device=device)))


def embed(executor, shards, files=()):
    """The product's task for each shard. Returns how many images they attempted."""
    from lookalike.runtime.executor import fan_out
    from lookalike.tasks.embedding import embed_shard

    steps = []
    calls = [{"shard": shard, "advance": steps.append} for shard in shards]
    results = list(fan_out(executor, embed_shard.with_options(retry_delay_seconds=0), calls, "embed", files))
    assert sum(steps) == sum(result.attempted for result in results)
    return sum(steps)


def living_actors():
    from ray._private.state import actors

    return [actor["State"] for actor in actors().values() if actor["State"] != "DEAD"]


def assert_same_index(store, expected):
    def contents(location):
        searcher = lookalike.open(location)
        order = np.argsort(searcher.items["id"].to_pylist())
        items = searcher.items.select(["id", "uri", "label", "content_hash"]).take(order)
        return items.to_pylist(), searcher.index.reconstruct(np.arange(len(order)))[order]

    (items, vectors), (expected_items, expected_vectors) = contents(store), contents(expected)
    assert items == expected_items
    difference = np.linalg.norm(vectors - expected_vectors, axis=1).max()
    print(f"{len(items)} items agree, and the largest distance between an item's two vectors is {difference:.1e}")
    # bf16 rounds by batch. The second bound makes sure that swapped vectors would show.
    assert difference < 0.02
    assert difference < np.median(np.linalg.norm(vectors - np.roll(vectors, 1, axis=0), axis=1)) / 4


@contextmanager
def local_run(shop, *options, **popen):
    """The command with `--ray local`. Yields it, and a function that gives every process that it has started."""
    run = spawn(
        "reindex", shop.catalogue, "--store", shop.store, "--model", shop.model, *options, "--ray=local", **popen
    )
    seen = set()

    def processes():
        seen.update(family(run.pid) if run.poll() is None else [])
        return [process for process in seen if is_running(process)]

    try:
        yield run, processes
    finally:
        kill(processes())
        run.communicate()


def test_ray_local_is_private_quiet_and_gives_the_same_index(plain, tmp_path, prefect_home):
    unset = "PREFECT_API_URL", "PREFECT_LOGGING_EXTRA_LOGGERS", "RAY_AUTH"
    embedded_server = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    (home := tmp_path / "home").mkdir()
    embedded_server |= {"PREFECT_HOME": str(prefect_home), "HOME": str(home)}
    shop, commands, listening, workers = replace(plain, store=str(tmp_path / "store")), set(), set(), {}
    with local_run(shop, "--json", *SHARDS, env=embedded_server) as (run, processes):
        while run.poll() is None:
            for process in processes():
                with suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()))
                    listening |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
                    if "lookalike.embedding.loader" in process.cmdline():
                        workers = process.environ() or workers
            threading.Event().wait(0.5)
        out, err = run.communicate()
        assert run.returncode == 0, err
        until(lambda: not processes(), "Ray's processes to end")

    assert json.loads(out)["embedded"] == 60
    assert all(line.startswith(("Listed", "Embedding", "Indexing", "Filling")) for line in err.splitlines()), err
    assert_same_index(shop.store, plain.store)
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert len({command for command in commands if "lookalike.runtime.server" in command}) == 1
    addresses = [ipaddress.ip_address(address) for address in listening]
    assert addresses and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
    assert workers["HOME"] == str(home)
    assert not (home / ".ray").exists()
    assert not list(Path(shop.store, "runs").rglob("*.*"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_nothing_outlives_a_run_that_is_stopped_mid_shard(shop, serve, how):
    asked, over = threading.Event(), threading.Event()

    class Stalls(QuietHandler):
        def do_GET(self):
            asked.set()
            over.wait()

    url = serve(handler=Stalls)
    shop.write([{"uri": f"{url}/{number}.jpg"} for number in range(20)])
    with local_run(shop, "--allow", url, "--read-timeout-s", 3600, process_group=0) as (run, processes):
        until(lambda: asked.is_set() or run.poll() is not None, "a worker to ask for an image")
        assert run.poll() is None, run.stderr.read()
        (raylet,) = [process for process in processes() if process.name() == "raylet"]
        (folder,) = [word.split("=")[1] for word in raylet.cmdline() if word.startswith("--temp_dir=")]
        os.killpg(run.pid, how) if how == signal.SIGINT else run.kill()
        until(lambda: not processes(), "every process to end")
        until(lambda: not Path(folder).exists(), "Ray's files to go")
        assert run.wait() != 0
        assert "Traceback" not in run.stderr.read()
    over.set()


def test_two_nodes_and_a_bucket_give_what_one_process_does_though_a_worker_dies(plain, cluster, s3, capfd):
    (cluster.notes / "die").touch()
    summary = replace(plain, store=s3).reindex("--ray", cluster.address, *SHARDS)
    assert (summary["status"], summary["embedded"]) == ("published", 60)
    assert capfd.readouterr().out == ""
    assert_same_index(s3, plain.store)

    (died,) = cluster.read("died")
    began = [note["rows"] for note in cluster.read("began") if note["pid"] != died["pid"]]
    assert len(began) == len(set(began)), "only the dead worker's shards run again"
    ended = [note for note in cluster.read("ended") if note["pid"] != died["pid"]]
    assert len({note["pid"] for note in ended}) == len({note["node"] for note in ended})
    assert all(note["threads"] == note["resources"]["CPU"] and not note["prefect"] for note in ended)
    loaders = {(note["pid"], *note["loaders"]) for note in ended}
    assert len(loaders) == len({note["pid"] for note in ended}), "a worker keeps its model and loaders"
    assert all(note["loaders"] for note in ended)
    assert {len(note["loaders"]) for note in cluster.read("rested")} == {0}
    assert {note["device"] for note in cluster.read("filled")} == {"cpu"}
    until(lambda: not list(cluster.folder.glob("*/lookalike-*")), "the workers' scratch files to go")


def test_each_node_runs_two_shards_and_none_waits_behind_a_slow_one(cluster, actors, errand):
    with on_ray(cluster.address) as executor:
        # The first ends only once all have begun, and the others once four have.
        assert embed(executor, [errand(partial(actors.meet, count)) for count in [10] + [4] * 9]) == 10
        began = cluster.read("began")
        assert sorted(note["resources"]["CPU"] for note in began[:4]) == [1, 1, 2, 2]
        assert len({note["pid"] for note in began}) == 2

        # A failure of the network is tried again, by the same actors.
        assert embed(executor, [errand(actors.fail_once)]) == 1
        assert len(cluster.read("began")) == 12

        # Any other arrives as itself, and cancels the rest.
        cluster.clear()
        with pytest.raises(PartGoneError, match=r"^A part is gone\.$") as error:
            embed(executor, [errand(actors.wait_for_go), errand(actors.lose_a_part)])
        assert error.type is PartGoneError
        assert {note["pid"] for note in cluster.read("began")} <= {note["pid"] for note in began}
        until(lambda: not any(is_running(each) for note in began for each in family(note["pid"])), "the cancelling")


def test_gpus_are_asked_for_held_one_each_lost_with_their_node_and_given_back(cluster, actors, errand, said):
    import ray

    from lookalike.runtime.executor import fan_out
    from lookalike.tasks.indexing import fill_shard

    def grow_and_shrink():
        try:
            until(lambda: "Waiting for Ray to offer a GPU" in said.text, "the run to wait")
            until(lambda: len(living_actors()) == 3, "a request for each shard")
            doomed = cluster.add_node(cores=12, gpus=2)
            until(lambda: len(cluster.read("began")) == 3, "every shard to begin")
            cluster.kill_node(doomed)
            return cluster.add_node(cores=5, gpus=1)
        finally:
            (cluster.notes / "go").touch()

    with (
        on_ray(cluster.address, "cuda") as executor,
        ThreadPoolExecutor() as background,
        mock.patch("lookalike.runtime.ray_executor._START_S", 0.5),
    ):
        last_node = background.submit(grow_and_shrink)
        try:
            assert embed(executor, [errand(actors.wait_for_go)] * 3) == 3
            began = cluster.read("began")
            assert all((note["resources"], note["device"]) == ({"GPU": 1}, "cuda") for note in began)
            assert len({note["pid"] for note in began[:3]}) == len({note["gpu"] for note in began[:3]})
            assert [note["loaders"] for note in began] == [4, 4, 4, 3, 3, 3], "a GPU's share of the cores, less two"
            assert said.text.count("Its shard will run again") == 3

            executor.rest()
            list(fan_out(executor, fill_shard, [{"build": errand(None), "shard": None}], "fill"))
            (filled,) = cluster.read("filled")
            assert (filled["pid"], filled["device"]) == (began[-1]["pid"], "cuda")
            executor.rest()
            until(lambda: not living_actors() and ray.available_resources().get("GPU") == 1, "the GPU to be free")
        finally:
            cluster.kill_node(last_node.result())
        until(lambda: "GPU" not in ray.cluster_resources(), "the cluster to be as it was")


def test_a_long_stage_asks_for_more_nodes_but_not_for_more_than_it_has_shards(cluster, actors, errand, monkeypatch):
    import ray

    def watch():
        try:
            until(lambda: len(cluster.read("began")) == 4, "both nodes to be full")
            until(lambda: sorted(living_actors()) == ["ALIVE"] * 2 + ["PENDING_CREATION"] * 3, "three requests")
        finally:
            (cluster.notes / "go").touch()

    monkeypatch.setattr("lookalike.runtime.ray_executor._GROW_AFTER_S", 0)
    monkeypatch.setattr("lookalike.runtime.ray_executor._START_S", 0)
    with ray.init(cluster.address, log_to_driver=False), ThreadPoolExecutor() as background:
        watched = background.submit(watch)
        with on_ray("127.0.0.1:1") as executor:  # The program's own connection is the one that counts.
            assert embed(executor, [errand(actors.wait_for_go)] * 5) == 5
        watched.result()
        assert ray.is_initialized()
        until(lambda: not living_actors(), "the actors to end")


def test_an_actor_takes_no_shard_until_it_is_checked_where_it_runs(cluster, actors, errand):
    import ray

    from lookalike.runtime.ray_actor import RestartedError

    shard = errand(actors.meet)
    with ray.init(cluster.address, log_to_driver=False):
        actor = ray.remote(actors.Watched).remote("cpu")
        with pytest.raises(RestartedError):
            ray.get(actor.embed.remote(shard))
        ray.get(actor.check.remote(shard.rows, []))
        assert ray.get(actor.embed.remote(shard)).attempted == 1


def test_a_run_that_gets_no_worker_gives_up(cluster, actors, errand, monkeypatch):
    monkeypatch.setattr("lookalike.runtime.ray_executor._LONGEST_WAIT_S", 0.5)
    with on_ray(cluster.address, "cuda") as executor, pytest.raises(LookalikeError, match="Ray to offer a GPU, but"):
        embed(executor, [errand(actors.meet)])


# One case only for Ray Client, whose servers take ports from 23000 up: two at once would meet each other's.
def test_ray_client_joins_the_cluster_and_passes_errors_on(cluster, actors, errand, monkeypatch, capfd):
    from ray.util.client.worker import Worker

    server_init = Worker._server_init

    def fail_once(*_):
        monkeypatch.setattr(Worker, "_server_init", server_init)
        raise ConnectionAbortedError

    monkeypatch.setattr(Worker, "_server_init", fail_once)
    with on_ray(f"ray://127.0.0.1:{cluster.client_port}") as executor:
        assert embed(executor, [errand(actors.meet)]) == 1
        executor.rest()
        with pytest.raises(PartGoneError, match=r"^A part is gone\.$"):
            embed(executor, [errand(actors.lose_a_part)])
    assert capfd.readouterr().out == ""


def test_a_shard_that_kills_every_worker_ends_the_run(cluster, actors, errand, monkeypatch, said, capfd):
    monkeypatch.setattr("lookalike.runtime.ray_executor._DEATHS", 2)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    with on_ray("auto") as executor, pytest.raises(LookalikeError, match=r"Workers keep dying.* on 127\.0\.0\.1"):
        embed(executor, [errand(actors.die)])
    assert len(cluster.read("died")) == 2
    assert said.text.count("Its shard will run again") == 1
    assert capfd.readouterr().out == ""


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs a path that differs from process to process")
def test_what_a_worker_lacks_is_named_before_any_shard(cluster, actors, errand, tmp_path, monkeypatch):
    def fault(shard, files=()):
        with pytest.raises(LookalikeError, match=r"^A Ray worker on 127\.0\.0\.1 ") as error:
            embed(executor, [shard], files)
        return error.type, str(error.value)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "image").touch()
    here, shard = "/proc/self/cwd", errand(actors.meet)
    with on_ray(cluster.address) as executor:
        kind, text = fault(replace(shard, store=Store(here), rows=f"{here}/rows"))
        assert kind is UsageError and f"can't see the store {here}. Use a bucket" in text
        kind, text = fault(shard, [f"{here}/deleted", f"{here}/image"])
        assert kind is UsageError and f"can't see the image {here}/image. Use a bucket" in text
        monkeypatch.setattr("lookalike.runtime.ray_pool.Actor", actors.Outdated)
        assert "has Lookalike 0.0.1, and this run has" in fault(shard)[1]
        monkeypatch.setattr("lookalike.runtime.ray_pool.Actor", actors.Uninstalled)
        assert "No module named 'faiss'). Install the same Lookalike" in fault(shard)[1]
    assert not cluster.read("began")


def test_a_driver_needs_no_gpu_to_ask_for_the_clusters():
    assert Settings(ray="127.0.0.1:1", device="cuda").local_device == "auto"


def test_a_stage_without_shards_never_touches_ray():
    import ray

    with on_ray("not an address") as executor:
        assert embed(executor, []) == 0
        executor.rest()
        assert not ray.is_initialized()


def test_settings_that_cannot_work_are_explained(shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Expected a Ray cluster at" in shop.reindex("--ray", f"127.0.0.1:{closed.getsockname()[1]}", status=1)
    assert "local, auto, HOST:PORT or ray://HOST:PORT" in shop.reindex("--ray", "locale", status=2)
    assert "CUDA_VISIBLE_DEVICES" in shop.reindex("--ray", "local", "--device", "cuda:1", status=2)
    with mock.patch("lookalike.runtime.executor.find_spec", return_value=None):
        assert "pip install '.[ray]'" in shop.reindex("--ray", "local", status=2)


def test_idle_gpus_are_mentioned_once(said):
    from lookalike.runtime.executor import _mention_idle_gpus

    _mention_idle_gpus.cache_clear()
    with mock.patch("torch.cuda.device_count", return_value=4), on_ray(None) as executor:
        for _ in range(2):
            executor.begin("embed", ())
    assert [message for message in said.messages if "GPU" in message] == [
        "Using 1 of 4 GPUs. To use them all, install the `ray` extra and add --ray local"
    ]
