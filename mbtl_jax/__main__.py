"""`python -m mbtl_jax` is `mbtl`."""

from mbtl_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
