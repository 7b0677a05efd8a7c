"""Renders leaderboards as pages, figures and terminal output. Never imports torch."""
