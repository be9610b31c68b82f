"""The comparison of methods on transfer matrices: trials, baselines, intervals and published figures."""
