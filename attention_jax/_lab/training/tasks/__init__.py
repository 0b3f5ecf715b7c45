"""The tasks that a model can be trained on. The loop, the command and the studies know each only as a `Task`."""

from typing import Any, Protocol

from attention_jax._lab.config.schema import Config
from attention_jax._lab.data.batches import Batches
from attention_jax._lab.data.corpus import Identified
from attention_jax._lab.training.tasks.language_modeling import LanguageModelingTask
from attention_jax._lab.training.tasks.translation import TranslationTask
from attention_jax._models.tokenization.learned import Vocabulary


class Task(Protocol):
    """A corpus that has been read, and how to make tokens, batches and scores of it."""

    @property
    def name(self) -> str:
        """What results call this kind of task."""

    @property
    def score_names(self) -> tuple[str, ...]:
        """The keys of `scores` that measure quality."""

    @property
    def corpus(self) -> Identified:
        """What a work directory records of the data."""

    def learn_vocabulary(self) -> Vocabulary:
        """Learns the tokens from the training split."""

    def batches(self, tokenizer: Any) -> tuple[Batches, Batches]:
        """Returns the training and the validation batches, given the vocabulary that this task learned."""

    def scores(self, trained: Any, validation_loss: float | None) -> dict[str, Any]:
        """Scores a model on the held-out data. Its loss there is None if the run diverged."""


def load_task(config: Config) -> Task:
    """Reads the data for the task that the model can do: a decoder alone models language, and the others translate."""
    return LanguageModelingTask(config) if config.model.is_decoder_only else TranslationTask(config)
