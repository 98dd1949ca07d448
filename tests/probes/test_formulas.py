import pytest
import torch

from lenstap.probes import formulas
from lenstap.probes.half_life import PIECES, letter_edges, piece_kinds


def test_half_life_is_the_first_state_below_the_threshold():
    identities = torch.tensor([[1, 0.05, 0.3, 0.0], [1, 0.5, 0.2, 0.11]]).T
    assert formulas.half_life(identities).tolist() == [1, formulas.NEVER]
    assert formulas.half_life(identities, 0.25).tolist() == [1, 2]
    assert formulas.state_column(formulas.half_life(identities)).isna().tolist() == [False, True]


def test_rounding_at_state_0_is_no_context_dominance():
    contexts, identities = torch.tensor([1 - 1e-7, 0.9, 0.2, 0.6]), torch.tensor([1, 0.5, 0.3, 0])
    assert formulas.context_dominance(contexts, identities) == 2
    assert [float(v) for v in formulas.three_phases(contexts)] == pytest.approx([2, 0.2, 0.4])


def test_rounding_does_not_choose_the_state_of_lowest_context():
    contexts = torch.tensor([[1, 1, 1], [0.9, 0.9, 0.9], [0.9 - 1e-7, 0.9 + 1e-7, 0.9 - 1e-5]])
    assert formulas.three_phases(contexts).lowest_state.tolist() == [1, 1, 2]


def test_half_precision_and_zero_vectors_give_finite_cosines():
    large = torch.full((2, 8), 6e4, dtype=torch.float16)
    large[1] = 0
    assert formulas.identity(large, torch.ones(8).half()).tolist() == pytest.approx([1, 0])


def test_a_constant_dimension_z_scores_to_zero():
    scored = formulas.z_scored(torch.tensor([3.0, 5]), torch.ones(2), torch.tensor([2.0, 0]))
    assert scored.tolist() == [1, 0]


def test_word_pieces_depend_on_both_neighbours(tokenizer):
    parts = ["The", " light", " lead", "z", "q", ".", " bank", " bank", "z"]
    ids = torch.tensor([tokenizer(part)["input_ids"] for part in parts])[:, 0]
    position, sequence = torch.tensor([*range(7), 0, 1]), torch.tensor([0] * 7 + [1] * 2)

    def kinds(keep):
        found = piece_kinds(letter_edges(tokenizer), ids, position, sequence, keep)
        return [PIECES[kind].split()[0] for kind in found]

    keep = torch.ones(9, dtype=torch.bool)
    assert " ".join(kinds(keep)) == "whole whole first later later other other first later"
    keep[3] = False
    assert [kinds(keep)[index] for index in (2, 4)] == ["other", "other"]
