"""What runs shards in one process, be it the flow's own or a Ray actor."""

import gc
import threading
from typing import TYPE_CHECKING

from lookalike.index import build as index
from lookalike.plan.shards import EmbedStats, ImageShard, embed_shard
from lookalike.progress import Advance

if TYPE_CHECKING:
    from lookalike.embedding.pipeline import Embedder


class Worker:
    """Threads may share it. Its model and loaders outlive a shard, so the next one loads while this one computes."""

    def __init__(self) -> None:
        self._embedder: Embedder | None = None
        self._loaded: object = None
        self._lock = threading.RLock()

    def embed(self, shard: ImageShard, advance: Advance | None = None) -> EmbedStats:
        return embed_shard(shard, self._embedder_for(shard), advance)

    def fill(self, build: index.Build, shard: index.IndexShard) -> None:
        index.fill(build, shard)

    def rest(self) -> None:
        """End the loaders and free the model. Shards in flight raise at once."""
        with self._lock:
            if not self._embedder:
                return
            self._embedder.close()
            was_on_gpu = self._embedder.device.type == "cuda"
            self._embedder = self._loaded = None
            if was_on_gpu:  # FAISS, or a driver on the same GPU, can't use what torch keeps in its cache.
                import torch

                gc.collect()
                torch.cuda.empty_cache()

    def _embedder_for(self, shard: ImageShard) -> Embedder:
        from lookalike.embedding.pipeline import Embedder

        wanted = shard.model.backbone, shard.options
        with self._lock:
            if not (self._embedder and self._embedder.usable and self._loaded == wanted):
                self.rest()
                self._embedder = Embedder(shard.store.models.local_folder(shard.model.fingerprint), shard.options)
                self._loaded = wanted
            return self._embedder
