from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

import lenstap as lt
from lenstap.probes import separations
from lenstap.probes.separations import METRICS
from lenstap.probes.significance import TABLE_SIZE, separation_with_interval
from tests.probes.oracles import gap


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("width", [5, 60], ids=["sums", "table"])
@pytest.mark.parametrize("metric", METRICS)
def test_value_and_interval_equal_a_jackknife_by_hand(metric, width):
    vectors, senses = noise(2, 21, width) + 2, np.array(list("abc") * 5 + list("aaabbc"))
    groups = np.arange(21) * 7 // 21 + (np.arange(21) == 20)
    table = separation_with_interval(vectors, senses, groups, metric=metric, permutations=9)
    for row, state in zip(table.itertuples(), vectors.numpy(), strict=True):
        whole = gap(state, senses, metric, groups)
        kept = [groups != g for g in range(8)]
        parts = [gap(state[k], senses[k], metric, groups[k])[2] for k in kept]
        margin = stats.t.ppf(0.975, 7) * np.sqrt(7 * np.var(parts))
        assert (row.within, row.between, row.separation) == pytest.approx(whole)
        assert (row.low, row.high) == pytest.approx((whole[2] - margin, whole[2] + margin))
        one_shot = getattr(separations, f"{metric}_separation")(torch.tensor(state), senses)
        assert one_shot[:3] == pytest.approx(gap(state, senses, metric))
        grouped = separations.cosine_separation(torch.tensor(state), senses, groups)
        assert grouped[:3] == pytest.approx(gap(state, senses, "cosine", groups))


@pytest.mark.parametrize("metric", METRICS)
def test_more_contexts_of_a_varied_label_do_not_hide_a_separation(metric):
    vectors = noise(1, 112, 16)
    vectors[0, :12] *= 0.05
    vectors[0, :12, 1] += 2
    vectors[0, :, 0] += 6
    senses = [0] * 12 + [1] * 100
    few, many = (
        separation_with_interval(vectors[:, :n], senses[:n], metric=metric, permutations=199)
        for n in (24, 112)
    )
    assert many.p[0] < 0.05 and many.low[0] > 0
    assert few.low[0] < many.separation[0] < few.high[0]


@pytest.mark.parametrize("width", [5, 100], ids=["sums", "table"])
def test_matched_sentences_do_not_bias_the_separation_below_zero(width):
    groups = torch.arange(40) // 2
    vectors = noise(50, 20, width)[:, groups] + 0.1 * noise(50, 40, width, seed=1)
    senses = torch.arange(40) % 2
    assert separation_with_interval(vectors, senses, permutations=9).separation.mean() < -0.04
    matched = separation_with_interval(vectors, senses, groups, permutations=9)
    assert matched[["separation", "chance"]].mean().abs().max() < 1e-4


def test_p_approaches_that_of_every_labelling():
    vectors = noise(1, 8, 4)
    vectors[0, :4] += 0.8
    labellings = (np.isin(range(8), chosen) for chosen in combinations(range(8), 4))
    gaps = np.array([gap(vectors[0].numpy(), senses, "cosine")[2] for senses in labellings])
    p = separation_with_interval(vectors, [0] * 4 + [1] * 4, permutations=20_000).p[0]
    assert p == pytest.approx((gaps >= gaps[0] - 1e-12).mean(), abs=0.01)


@pytest.mark.parametrize("design", ["free", "one sense a group", "both senses a group", "20 to 4"])
def test_meaningless_labels_are_called_separated_one_time_in_twenty(design):
    index, runs, false = torch.arange(24), 400, 0
    groups = index if design == "free" else index // 2
    senses = groups % 2 if design == "one sense a group" else index % 2
    if design == "20 to 4":
        groups, senses = index, index < 4
    scales = torch.tensor([0.01, 1, 5])[:, None, None]
    for seed in range(runs):
        vectors = scales * (
            noise(3, 24, 6, seed=seed) + 2 * noise(3, 24, 6, seed=-1 - seed)[:, groups]
        )
        table = separation_with_interval(vectors + 1, senses, groups, permutations=39, seed=seed)
        false += table.p.min() <= 0.05
    assert stats.binomtest(int(false), runs, 0.05).pvalue > 0.01


def test_the_interval_covers_the_true_separation():
    def draw(n, seed):
        vectors = noise(1, 2 * n, 6, seed=seed) + 1
        vectors[0, :n, 0] += 2
        return vectors, [0] * n + [1] * n

    population, senses = draw(100_000, -1)
    truth = separations.cosine_separation(population[0], senses).separation
    rows = (separation_with_interval(*draw(20, s), permutations=1).iloc[0] for s in range(200))
    assert 0.9 <= np.mean([row.low <= truth <= row.high for row in rows]) <= 0.99


def test_a_faint_state_is_not_drowned_by_a_noisy_one_and_equal_vectors_score_nothing():
    vectors = noise(4, 40, 8)
    vectors[0] = vectors[0, 0]
    vectors[1] = vectors[1, 0] * (1 + 1e-7 * (torch.arange(40) < 20)[:, None] * noise(8))
    vectors[2, :20, 0] += 3
    vectors[2] += 1000
    table = separation_with_interval(vectors, [0] * 20 + [1] * 20)
    assert table.p[:3].tolist() == [1, 1, 0.001]
    assert table.separation[:2].tolist() == [0, 0]
    assert table.separation[2] < 1e-5
    assert table.p[3] > 0.05


def test_six_contexts_cannot_reach_significance():
    vectors = noise(1, 6, 8)
    vectors[0, :3] += 50
    assert separation_with_interval(vectors, list("aaabbb")).p[0] == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("senses", ["ab", "aaa", "a"])
def test_labels_that_support_no_separation_give_empty_cells(senses):
    table = separation_with_interval(noise(2, len(senses), 4), list(senses))
    assert table[["separation", "low", "high", "p"]].isna().all(axis=None)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_thousands_of_contexts_need_no_table_of_all_pairs(metric):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        table = separation_with_interval(
            noise(1, 5000, 8), torch.arange(5000) % 2, metric=metric, permutations=49
        )
    assert 5000 <= max(sizes) <= TABLE_SIZE**2
    assert table.exact[0] == (metric == "cosine")


def test_a_sampled_distance_is_unbiased_and_its_standard_error_is_honest():
    vectors, senses = noise(700, 5), [0] * 500 + [1] * 200
    vectors[:500] += 1
    truth = separations.euclidean_separation(vectors, senses)
    gaps = [
        separations.euclidean_separation(vectors, senses, exact_size=50, seed=s) for s in range(200)
    ]
    values = np.array([sample.separation for sample in gaps])
    assert truth.exact and not any(sample.exact for sample in gaps)
    assert abs(values.mean() - truth.separation) < 3 * values.std() / np.sqrt(200)
    assert np.mean([g.standard_error for g in gaps]) == pytest.approx(values.std(), rel=0.2)


def test_a_wrong_number_of_labels_is_named():
    with pytest.raises(lt.InputError, match="groups for each of 4 vectors; got 3"):
        separation_with_interval(noise(1, 4, 2), list("aabb"), [1, 2, 3])
