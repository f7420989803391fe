"""A location in an S3 bucket."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.redact import redact_uri
from kfp_rlhf.trainer.store import cache, s3
from kfp_rlhf.trainer.store.folder import replacing
from kfp_rlhf.trainer.store.location import FileInfo, Location
from kfp_rlhf.trainer.store.manifest import digest

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CopySourceTypeDef

T = TypeVar("T")

_ONE_PART = 8 * 2**20  # boto3 moves a larger file in parts of this size, ten at once.
_COPYING = TransferConfig(multipart_chunksize=8 * _ONE_PART)  # The server does it, so parts can be large.
_ONCE = TransferConfig(num_download_attempts=1)  # Its own retries would multiply the wait for a silent server.
_ABSENT = ("NoSuchKey", "404")
_UPGRADE = "Upgrade it to a release with conditional writes, or choose a root on another store."


class Bucket(Location):
    def __init__(self, uri: str) -> None:
        self.bucket, _, prefix = uri[len("s3://") :].partition("/")
        if not self.bucket or "@" in self.bucket or ":" in self.bucket:
            raise InputError(f"{redact_uri(uri)} is not of the form s3://BUCKET/PREFIX. Keys go in the environment.")
        self.prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.uri = f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def __truediv__(self, name: str) -> "Bucket":
        return Bucket(f"{self.uri}/{name}")

    def files(self) -> dict[str, FileInfo]:
        return {name: info for name, info in self.walk() if name[-1:] not in ("", "/")}

    def walk(self, start: str = "") -> Iterator[tuple[str, FileInfo]]:
        """Each name that begins with `start`, exactly as it is stored. A page is requested when it is needed."""
        after: dict[str, Any] = {}

        def list_page(client: "S3Client", prefix: str) -> Any:
            return client.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **after)

        while page := self._ask("list", start, list_page):
            for item in page.get("Contents", []):
                version = FileInfo(item["Size"], item["LastModified"].timestamp(), item.get("ETag", ""))
                yield item["Key"].removeprefix(self.prefix), version
            if not page.get("IsTruncated"):
                return
            after["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, name: str) -> bytes | None:
        return self._get(name)[0]

    def read_range(self, name: str, span: range) -> bytes | None:
        return self._get(name, Range=f"bytes={span.start}-{span[-1]}")[0]

    def write(self, name: str, content: bytes) -> None:
        self._ask("write", name, lambda client, key: client.put_object(Bucket=self.bucket, Key=key, Body=content))

    def swap(self, name: str, expected: bytes | None, content: bytes) -> bool:
        if expected is None:
            return self._put_if(name, content, IfNoneMatch="*")
        for etag in self._etags(name, expected):
            if self._put_if(name, content, IfMatch=etag):
                return True
            # After a lost race there is no second try: a server that wants the quotes may ignore an ETag without them.
            if self.read(name) != expected:
                break
        return False

    def require_atomic_swap(self) -> None:
        probe = f"probe-{uuid.uuid4().hex}"
        try:
            self._require_condition(probe, "If-None-Match", ["*"], b"created")
            self._require_condition(probe, "If-Match", self._etags(probe, b"created"), b"replaced")
        except BaseException:
            with contextlib.suppress(RlhfError):  # The store may be what failed, and the first error says how.
                self.delete([probe])
            raise
        self.delete([probe])

    def upload(self, name: str, path: Path) -> None:
        if path.stat().st_size < _ONE_PART:  # A managed upload starts threads, which takes longer than a small file.
            self.write(name, path.read_bytes())
        else:
            self._ask("write", name, lambda client, key: client.upload_file(str(path), self.bucket, key))

    def move(self, source: str, name: str) -> None:
        original: CopySourceTypeDef = {"Bucket": self.bucket, "Key": self.prefix + source}

        def copy(client: "S3Client", key: str) -> None:
            # Not every server has UploadPartCopy. Without it, the bytes pass through this process's memory.
            if not s3.succeeds(lambda: client.copy(original, self.bucket, key, Config=_COPYING)):
                with contextlib.closing(client.get_object(Bucket=self.bucket, Key=original["Key"])["Body"]) as body:
                    client.upload_fileobj(body, self.bucket, key)

        self._ask("write", name, copy)

    def local(self, names: Sequence[str]) -> Path:
        versions = {name: version for name in names if (version := self.version(name))}

        def download(name: str, path: Path) -> None:
            if not self.download(name, path) or self.version(name) != versions[name]:
                raise self._changed(name)

        return self._cached(versions, {name: version.size for name, version in versions.items()}, download)

    def copies(self, versions: Mapping[str, FileInfo]) -> dict[str, Path]:
        """A local copy of each file, for one request each. Copies have hashes for names, since a key may be no path.

        They share one entry of the cache, since each entry keeps a file open and is counted by the next.
        """
        names = {digest([name, version]): name for name, version in versions.items()}
        sizes = {copy: versions[name].size for copy, name in names.items()}

        def download(copy: str, path: Path) -> None:
            if not self.download(names[copy], path) or path.stat().st_size != sizes[copy]:
                raise self._changed(names[copy])

        folder = self._cached("copies", sizes, download)
        return {name: folder / copy for copy, name in names.items()}

    def download(self, name: str, path: Path) -> bool:
        def get(client: "S3Client", key: str) -> bool:
            # A managed download starts with a HEAD, whose refusal has no body to say why.
            answer = client.get_object(Bucket=self.bucket, Key=key)
            with contextlib.closing(answer["Body"]) as body, replacing(path) as draft, draft.open("wb") as file:
                # Each part is asked for with If-Match, which fails if the file changes or the server dislikes quotes.
                in_parts = functools.partial(client.download_fileobj, self.bucket, key, file, Config=_ONCE)
                if answer["ContentLength"] <= _ONE_PART or not s3.succeeds(in_parts):
                    file.seek(0)
                    file.truncate()
                    shutil.copyfileobj(body, file)
            return True

        return bool(self._ask("read", name, get))

    def version(self, name: str) -> FileInfo | None:
        def head(client: "S3Client", key: str) -> FileInfo:
            try:
                answer = client.head_object(Bucket=self.bucket, Key=key)
            except ClientError:
                client.get_object(Bucket=self.bucket, Key=key)["Body"].close()  # Its refusal says why.
                answer = client.head_object(Bucket=self.bucket, Key=key)
            return FileInfo(answer["ContentLength"], answer["LastModified"].timestamp(), answer["ETag"])

        return self._ask("read", name, head)

    def delete(self, names: list[str]) -> None:
        for name in names:
            self._ask("delete", name, lambda client, key: client.delete_object(Bucket=self.bucket, Key=key))

    def _require_condition(self, name: str, header: str, values: list[str], first: bytes) -> None:
        """Write twice on one condition, and require that only the first write takes effect. Tries each value."""
        for value in values:
            for content in (first, b"too late"):
                self._put_if(name, content, **{header.replace("-", ""): value})
            # An answer can be lost and the retry refused, so the file tells what happened.
            if (found := self.read(name)) == first:
                return
            if found == b"too late":
                raise InputError(
                    f"The server of {self.uri} ignores {header}, so racing runs could both win. {_UPGRADE}"
                )
        raise InputError(f"The server of {self.uri} refuses every {header}, so promotion cannot work. {_UPGRADE}")

    def _get(self, name: str, **options: Any) -> tuple[bytes | None, str]:
        """A file's bytes, or None if it is absent, and its ETag."""

        def get(client: "S3Client", key: str) -> tuple[bytes, str]:
            try:
                answer = client.get_object(Bucket=self.bucket, Key=key, **options)
            except ClientError as error:
                if s3.error_code(error) != "InvalidRange":
                    raise
                return b"", ""  # The file ends before the range starts.
            return answer["Body"].read(), answer.get("ETag", "")

        return self._ask("read", name, get) or (None, "")

    def _etags(self, name: str, content: bytes) -> list[str]:
        """The ETag of a file that holds this content: as given, then without quotes, which Ceph may refuse."""
        found, etag = self._get(name)
        return [etag, etag.strip('"')] if etag and found == content else []

    def _put_if(self, name: str, content: bytes, **condition: Any) -> bool:
        """Returns False if the condition is not met. A write that is repeated after a lost answer can give that too."""

        def put(client: "S3Client", key: str) -> object:
            return client.put_object(Bucket=self.bucket, Key=key, Body=content, **condition)

        return self._ask("write", name, put, "PreconditionFailed") is not None

    def _cached(self, content: object, sizes: Mapping[str, int], download: Callable[[str, Path], None]) -> Path:
        key = digest([s3.server().client.meta.endpoint_url, self.uri, content])
        return cache.filled(key, sizes, lambda name, path: path.stat().st_size == sizes[name], download)

    def _changed(self, name: str) -> RlhfError:
        return RlhfError(f"{self.uri}/{name} changed while it was read. Run again once it is written.")

    def _ask(self, action: str, name: str, request: Callable[["S3Client", str], T], *also: str) -> T | None:
        """The result of a request about a key, or None if the key is absent or the error's code is in `also`."""
        key, failed = self.prefix + name, f"Cannot {action} {self.uri}/{name}"
        return s3.server().ask(lambda client: request(client, key), self.bucket, failed, (*_ABSENT, *also))
