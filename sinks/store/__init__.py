"""Keeps weeks of history as Parquet files, in less detail as it ages. See docs/store.md."""
