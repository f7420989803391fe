"""A location in an S3 bucket. The endpoint and the keys come from boto3's usual environment and files."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config

from kfp_rlhf.trainer.errors import InputError, RlhfError, first_line
from kfp_rlhf.trainer.store.location import FileInfo, Location, public

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they are allowed to do."


class Bucket(Location):
    def __init__(self, uri: str, client: "S3Client | None" = None) -> None:
        self.bucket, _, prefix = uri[len("s3://") :].partition("/")
        if not self.bucket or "@" in self.bucket:
            raise InputError(f"{public(uri)} is not of the form s3://BUCKET/PREFIX. Keys go in the environment.")
        self.prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.uri = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        if client:
            self.client = client

    @functools.cached_property
    def client(self) -> "S3Client":
        # Not every S3 server takes the SDK's own checksums. Manifests hold SHA-256 values instead.
        config = Config(
            retries={"mode": "standard"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            return boto3.Session().client("s3", config=config)
        except (ValueError, exceptions.BotoCoreError) as error:
            raise InputError(f"Cannot reach {self.uri}: {first_line(error)}. Check the AWS_* variables.") from None

    def __truediv__(self, name: str) -> "Bucket":
        return Bucket(f"{self.uri}/{name}", self.client)

    def files(self) -> dict[str, FileInfo]:
        with self._explained("list", ""):
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)
            return {
                item["Key"].removeprefix(self.prefix): FileInfo(item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            }

    def read(self, name: str) -> bytes | None:
        with self._explained("read", name), contextlib.suppress(self.client.exceptions.NoSuchKey):
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write", name):
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=content)

    def swap(self, name: str, expected: bytes | None, content: bytes) -> None:
        key = self.prefix + name
        with self._explained("write", name):
            try:
                if expected is None:
                    self.client.put_object(Bucket=self.bucket, Key=key, Body=content, IfNoneMatch="*")
                    return
                current = self.client.get_object(Bucket=self.bucket, Key=key)
                if current["Body"].read() == expected:
                    self.client.put_object(Bucket=self.bucket, Key=key, Body=content, IfMatch=current["ETag"])
            except exceptions.ClientError as error:
                if error.response["Error"].get("Code") not in _LOST_THE_RACE:
                    raise

    def upload(self, name: str, path: Path) -> None:
        with self._explained("write", name):
            self.client.upload_file(str(path), self.bucket, self.prefix + name)

    def fetch(self, name: str, scratch: Path) -> Path | None:
        path = scratch / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._explained("read", name), contextlib.suppress(self.client.exceptions.NoSuchKey):
            # A download starts with a HEAD, whose refusal has no body to say why.
            self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].close()
            self.client.download_file(self.bucket, self.prefix + name, str(path))
            return path
        return None

    def delete(self, names: list[str]) -> None:
        for name in names:
            with self._explained("delete", name):
                self.client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    @contextlib.contextmanager
    def _explained(self, action: str, name: str) -> Iterator[None]:
        """Tell a refusal, which is the user's to mend, from an outage, which a retry may outlast."""
        failed = f"Cannot {action} {self.uri}/{name}"
        try:
            yield
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise InputError(f"{failed}: no S3 credentials were found. {_KEYS}") from None
        except exceptions.ParamValidationError:
            raise InputError(f"{failed}: '{self.bucket}' is not a valid bucket name.") from None
        except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error) as error:
            # Managed transfers wrap the server's answer in an error of their own.
            answer = error.__context__ if isinstance(error, Boto3Error) else error
            if isinstance(answer, exceptions.ClientError):
                code = answer.response["Error"].get("Code")
                if code == "NoSuchBucket":
                    raise InputError(f"{failed}: there is no bucket '{self.bucket}'. Create it first.") from None
                if answer.response["ResponseMetadata"]["HTTPStatusCode"] in (401, 403):
                    raise InputError(f"{failed}: the server refused ({code}). {_KEYS}") from None
            raise RlhfError(f"{failed}: {first_line(error)}. Check the server and AWS_ENDPOINT_URL.") from None
