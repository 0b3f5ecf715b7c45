"""The training loop. It can stop at any moment, and goes on bit for bit when run again."""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterable
from typing import Any

import jax

from attention_jax._io.progress import progress_bar
from attention_jax._io.storage import exclusive
from attention_jax._io.tokenizer import SubwordTokenizer
from attention_jax.config.schema import Config
from attention_jax.data.batches import Batch, Cursor
from attention_jax.data.corpus import Corpus, load_corpus
from attention_jax.data.encoded import without_huge_lines
from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from attention_jax.runs.checkpoints import Progress
from attention_jax.runs.metrics_log import MetricsLog, summary_writer
from attention_jax.runs.workdir import Workdir
from attention_jax.training.divergence import Diverged, describe_origin, first_failure
from attention_jax.training.learner import Devices, Learner, learn_vocabulary, make_batcher
from attention_jax.training.signals import Interrupted, deferred_signals
from attention_jax.training.step import Examination, StepResult

_logger = logging.getLogger(__name__)


def train(config: Config, workdir: str | os.PathLike, *, label: str = "Training") -> Translator:
    """Trains in `workdir`, or resumes the run that is there, and returns the model as of the last step.

    All devices of all `jax.distributed` processes share each batch. `label` heads the progress bar.
    """
    if config.training.tensorboard:
        summary_writer()
    devices, directory, corpus = Devices(), Workdir(workdir), load_corpus(config.data)
    with exclusive(directory.path) if devices.is_first else contextlib.nullcontext():
        run = _Run(config, corpus, directory, devices)
        with contextlib.closing(run), deferred_signals(devices.is_alone) as signals:
            run.take_steps(label, signals)
        return run.translator()


class _Run:
    def __init__(self, config: Config, corpus: Corpus, directory: Workdir, devices: Devices):
        self.config, self.directory, self.devices = config, directory, devices
        splits = [without_huge_lines(split, config.data) for split in (corpus.train, corpus.validation)]
        serialized = b""
        if devices.is_first:
            directory.check_resumable(config, corpus)
            tokenizer = directory.tokenizer() if directory.holds_run() else learn_vocabulary(splits[0], config)
            serialized = tokenizer.serialized
        if devices.bytes_from_first(corpus.fingerprint().encode()) != corpus.fingerprint().encode():
            raise InputError(f"this process's copy of {corpus.description} differs from the first process's")
        self.tokenizer = SubwordTokenizer(devices.bytes_from_first(serialized))
        self.batches, self.validation = (make_batcher(split, self.tokenizer, config) for split in splits)
        self.learner = Learner(config, self.tokenizer.vocab_size, devices)
        self.progress = self._restore()
        self.log = None
        if devices.is_first:
            directory.write(config, corpus, self.tokenizer)
            self.log = MetricsLog(
                directory.metrics,
                size=self.progress.metrics_bytes,
                next_step=self.progress.step + 1,
                tensorboard=config.training.tensorboard,
            )

    def take_steps(self, label: str, signals: list[int]) -> None:
        settings, progress = self.config.training, self.progress
        stream = self.batches.stream(settings.seed, Cursor(progress.epoch, progress.batch))
        started, pending = time.monotonic() - progress.seconds, []
        logged, first_step = dataclasses.replace(progress), progress.step + 1
        if self.devices.is_first and first_step <= settings.steps:
            _logger.info("%s: compiling, which can take a minute the first time", label)
        with progress_bar(label, settings.steps, "step", done=progress.step, show=self.devices.is_first) as bar:
            while progress.step < settings.steps and not self._out_of_patience():
                progress.step += 1
                batch, (progress.epoch, progress.batch) = next(stream)
                probed = settings.probe_every is not None and self._due(settings.probe_every, first=True)
                pending.append((progress.step, batch, self.learner.step(batch, progress.step, probed=probed)))
                validates, stopping = self._due(settings.validate_every), bool(signals)
                logs = probed or validates or self._due(settings.log_every, first=True)
                saves = stopping or self._due(settings.checkpoint_every)
                # Otherwise one step stays in flight, so that the device never waits for the next batch.
                while len(pending) > (0 if logs or saves else 1):
                    result = self._settle(*pending.pop(0))
                progress.seconds = time.monotonic() - started
                if logs:
                    line = self._write_line(result, validates)
                    speed = (progress.tokens - logged.tokens) / max(progress.seconds - logged.seconds, 1e-6)
                    bar.set_postfix_str(f"loss {line['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
                    logged = dataclasses.replace(progress)
                if saves or progress.best_step == progress.step or self._out_of_patience():
                    self._save()
                if progress.step <= first_step + 1:
                    # A probed step and a plain one compile first. Counting that, the time left would read as hours.
                    bar.unpause()
                bar.update()
                if stopping:
                    raise Interrupted(f"stopped at step {progress.step}; run again to resume", signals[0])
        if progress.step < settings.steps:
            _logger.info("Stopped early at step %d; the best was step %s", progress.step, progress.best_step)

    def translator(self) -> Translator:
        model = jax.tree.map(jax.numpy.asarray, self.learner.state.model)
        return Translator(model, self.tokenizer, self.config.data.max_length)

    def close(self) -> None:
        if self.log is not None:
            self.log.close()

    def _restore(self) -> Progress:
        checkpoints, devices = self.directory.checkpoints, self.devices
        stored = checkpoints.latest_progress() if devices.is_first else Progress()
        progress = Progress.from_json(devices.bytes_from_first(stored.to_json().encode()))
        if progress.step:
            state = self.learner.state
            if devices.is_first:
                _logger.info("Resuming %s after step %d", self.directory.path, progress.step)
                items = ("model", "optimizer")
                state = state._replace(**{x: checkpoints.restore(progress.step, x, getattr(state, x)) for x in items})
            self.learner.state = devices.arrays_from_first(state)
        return progress

    def _due(self, every: int | None, *, first: bool = False) -> bool:
        step = self.progress.step
        return step == self.config.training.steps or (first and step == 1) or (every is not None and step % every == 0)

    def _out_of_patience(self) -> bool:
        return self.progress.stale_validations >= (self.config.training.patience or math.inf)

    def _settle(self, step: int, batch: Batch, result: StepResult) -> StepResult:
        result = jax.device_get(result)
        if not result.healthy:
            raise self._diverged(step, self.learner.examine_step(batch, step))
        self.progress.window_loss += float(result.loss)
        self.progress.window_tokens += int(result.tokens)
        self.progress.tokens += int(result.tokens)
        return result

    def _write_line(self, result: StepResult, validates: bool) -> dict[str, Any]:
        """A line holds no timing, so that the file is the same however often the run was stopped."""
        progress = self.progress
        line = {
            "step": progress.step,
            "loss": progress.window_loss / progress.window_tokens,
            "learning_rate": result.learning_rate,
            "gradient_norm": result.gradient_norm,
            "tokens": progress.tokens,
        }
        progress.window_loss, progress.window_tokens = 0.0, 0
        if validates:
            batches = self.validation.one_pass()
            line["validation_loss"] = loss = self.learner.mean_loss(batches)
            if not math.isfinite(loss):
                raise self._diverged(progress.step, self.learner.examine_validation(batches))
            progress.stale_validations += 1
            if progress.best_loss is None or loss < progress.best_loss:
                progress.best_step, progress.best_loss, progress.stale_validations = progress.step, loss, 0
        if self.log is not None:
            self.log.write(line | ({"attention": result.attention} if result.attention else {}))
        return line

    def _save(self) -> None:
        if self.log is not None:
            state, progress = self.learner.state, dataclasses.replace(self.progress, metrics_bytes=self.log.sync())
            self.directory.checkpoints.save(progress, state.model, state.optimizer, self.config.training)

    def _diverged(self, step: int, examinations: Iterable[Examination]) -> Diverged:
        failure, translator = first_failure(examinations), self.translator()
        origin = describe_origin(translator.model, failure)
        message = f"the loss or its gradient is not finite at step {step}; {origin}"
        if self.devices.is_first:
            path = self.directory.write_divergence(step, origin, failure.attention)
            saved = self.directory.checkpoints.steps()
            message += f" (details: {path})"
            message += f"; the checkpoint of step {saved[-1]} is kept" if saved else "; no checkpoint was due yet"
        return Diverged(message, step, translator)
