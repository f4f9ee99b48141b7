import numpy as np
import pyarrow.parquet as pq
import pytest

from lookalike.embedding.options import EmbedOptions
from lookalike.model.packaging import package_model
from lookalike.model.sources import resolve_model
from lookalike.settings.training import TrainingSettings
from lookalike.training import trainer

NO_HASHES = np.empty(0, "S16")


def package(folder, dest):
    package_model(resolve_model(str(folder), None, dest.parent), dest)
    return dest


@pytest.fixture(scope="session")
def base(tiny_model, tmp_path_factory):
    return package(tiny_model, tmp_path_factory.mktemp("base") / "model")


@pytest.fixture
def tune(base, tmp_path):
    def run(examples, *, start=base, **given):
        dest = tmp_path / f"model-{len(list(tmp_path.glob('model-*')))}"
        given = {"train": "blocks" if examples.vectors is None else "head", "batch_size": 24} | given
        places = {"checkpoints": str(tmp_path / "checkpoints"), "scratch": tmp_path, "dest": dest}
        return trainer.finetune(start, examples, TrainingSettings(**given), EmbedOptions(), **places), dest

    return run


def trained_on(folder):
    return set(pq.read_table(folder / "trained_on.parquet")["hash"].to_pylist())


def read(address):
    with open(address, "rb") as file:  # noqa: PTH123
        return file.read()
