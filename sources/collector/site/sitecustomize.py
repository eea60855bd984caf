"""Python imports this at start-up, because `kinestream run` puts its folder on PYTHONPATH."""

import sys

if __name__ == "sitecustomize" and sys.version_info[0] > 2:
    __import__("_kinestream_site").start_in_place_of(__name__)
