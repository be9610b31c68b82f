"""Studies: an event log of picks and results that many processes share, and the loop that fills it."""
