"""Reading and listing many S3 objects through obstore, for a fraction of s3fs's CPU, with s3fs's keys and endpoint."""

import os
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from lookalike.io.backend import TooLargeError
from lookalike.io.s3_errors import from_obstore

PAGE_KEYS = 1000
_CLIENT_OPTIONS = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"}
_obstore_works = True


def _after_fork() -> None:
    global _obstore_works
    _obstore_works = "obstore" not in sys.modules  # A child lacks the threads that it started.


os.register_at_fork(after_in_child=_after_fork)


def _obstore() -> Any:
    """The whole package. Threads that each began by importing another part of it could deadlock."""
    import obstore

    return obstore


def is_plain_key(key: str) -> bool:
    """Whether obstore can read this key in this process."""
    return _obstore_works and key.isprintable() and {"", ".", ".."}.isdisjoint(key.split("/"))


def wait_for(fs: Any, call: Any, *arguments: Any, **options: Any) -> Any:
    """The result of an asynchronous call on the file system's own thread."""
    from fsspec.asyn import sync

    return sync(fs.loop, call, *arguments, **options)


class Bulk:
    """Threads may share it."""

    def __init__(self, fs: Any, credentials: Any) -> None:
        self._fs, self._credentials = fs, credentials
        self._stores: dict[tuple[str, float, float], Any] = {}
        self._lock = threading.Lock()
        meta = fs.s3.meta
        host = meta.endpoint_url.split("://")[1]
        self._is_aws = host in ("s3.amazonaws.com", f"s3.{meta.region_name}.amazonaws.com")
        is_special_endpoint = not self._is_aws and host.startswith(("s3-fips.", "s3.dualstack."))
        has_other_options = fs.s3_additional_kwargs or meta.config.proxies or set(fs.client_kwargs) - _CLIENT_OPTIONS
        self._is_usable = not (is_special_endpoint or has_other_options or fs.requester_pays)

    def reaches(self, bucket: str) -> bool:
        """False for directory buckets, and wherever s3fs is configured in a way that obstore isn't told of."""
        return self._is_usable and not bucket.endswith("--x-s3")

    def page(self, bucket: str, folder: str, start: str | None) -> list[Any] | None:
        """The objects that follow `start`. None where obstore can't be trusted with this page."""
        # It drops the slashes around a key, so "/a" passes for "a", and a folder's marker for an empty file.
        if not folder and (start or "") < "0":
            return None

        def first_page(store: Any) -> list[Any]:
            return list(next(store.list(folder or None, offset=start, chunk_size=PAGE_KEYS), []))

        found = self._try(bucket, start or folder + "x", first_page)
        return found if found is not None and all(it["size"] for it in found) else None

    def piece(self, bucket: str, key: str, start: int, end: int) -> memoryview | None:
        """A range of an object, as a view that copies nothing. None where s3fs has to read it."""
        return self._try(bucket, key, lambda store: memoryview(store.get_range(key, start=start, end=end)))

    def _try(self, bucket: str, key: str, call: Callable[[Any], Any]) -> Any:
        """`call` on the bucket's store. None for a key such as "a//b", or a failure that s3fs will explain."""
        if not self.reaches(bucket) or not is_plain_key(key):
            return None
        from botocore.exceptions import BotoCoreError

        try:
            return call(self._store(bucket, 30, 120))
        except (_obstore().exceptions.BaseError, BotoCoreError, OSError, ValueError):
            return None

    def read(self, bucket: str, key: str, max_bytes: int, timeout_s: float, within_s: float) -> bytes:
        try:
            result = self._store(bucket, timeout_s, within_s).get(key)
            if result.meta["size"] > max_bytes:
                raise TooLargeError(max_bytes)
            return result.bytes().to_bytes()
        except (FileNotFoundError, _obstore().exceptions.BaseError) as error:
            raise from_obstore(error) from None

    def _store(self, bucket: str, timeout_s: float, within_s: float) -> Any:
        with self._lock:
            if (key := (bucket, timeout_s, within_s)) not in self._stores:
                self._stores[key] = self._new_store(*key)
            return self._stores[key]

    def _new_store(self, bucket: str, timeout_s: float, within_s: float) -> Any:
        wait = timedelta(seconds=timeout_s)
        whole = timedelta(seconds=within_s)
        options: Any = {"allow_http": True, "connect_timeout": wait, "read_timeout": wait, "timeout": whole}
        if ca_bundle := self._fs.session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(ca_bundle).read_bytes()
        provider: Any = self._fresh_credentials
        return _obstore().store.S3Store(
            bucket,
            client_options=options,
            retry_config={"max_retries": 0},
            credential_provider=provider,
            skip_signature=not self._credentials,
            **self._place_of(bucket),
        )

    def _place_of(self, bucket: str) -> dict[str, Any]:
        from botocore.exceptions import ClientError

        meta = self._fs.s3.meta
        if self._is_aws:  # Unlike s3fs, obstore doesn't follow a bucket to its region.
            try:
                answer = wait_for(self._fs, self._fs.s3.head_bucket, Bucket=bucket)
            except ClientError as error:
                answer = error.response
            return {"region": answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", meta.region_name)}
        region = "us-east-1" if meta.region_name == "aws-global" else meta.region_name
        if (meta.config.s3 or {}).get("addressing_style") == "virtual":
            endpoint = meta.endpoint_url.replace("://", f"://{bucket}.")
            return {"endpoint": endpoint, "region": region, "virtual_hosted_style_request": True}
        return {"endpoint": meta.endpoint_url, "region": region}

    def _fresh_credentials(self) -> dict[str, Any]:
        keys = wait_for(self._fs, self._credentials.get_frozen_credentials) if self._credentials else None
        return {
            "access_key_id": keys.access_key if keys else "",
            "secret_access_key": keys.secret_key if keys else "",
            "token": keys.token if keys else None,
            # botocore renews a role's keys at least ten minutes before they lapse.
            "expires_at": datetime.now(UTC) + timedelta(minutes=8),
        }
