"""The format of the store, which its sink and its readers share. See docs/store.md."""
