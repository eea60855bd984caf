"""A trace folder's store and captures in an S3 bucket, under the same paths."""

import os
import re
from pathlib import Path
from typing import Any

_SECONDS = 20


def bucket_in(path: Path) -> str | None:
    """`bucket/prefix`, if the path was given as s3://bucket/prefix."""
    return "/".join(path.parts[1:]) if path.parts[:1] == ("s3:",) else None


def open_s3() -> Any:
    """Credentials, the region and the endpoint come from wherever AWS's own tools take them."""
    from pyarrow import fs

    retries = fs.AwsStandardS3RetryStrategy(max_attempts=2)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return fs.S3FileSystem(
        endpoint_override=endpoint or None,
        connect_timeout=5,
        request_timeout=_SECONDS,
        retry_strategy=retries,
    )


def s3_reason(error: Exception) -> str:
    """Only the error's code, since a server's own words can quote a key."""
    code = re.search(r"AWS Error (\w+(?: \(HTTP status \d+\))?)", str(error))
    return code[1].lower().replace("_", " ") if code else type(error).__name__
