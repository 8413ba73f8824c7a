"""Generation over a Ray Data dataset, on as many machines as the cluster has."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from qcandle.errors import InputError, QcandleError
from qcandle.generation.batching import PARALLEL, run_all
from qcandle.generation.options import Options, for_plain_prompt
from qcandle.model import load


def _worker_threads() -> int | None:
    import ray

    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU")
    return max(1, int(cpus)) if cpus else None


class Generate:
    """A class for `map_batches`. Ray makes one in each worker, so each loads the model once.

    A row's `column` is text, ids or messages; with `chat`, text is a user's message. Rows get the columns `text`,
    `finish_reason` and `error`, which is empty unless that row could not be answered.
    """

    def __init__(
        self,
        model: str,
        *,
        column: str = "prompt",
        chat: bool = False,
        parallel: int = PARALLEL,
        load_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._model = load(model, **{"threads": _worker_threads(), **(load_options or {})})
        self._column = column
        self._chat = chat
        self._parallel = parallel
        self._options = options
        self._model._request([0], for_plain_prompt(options))  # a bad option is the job's error, not every row's

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        if self._column not in batch:
            raise InputError(f"the dataset has no column {self._column!r}; it has {', '.join(batch)}")
        prompts = batch[self._column]
        rows = {}
        added = {name: np.full(len(prompts), "", object) for name in ("text", "final_text", "finish_reason", "error")}

        def requests() -> Any:
            for row, prompt in enumerate(prompts):
                try:
                    given = [{"role": "user", "content": prompt}] if self._chat and isinstance(prompt, str) else prompt
                    rows[request := self._model._request(given, self._options)] = row
                    yield request
                except QcandleError as error:
                    added["error"][row] = str(error)

        for request, error in run_all(requests(), self._parallel):
            row = rows.pop(request)
            done = request.answer.completion()
            added["text"][row] = done.text
            added["final_text"][row] = done.content
            added["finish_reason"][row] = "" if error else done.finish_reason
            added["error"][row] = str(error or "")
        return {**batch, **added}
