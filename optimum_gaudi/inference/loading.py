"""From a checkpoint and options to the pipeline for a task."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ..adapter import ensure_adapted
from ..backends import Backend, select_backend
from ..checkpoints import Checkpoint
from ..errors import UsageError, some_of
from ..execution.fp8.quant_config import refuse_quant_config
from ..execution.plan import ExecutionPlan
from ..execution.precision_choice import Precision
from ..execution.precisions import EIGHT_BITS
from ..execution.runner import Runner
from ..models.layer_features import LayerFeatures
from ..models.port import Task, static_head
from .calibration import Calibration
from .options import CTC, VECTORS, DecodingOptions, RunOptions
from .pipelines.align.aligner import Aligner
from .pipelines.base import Recognizer
from .pipelines.ctc.pipeline import CTCPipeline
from .pipelines.ctc.search.lexicon import with_language_model
from .pipelines.transducer.pipeline import TransducerPipeline
from .pipelines.vectors import Labels, VectorPipeline
from .pipelines.whisper.pipeline import WhisperPipeline

_RECOGNIZERS: dict[str, Any] = {"ctc": CTCPipeline, "seq2seq": WhisperPipeline, "transducer": TransducerPipeline}


def recognizer_for(model: Any, extractor: Any, tokenizer: Any, run: RunOptions, options: DecodingOptions) -> Recognizer:
    """For a model where it is. `run.dtype` may be a `Precision` that has been chosen already."""
    ensure_adapted(model)
    if (head := static_head(model)) is None or head.task not in _RECOGNIZERS:
        raise UsageError(f"{type(model).__name__} cannot transcribe. Pass Whisper, a transducer or a CTC model.")
    home, precision = Checkpoint(head.name_or_path), run.dtype
    if not isinstance(precision, Precision):
        backend = select_backend(model.device.type)
        precision = Precision.choose(backend, run.dtype, run.fp8_target, home if home.name else None)
    kind, frontend = _RECOGNIZERS[head.task], head.port.frontend(head.config, extractor)
    options = with_language_model(options, home) if kind.kind == CTC else options
    pipeline = kind(_runner(head, run, precision), frontend, tokenizer, run.batch_size, options)
    pipeline.workers = run.workers
    if precision.config.measures and precision.config.file:
        pipeline.measure = Calibration(head, precision.config.file)
    return pipeline


def _runner(model: Any, run: RunOptions, precision: Precision) -> Runner:
    plan = ExecutionPlan.for_inference(model.device, run.graphs, run.cuda_graphs)
    return Runner(model, replace(plan, layers=precision.layers_for(model)))


@dataclass(frozen=True)
class Model:
    """A checkpoint and how to run it. Loading takes seconds, so it waits until a job's inputs have been checked."""

    checkpoint: Checkpoint
    run: RunOptions = field(default_factory=RunOptions)
    options: DecodingOptions = field(default_factory=DecodingOptions)

    @property
    def backend(self) -> Backend:
        return select_backend(str(self.run.device).partition(":")[0])

    @property
    def recognizer_kind(self) -> str:
        return _RECOGNIZERS[self.checkpoint.port().recognition_task].kind

    def precision(self, kind: str) -> Precision:
        """Refuses all that can be told without the weights."""
        if kind == VECTORS:
            refuse_quant_config(kind)
            if self.run.resolved(kind).dtype in EIGHT_BITS:
                raise UsageError(f"{self.run.dtype} is for models that transcribe. Choose float32 or bfloat16.")
        return Precision.choose(self.backend, self.run.dtype, self.run.fp8_target, self.checkpoint)

    def located_options(self, kind: str) -> DecodingOptions:
        """With the language model's file in place of its name, which only a checkpoint with its revision can say."""
        return with_language_model(self.options, self.checkpoint) if kind == CTC else self.options

    def recognizer_parts(self) -> tuple[Any, Any, Any, RunOptions, DecodingOptions]:
        """The arguments of `recognizer_for`."""
        checkpoint, precision = self.checkpoint, self.precision(CTC)
        options = self.located_options(kind := self.recognizer_kind)
        options.resolved(kind)  # A mistake shows before the weights are loaded.
        adapter = options.language if kind == CTC else None
        tokenizer, extractor = checkpoint.tokenizer(adapter), checkpoint.feature_extractor()
        model = self._weights(checkpoint.port().recognition_task, "Fine-tune it with optimum-gaudi finetune")
        if adapter is not None:
            checkpoint.load_adapter(model, adapter)
        return self._placed(model, precision), extractor, tokenizer, replace(self.run, dtype=precision), options

    def recognizer(self) -> Recognizer:
        return recognizer_for(*self.recognizer_parts())

    def emitter(self, aligns: bool = False) -> CTCPipeline:
        """It gives a CTC model's emissions, or if it `aligns` the times of each clip's text."""
        if self.recognizer_kind != CTC or not isinstance(ctc := self.recognizer(), CTCPipeline):
            raise UsageError(f"{self.checkpoint.name} has no CTC head. Choose a model such as wav2vec2.")
        ctc.instead = Aligner(ctc.decode.spelling, ctc.decode.frame_seconds).checked if aligns else lambda _, same: same
        return ctc

    def classifier(self, top_k: int) -> VectorPipeline:
        if (task := self.checkpoint.task()) != "classification":
            remedy = "Use embed" if task == "speaker" else "Train one with optimum-gaudi train-classifier"
            raise UsageError(f"{self.checkpoint.name} has no head that classifies clips. {remedy}.")
        model = self._weights(task)
        return self._vectors(model, "logits", make_result=partial(Labels.of, model.config, top_k))

    def embedder(self, layer: int | None, pool: str | None) -> VectorPipeline:
        """A model with a speaker head gives its vector, unless a `layer` is named."""
        task, name = self.checkpoint.task(), self.checkpoint.name
        if self.checkpoint.port().frontend.has_fixed_window:
            raise UsageError(f"{name} takes fixed windows, so it cannot embed. Choose a model such as wav2vec2.")
        if task == "speaker" and layer is None:
            if pool is not None:
                raise UsageError("A speaker vector has no frames to pool. Drop --pool, or add --layer.")
            return self._vectors(self._weights(task), "embeddings")
        usual = self.checkpoint.port().recognition_task
        model = self._weights(usual if task is None or task == "pretraining" else task, needs_head=False)
        return self._vectors(LayerFeatures(model, layer), "last_hidden_state", pools=pool != "none")

    def _weights(self, task: Task, remedy: str = "Choose a trained checkpoint", needs_head: bool = True) -> Any:
        config = self.checkpoint.config(task)
        if not needs_head:
            config.vocab_size = config.vocab_size or 1
        model, missing = self.checkpoint.model(task, config)
        if missing := [name for name in missing if needs_head or not name.startswith(model.head_layers)]:
            raise UsageError(f"{self.checkpoint.name} lacks the weights {some_of(missing)}. {remedy}.")
        return model

    def _placed(self, model: Any, precision: Precision) -> Any:
        device = self.backend.device if str(self.run.device) == "auto" else torch.device(self.run.device)
        return model.to(device, precision.weights)

    def _vectors(self, model: Any, output: str, **rest: Any) -> VectorPipeline:
        runner = _runner(self._placed(model, precision := self.precision(VECTORS)), self.run, precision)
        frontend = self.checkpoint.frontend(model.config)
        pipeline = VectorPipeline(runner, frontend, self.run.batch_size, self.options, output, **rest)
        pipeline.workers = self.run.workers
        return pipeline
