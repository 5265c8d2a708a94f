"""Random pipelines against their serial definition, under kills and resumes on other world sizes."""

import contextlib
import functools
import itertools
import json
import math
import random

import corpora
import pipeline_order
import pytest
from corpora import as_lists
from sources import die

import stoker


def tokens_of(number):
    return list(range(100 * number + 1, 100 * number + 1 + number * 7 % 23))


def halves(tokens):
    return [tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]] * (len(tokens) % 3)


def doubled(tokens):
    return [2 * token for token in tokens]


def row_tokens(row):
    return row["tokens"].tolist()


async def same(item):
    return item


# Each as Stoker takes it, as the definition does, and whether it changes the count.
STEPS = [
    (lambda p: p.filter(lambda t: len(t) % 4), lambda w: [t for t in w if len(t) % 4], True),
    (lambda p: p.flat_map(halves), lambda w: [half for t in w for half in halves(t)], True),
    (lambda p: p.map(doubled), lambda w: list(map(doubled, w)), False),
    (lambda p: p.map(lambda ts: list(map(doubled, ts)), batch=3), lambda w: list(map(doubled, w)), False),
    (lambda p: p.map(doubled, concurrency=3), lambda w: list(map(doubled, w)), False),
    (lambda p: p.map(same, concurrency=2), list, False),
    (
        lambda p: p.pack(16).map(row_tokens),
        lambda w: [row["tokens"] for row in pipeline_order.concat(16)(w)],
        True,
    ),
]
ENDS = [
    (lambda p: p.pack(12), pipeline_order.concat(12), True),
    (lambda p: p.pack(12, method="best_fit", overlong="split"), pipeline_order.best_fit(12), True),
]


class Program:
    def __init__(self, seed, folder, journal):
        chance = self.chance = random.Random(seed)
        self.settings = {"seed": seed, "shuffle": chance.random() < 0.8}
        sizes = {"records": chance.randint(2, 12), "per_round": chance.randint(1, 4)}
        self.packed = chance.random() < 0.5
        steps = chance.choices(STEPS, k=chance.randint(0, 3)) + [chance.choice(ENDS)] * self.packed
        self.names = [f"s{number}" for number in range(chance.choice([1, 1, 2, 5]))]
        deadly = set(chance.sample(range(40), 2))

        def load(record):
            number = record if isinstance(record, int) else int(record["id"])
            if number in deadly and journal.count("armed") and journal.first_time(f"death-{number}"):
                die()
            return tokens_of(number)

        pipelines, sources = {}, {}
        for number, name in enumerate(self.names):
            if (len(self.names) > 1 or any(step[2] for step in steps)) and chance.random() < 0.3:
                files = range(1000 * number, 1000 * number + chance.randint(20, 60))
                start = stoker.Pipeline(files)
            else:
                ids, kind = (
                    itertools.count(1000 * number),
                    chance.choice(["jsonl", "jsonl.gz", "parquet", "arrow", "tar"]),
                )
                files = [
                    list(itertools.islice(ids, chance.randint(8, 30))) for _ in range(chance.randint(2, 6))
                ]
                for at, file in enumerate(files):
                    corpora.write(folder / name / f"{at}.{kind}", [{"id": each} for each in file], group=7)
                start = stoker.read(folder / name)
            pipelines[name] = start.map(load)
            sources[name] = files, [lambda w: list(map(tokens_of, w)), *(step[1] for step in steps)]
        self.weights = {name: chance.randint(1, 9) for name in self.names}
        first = stoker.mix(pipelines, self.weights) if len(self.names) > 1 else pipelines["s0"]
        self.pipeline = functools.reduce(lambda pipeline, step: step[0](pipeline), steps, first).windows(
            **sizes
        )
        self.late = [] if any(step[2] for step in steps) else sources["s0"][1]
        self.sources = {name: (files, [] if self.late else own) for name, (files, own) in sources.items()}
        self.sizes = sizes

    def items(self, lap=0, **settings):
        settings = self.settings | self.sizes | settings
        if len(self.names) > 1:
            items = pipeline_order.mixed(self.sources, self.weights, **settings)
        else:
            items = pipeline_order.one_pass("source", *self.sources["s0"], lap=lap, **settings)
        return (functools.reduce(lambda window, step: step(window), self.late, [item])[0] for item in items)


def rows_of(batch):
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*as_lists(batch).values(), strict=True)]
    return as_lists(batch)


def listed(samples):
    return list(samples)


def check(seed, load, tmp_path, journal, workers):
    program = Program(seed, tmp_path, journal)
    chance, is_mix = program.chance, len(program.names) > 1
    assert as_lists(list(itertools.islice(program.pipeline, 50))) == list(
        itertools.islice(program.items(seed=0, shuffle=False), 50)
    )
    if workers:
        journal.note("armed")
    expected, got, state = list(itertools.islice(program.items(), 250)), [], None
    if not is_mix:
        expected = [item for lap in range(2) for item in program.items(lap)]
    while len(got) < len(expected):
        world, size = chance.choice([1, 2, 3]), chance.randint(1, 9)
        options = {
            "steps": math.inf if is_mix else None,
            "collate": "stack" if program.packed else listed,
            "even": False,
        }
        with contextlib.ExitStack() as stack:
            loaders = [
                stack.enter_context(
                    load(
                        program.pipeline,
                        size,
                        shard=(rank, world),
                        workers=workers,
                        **options,
                        **program.settings,
                    )
                )
                for rank in range(world)
            ]
            for loader in loaders if state else ():
                loader.load_state_dict(json.loads(state))
            for batches in itertools.islice(
                itertools.zip_longest(*map(iter, loaders), fillvalue=[]), chance.randint(3, 25)
            ):
                got += [row for batch in batches for row in rows_of(batch)]
            states = [loader.state_dict() for loader in loaders]
        assert len({json.dumps([each["lap"], each["position"], each["sources"]]) for each in states}) == 1
        state = json.dumps(chance.choice(states))
    assert got[: len(expected)] == expected


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.long_after_first
def test_inline(load, tmp_path, journal, seed):
    check(seed, load, tmp_path, journal, 0)


@pytest.mark.everywhere
@pytest.mark.parametrize("seed", range(20, 24))
@pytest.mark.long_after_first
def test_with_executors_that_die(load, tmp_path, journal, seed):
    check(seed, load, tmp_path, journal, 2)
