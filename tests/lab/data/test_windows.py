"""Each token here is a different number, so a batch shows where in the text it came from."""

import itertools

import numpy as np
import pytest

from attention_jax._lab.data.batches import Cursor
from attention_jax._lab.data.windows import DocumentBatcher, StreamBatcher

DOCUMENTS = [1000 * number + np.arange(size) for number, size in enumerate([2, 3, 17, 18, 50, *[5, 9, 4] * 9])]


def epoch(batcher, number, seed=0):
    stream = batcher.stream(seed, Cursor(number, 0))
    return [batch for batch, _ in itertools.takewhile(lambda item: item[1].epoch == number, stream)]


def targets(batches):
    return np.concatenate([batch.target.ids[batch.target.is_real] for batch in batches]).tolist()


def assert_each_target_follows_its_input(batches):
    for batch in batches:
        is_real = batch.target.is_real
        np.testing.assert_array_equal(batch.previous[is_real] + 1, batch.target.ids[is_real])


@pytest.mark.parametrize("size", [2, 3, 16, 17, 18, 500])
def test_an_epoch_of_a_stream_predicts_each_token_once_in_one_shape(size):
    batcher = StreamBatcher(np.arange(size, dtype=np.uint16), context=16, batch_tokens=64)
    assert targets(batcher.one_pass()) == list(range(1, size))
    for number in range(4):
        batches = epoch(batcher, number)
        assert sorted(targets(batches)) == list(range(1, size))
        assert {batch.target.ids.shape for batch in batches} == {batcher.one_pass()[0].target.ids.shape}
        assert_each_target_follows_its_input(batches)


def test_epochs_and_seeds_cut_a_stream_at_different_places():
    batcher = StreamBatcher(np.arange(5000), context=100, batch_tokens=400)
    epochs = [epoch(batcher, 0), epoch(batcher, 1), epoch(batcher, 0, seed=1)]
    starts = [frozenset(np.concatenate([batch.target.ids[:, 0] for batch in batches])) for batches in epochs]
    assert len(set(starts)) == 3


@pytest.mark.parametrize("pack", [True, False])
def test_a_window_holds_one_document_and_at_most_the_context(pack):
    batches = epoch(DocumentBatcher(DOCUMENTS, context=16, batch_tokens=64, pack=pack, shapes=2), 0)
    assert sorted(targets(batches)) == [token for document in DOCUMENTS for token in document[1:]]
    assert_each_target_follows_its_input(batches)
    windows_per_row = []
    for target in (batch.target for batch in batches):
        assert target.ids.shape[1] <= 16
        segments = target.segments if pack else np.ones_like(target.ids)
        for ids, is_real, positions, row in zip(target.ids, target.is_real, target.positions, segments, strict=True):
            windows = [is_real & (row == segment) for segment in set(row[is_real])]
            windows_per_row.append(len(windows))
            for window in windows:
                assert positions[window].tolist() == list(range(window.sum())) == list(ids[window] - ids[window][0])
    assert (max(windows_per_row) > 1) == pack


@pytest.mark.parametrize(
    "batcher",
    [
        StreamBatcher(np.arange(200), context=16, batch_tokens=64),
        DocumentBatcher(DOCUMENTS, context=16, batch_tokens=64, pack=True, shapes=2),
    ],
    ids=["stream", "documents"],
)
def test_batches_go_on_from_any_cursor(batcher):
    whole = list(itertools.islice(batcher.stream(3, Cursor()), 12))
    assert whole[-1][1].epoch > 1
    for (_, cursor), following in itertools.pairwise(whole):
        np.testing.assert_equal(next(batcher.stream(3, cursor)), following)
