"""The published experiments that need no training."""
