"""Transfer matrices: construction, storage, import from other formats, and the synthetic benchmarks."""
