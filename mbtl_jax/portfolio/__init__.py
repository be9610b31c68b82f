"""From evaluated policies to a portfolio: assignment, smoothing, episode allocation and plans."""
