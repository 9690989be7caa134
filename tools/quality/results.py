"""Scores of each window, kept in a file so that a stopped run can go on."""

from __future__ import annotations

import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Score:
    """One setting on one window. The losses and `kl` are means over its predictions, in nats."""

    bytes_per_token: int
    bits: float
    reference_loss: float
    loss: float
    kl: float
    top1: float
    reference_recalled: float | None = None
    recalled: float | None = None


@dataclass(frozen=True)
class Summary:
    """`change` is the share that perplexity rose by. Its standard error needs two windows."""

    setting: str
    bytes_per_token: int
    bits: float
    reference_perplexity: float
    perplexity: float
    change: float
    change_error: float | None
    kl: float
    top1: float
    reference_recalled: float | None
    recalled: float | None


def _mean_if_given(values: list[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None


def summarize(setting: str, scores: list[Score]) -> Summary:
    rises = [score.loss - score.reference_loss for score in scores]
    ratio = math.exp(statistics.fmean(rises))
    return Summary(
        setting,
        scores[0].bytes_per_token,
        scores[0].bits,
        math.exp(statistics.fmean(score.reference_loss for score in scores)),
        math.exp(statistics.fmean(score.loss for score in scores)),
        ratio - 1,
        ratio * statistics.stdev(rises) / math.sqrt(len(rises)) if len(rises) > 1 else None,
        statistics.fmean(score.kl for score in scores),
        statistics.fmean(score.top1 for score in scores),
        _mean_if_given([score.reference_recalled for score in scores]),
        _mean_if_given([score.recalled for score in scores]),
    )


class Results:
    """Scores by a key that names all that they depend on. With no path they stay in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.scores: dict[str, Score] = {}
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"--results: got {path}, needs a file in a folder that exists")
        if path is None or not path.exists():
            return
        try:
            saved = json.loads(path.read_bytes())
            self.scores = {key: Score(**score) for key, score in saved.items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"--results: got {path}, needs a file that this wrote") from error

    def add(self, key: str, score: Score) -> None:
        self.scores[key] = score
        if self._path is not None:
            # An interrupted write must not lose the rest.
            draft = self._path.with_name(self._path.name + ".new")
            draft.write_text(json.dumps({key: asdict(s) for key, s in self.scores.items()}))
            draft.replace(self._path)
