"""Build a module that maps raw frames to logits from a model name, file or class."""
