"""Builds tables, rows and statistics from records. Renders nothing and never imports torch."""
