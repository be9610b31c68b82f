"""Runs: studies whose policies the built-in trainer trains, with their configuration and results."""
