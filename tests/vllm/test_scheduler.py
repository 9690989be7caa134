"""vLLM's real scheduler under random traffic, with a model that only marks the rows it writes."""

import random

import pytest
from engines import engine

FIRST, RECENT = 20, 70


class MarkingModel:
    """A row's mark stands for its group and for all the tokens up to it."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self.marks = {}
        self.long_hits = 0  # Those that leave the first rows behind the window.

    def rows(self, request, wanted):
        """`wanted(is_exact)` gives the positions. This gives where each is, and its right mark."""
        prefixes = [0]
        for token in request.all_token_ids:
            prefixes.append(hash((prefixes[-1], token)))
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for group, (manager, table) in enumerate(zip(self.managers, tables, strict=True)):
            for position in wanted(type(manager).__name__ == "ExactRowsManager"):
                block, row = divmod(position, manager.block_size)
                assert table[block] != 0, "the null block"
                yield (table[block], row), (group, prefixes[position + 1])

    def step(self, choose):
        from vllm.v1.outputs import ModelRunnerOutput

        planned = self.scheduler.schedule()
        starts = (new.num_computed_tokens for new in planned.scheduled_new_reqs)
        self.long_hits += sum(start > FIRST + RECENT + 32 for start in starts)
        spans = {
            (request := self.scheduler.requests[name]): range(
                request.num_computed_tokens - count, request.num_computed_tokens
            )
            for name, count in planned.num_scheduled_tokens.items()
        }
        for request, new in spans.items():
            self.marks.update(self.rows(request, lambda _, new=new: new))
        for request, new in spans.items():
            ends = [*range(min(FIRST, new.stop)), *range(max(new.start - RECENT + 1, 0), new.stop)]
            seen = {True: ends, False: range(new.stop)}
            for place, mark in self.rows(request, seen.get):
                assert self.marks.get(place) == mark
        sampled = [
            [choose.randrange(200)] if new.stop == request.num_tokens else []
            for request, new in spans.items()
        ]
        names = [request.request_id for request in spans]
        self.scheduler.update_from_output(planned, ModelRunnerOutput(names, sampled))


@pytest.mark.parametrize("retention", [{}, {"prefix_cache_retention_interval": 64}], ids=str)
def test_every_row_that_a_query_sees_is_the_right_one(llama, retention):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    choose = random.Random(0)
    options = {"keep_first": FIRST, "keep_recent": RECENT}
    sizes = {"num_gpu_blocks_override": 40, "max_model_len": 704, "max_num_batched_tokens": 48}
    with engine(llama, kvcache=options, **sizes, **retention) as llm:
        core = llm.llm_engine.engine_core.engine_core
        scheduler, model = core.scheduler, MarkingModel(core.scheduler)
        pool = scheduler.kv_cache_manager.block_pool
        free, requests = pool.get_num_free_blocks(), []
        while len(requests) < 150 or scheduler.has_requests():
            if len(requests) < 150 and scheduler.get_num_unfinished_requests() < choose.randrange(
                6
            ):
                earlier = list(choose.choice(requests[-4:]).all_token_ids) if requests else []
                prompt = earlier[: choose.choice([0, 64, 200, 350, 350])]
                prompt += choose.choices(range(200), k=choose.randint(1, 150))
                until = SamplingParams(max_tokens=choose.choice([1, 20, 200]), ignore_eos=True)
                hasher = core.request_block_hasher
                requests.append(
                    Request(str(len(requests)), prompt, until, None, block_hasher=hasher)
                )
                scheduler.add_request(requests[-1])
            model.step(choose)
            if choose.random() < 0.05:  # By itself vLLM evicts a request's first blocks last.
                pool.evict_blocks({choose.randrange(1, pool.num_gpu_blocks)})
        assert pool.get_num_free_blocks() == free
    assert sum(request.num_preemptions for request in requests) >= 5
    assert model.long_hits >= 10
