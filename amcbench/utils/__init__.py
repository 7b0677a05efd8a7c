"""Errors, logging, files, option parsing and code hashes."""
