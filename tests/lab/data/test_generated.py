import pytest

from attention_jax._lab.data import generated
from attention_jax.data import DataConfig


@pytest.mark.parametrize("task", generated.TASKS)
def test_held_out_sentences_are_never_trained_on(task):
    train, held_out = generated.generate_task(DataConfig(task, task_pairs=2000, task_min_length=1, task_max_length=2))
    assert held_out
    assert not {pair.source for pair in train} & {pair.source for pair in held_out}
    if task != "grammar":
        assert all(pair.source.split()[i] == pair.target.split()[j] for pair in train for i, j in pair.links)


def test_the_grammar_links_words_to_their_translations():
    linked = {}
    for pair in generated.generate_task(DataConfig(task_pairs=1000))[0]:
        for source, target in pair.links:
            linked.setdefault(pair.source.split()[source], set()).add(pair.target.split()[target])
    assert linked["white"] == {"blanc", "blanche", "blancs", "blanches"}
    assert linked["horses"] == {"chevaux"}
    assert {"ne", "pas", "n'aime"} <= linked["not"]
