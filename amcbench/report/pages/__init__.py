"""The Markdown pages. They depend on the records alone, so any machine writes the same bytes."""
