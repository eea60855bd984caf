"""A trace folder's store and captures in an S3 bucket, under the same paths."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

_SECONDS = 20


def bucket_in(path: Path) -> str | None:
    """`bucket/prefix`, if the path was given as s3://bucket/prefix."""
    return "/".join(path.parts[1:]) if path.parts[:1] == ("s3:",) else None


def open_s3(place: str) -> Any:
    """For `bucket/prefix`. Credentials and the endpoint come from where AWS's own tools take them.

    Amazon redirects a request that went to another region than the bucket's, and Arrow does not
    follow. If Amazon cannot say which it is, as in a private network, the configured one is tried.
    """
    from pyarrow import fs

    retries, region = fs.AwsStandardS3RetryStrategy(max_attempts=2), None
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not endpoint:
        with contextlib.suppress(OSError, ValueError):
            region = fs.resolve_s3_region(place.partition("/")[0])
    return fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint or None,
        connect_timeout=5,
        request_timeout=_SECONDS,
        retry_strategy=retries,
    )


def s3_reason(error: Exception) -> str:
    """Only the error's code, since a server's own words can quote a key."""
    code = re.search(r"AWS Error (\w+(?: \(HTTP status \d+\))?)", str(error))
    return code[1].lower().replace("_", " ") if code else type(error).__name__
