"""Dataset loading: sources, indexing, content hashes, splits and the frame cache."""
