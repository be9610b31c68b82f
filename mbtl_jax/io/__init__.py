"""Atomic files, directory locks, table parsing, multi-host file access and progress reporting."""
