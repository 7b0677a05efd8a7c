"""The files that runs store under `--out`: their formats, readers and writers."""
