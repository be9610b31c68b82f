"""The structure of a transfer matrix: its decomposition, its slopes, and Mountain detection."""
