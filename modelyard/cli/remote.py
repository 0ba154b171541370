"""`modelyard run --ray`."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from modelyard.cli.batch import Runner
from modelyard.config import check
from modelyard.integrations.ray.cluster import connect
from modelyard.integrations.ray.placement import Request
from modelyard.integrations.ray.pool import Pool
from modelyard.integrations.ray.worker import Recipe


@contextmanager
def on_ray(keywords: Mapping[str, Any], address: str, resources: Mapping[str, Any]) -> Iterator[Runner]:
    request, recipe = check(Request, resources, origin="--ray"), Recipe.of(**keywords)
    with redirect_stdout(sys.stderr), connect(address, logging_level=logging.ERROR):  # Ray prints what workers print
        pool = Pool(recipe, request)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # what stops a job comes back as an error
        yield Runner(pool.config, pool.outcomes)
