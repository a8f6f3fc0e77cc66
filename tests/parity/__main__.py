"""`python -m tests.parity` prints each case with its errors against TRL."""

import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")

import transformers
import trl

from tests import tiny
from tests.parity.cases import ARCHITECTURES, CASES
from tests.parity.harness import TOLERANCE, compare

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
print(f"Relative error against TRL {trl.__version__}, at the worst step. The bar is {TOLERANCE:g}.\n")
print(f"{'':<42}" + "".join(f"{name:<22}" for name in ARCHITECTURES))
print(f"{'case':<42}" + f"{'update':<10}{'metrics':<12}" * len(ARCHITECTURES))
failed = 0
with tempfile.TemporaryDirectory() as scratch:
    models = [tiny.save_model(Path(scratch, name), name) for name in ARCHITECTURES]
    for case in CASES:
        results = [compare(case, model, Path(tempfile.mkdtemp(dir=scratch))) for model in models]
        over = [result for result in results if not max(result.update_error, result.metric_error) <= TOLERANCE]
        failed += bool(over)
        cells = "".join(f"{result.update_error:<10.1e}{result.metric_error:<12.1e}" for result in results)
        print(f"{case.name:<42}{cells}{f'FAILED (worst metric: {over[0].worst_metric})' if over else ''}", flush=True)
print(f"\n{len(CASES) - failed} of {len(CASES)} cases agree.")
sys.exit(bool(failed))
