"""`kinestream report` and `kinestream diff`."""
