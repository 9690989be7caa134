"""Usage: python -m tools.bandwidth.deepseek. It needs a Hopper card, and vLLM's wheel."""

import itertools
import sys

from ..timing import empty_results
from . import kernels, layer

try:
    empty_results()
    for line in itertools.chain(kernels.measure(), layer.measure()):
        print(line, flush=True)
except ValueError as error:
    sys.exit(str(error))
