"""`mbtl.run` without its environment check and its report, which take most of a small run's time."""

from mbtl_jax.runs.config import resolve_run_config
from mbtl_jax.runs.driver import execute_run


def run_suite(suite, method, directory, on_round=None, **options):
    config = resolve_run_config(suite, directory, method=method, checked=False, **options)
    return execute_run(config, on_round=on_round)
