"""Overlays, plots, tables and the report. They are given arrays, never models.

Only this package imports matplotlib, so the function below always runs first.
"""

import contextlib
import os
import sys


def _import_matplotlib() -> None:
    """Imports matplotlib even if MPLBACKEND names a backend that is not installed.

    Jupyter and Colab set MPLBACKEND for their own Python. A program started from a notebook
    inherits it, and in another environment `import matplotlib` then raises ValueError. We draw
    without any backend, so the variable is hidden during the import. It is then put back and, if
    it is valid, applied as matplotlib would have done, so that the caller's own plots still show.
    """
    if "matplotlib" in sys.modules or not os.environ.get("MPLBACKEND"):
        return
    backend = os.environ.pop("MPLBACKEND")
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


_import_matplotlib()
