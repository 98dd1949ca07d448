"""The choice of positions and heads, against Python's own indexing."""

import itertools
import json

import pytest
import torch

import lenstap as lt
from lenstap.instrument.model.indices import Indices


def test_numbers_and_slices_choose_what_python_does():
    ends = [None, -9, -3, -1, 0, 1, 4]
    slices = [slice(*parts) for parts in itertools.product(ends, ends, [None, 2])]
    for items in [*([one] for one in slices), [-1], [-2, -1, 0, 1, 5], [3, slice(-2, None)]]:
        wanted = {
            length: sorted(
                {i for s in items if isinstance(s, slice) for i in range(length)[s]}
                | {i % length for i in items if isinstance(i, int) and -length <= i < length}
            )
            for length in (1, 2, 3, 6, 12)
        }
        try:
            chosen = Indices.of(items)
        except lt.InputError:
            assert not any(wanted.values())
            continue
        restored = Indices.of(json.loads(json.dumps(chosen.as_json())))
        for length, expected in wanted.items():
            index = torch.arange(length)
            assert chosen.among(length) == restored.among(length) == expected, items
            assert index[chosen.mask(index, torch.tensor(length))].tolist() == expected
            assert chosen.most is None or len(expected) <= chosen.most


def test_a_wide_range_stays_small():
    for wide in (range(1, 10**12), list(range(1, 10**4))):
        assert len(json.dumps(Indices.of(wide).as_json())) < 100


@pytest.mark.parametrize("bad", [[], "3", [1.5], True, slice(None, None, -1), range(0)])
def test_what_chooses_nothing_is_refused(bad):
    with pytest.raises(lt.InputError, match="heads"):
        Indices.of(bad, "heads")
