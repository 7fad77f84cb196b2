import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import torchpipes as tp

RESAMPLINGS = {
    "holdout": ({}, 1),
    "cv": ({"folds": 3}, 3),
    "repeated_cv": ({"folds": 3, "repeats": 2}, 6),
    "subsampling": ({"repeats": 4}, 4),
    "bootstrap": ({"repeats": 4}, 4),
}


def classes(*sizes, groups=None):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    if groups is None:
        return tp.as_task_classif({"y": labels}, "y")
    return tp.as_task_classif({"y": labels, "g": groups}, "y", group="g")


def counts(task, rows):
    return np.bincount(task.truth(rows), minlength=len(task.class_names)).tolist()


def test_partition_keeps_the_shares_of_the_classes():
    task = classes(100, 60, 20)
    split = tp.partition(task, [0.5, 0.3], seed=1)
    assert [counts(task, part) for part in split] == [[50, 30, 10], [30, 18, 6], [20, 12, 4]]
    assert sorted(np.concatenate([*split])) == list(range(180))


@pytest.mark.parametrize(("n_rows", "ratio", "n_train"), [(150, 0.67, 100), (10, 0.01, 1), (10, 0.99, 9), (2, 0.5, 1)])
def test_partition_rounds_and_leaves_no_part_empty(n_rows, ratio, n_train):
    split = tp.partition(tp.as_task_regr({"y": range(n_rows)}, "y"), ratio, seed=1)
    assert [len(part) for part in split] == [n_train, n_rows - n_train]


@pytest.mark.parametrize("seed", range(5))
def test_a_class_of_one_row_trains(seed):
    task = classes(20, 1, 1)
    assert counts(task, tp.partition(task, 0.5, seed).train) == [9, 1, 1]


@pytest.mark.parametrize("key", RESAMPLINGS)
def test_a_seed_fixes_the_splits_and_spares_the_global_state(key):
    values, n_splits = RESAMPLINGS[key]
    state = np.random.get_state()[1].copy()
    first, again, other = (
        [split.test.tolist() for split in tp.rsmp(key, **values).split(classes(30, 30), seed)] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(map(tuple, first))) == n_splits
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize("key", RESAMPLINGS)
def test_splits_are_stratified_and_use_the_ids_of_a_filtered_task(key):
    task = classes(40, 15).filter(range(10, 55))
    for train, test in tp.rsmp(key, **RESAMPLINGS[key][0]).split(task, seed=1):
        assert counts(task, train) == ([30, 15] if key == "bootstrap" else [20, 10])
        assert sorted([*set(train), *test]) == list(range(10, 55))


@pytest.mark.parametrize("key", RESAMPLINGS)
def test_groups_and_copies_of_a_row_stay_together(key):
    resampling = tp.rsmp(key, **RESAMPLINGS[key][0])
    grouped = classes(40, 20, groups=np.arange(60) // 4)
    for train, test in resampling.split(grouped, seed=1):
        assert len(test)
        assert not set(train // 4) & set(test // 4)
    for train, test in resampling.split(classes(9, 9).filter([*range(18)] * 2), seed=1):
        assert len(test)
        assert not set(train) & set(test)


def test_grouped_folds_are_stratified():
    task = classes(48, 12, groups=np.arange(60) // 4)
    assert [counts(task, split.test) for split in tp.rsmp("cv", folds=3).split(task, seed=1)] == [[16, 4]] * 3


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(1, 12), min_size=4, max_size=6), st.integers(2, 4))
def test_folds_are_even_however_small_the_classes(sizes, folds):
    task = classes(*sizes)
    tests = [split.test for split in tp.rsmp("cv", folds=folds).split(task, seed=0)]
    table = np.array([counts(task, test) for test in tests])
    assert sorted(np.concatenate(tests)) == list(range(task.nrow))
    assert np.ptp(table, axis=0).max() <= 1
    assert np.ptp(table.sum(axis=1)) <= 1


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.integers(0, 5), min_size=9, max_size=9))
def test_each_group_is_tested_once_and_no_fold_is_empty(groups):
    task = classes(8, 3, 1, groups=[0, 1, 2, *groups])
    tested = [set(task.filter(split.test).groups) for split in tp.rsmp("cv", folds=3).split(task, seed=0)]
    assert all(tested)
    assert sorted(group for fold in tested for group in fold) == sorted(set(task.groups))


@pytest.mark.parametrize("ratio", [0, 1, 67, [0.5, 0.5], [0.2, 0.2, 0.2], np.nan])
def test_a_ratio_must_be_a_share(ratio):
    with pytest.raises(tp.ParamError, match="one or two shares"):
        tp.partition(classes(5, 5), ratio)


def test_too_few_rows_or_groups_and_bare_frames_are_refused():
    with pytest.raises(tp.DataError, match=r"too few rows \(4\) for 10"):
        tp.rsmp("cv").split(classes(2, 2))
    with pytest.raises(tp.DataError, match=r"too few groups \(1\)"):
        tp.partition(classes(2, 2, groups=[0] * 4))
    with pytest.raises(tp.DataError, match="as_task_classif"):
        tp.partition(classes(2, 2).data())
