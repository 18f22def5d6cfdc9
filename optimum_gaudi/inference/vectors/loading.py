"""From a checkpoint's name to the engine that classifies or embeds with it."""

from dataclasses import dataclass, replace
from typing import Any

from ...backends import select_backend
from ...checkpoints import Checkpoint
from ...errors import UsageError, some_of
from ...execution.fp8.quant_config import refuse_quant_config
from ...execution.plan import ExecutionPlan
from ...execution.precisions import EIGHT_BITS
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ...models.layer_features import LayerFeatures
from ...models.port import Task
from ..precision import Precision
from .classifier import Classifier
from .embedder import LayerEmbedder, SpeakerEmbedder


@dataclass(frozen=True)
class Loader:
    name: str
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    graphs: bool = True
    cuda_graphs: bool = False
    window_seconds: float | None = None

    def classifier(self, top_k: int) -> Classifier:
        if (task := Checkpoint(self.name).task()) != "classification":
            remedy = "Use embed" if task == "speaker" else "Train one with optimum-gaudi train-classifier"
            raise UsageError(f"{self.name} has no head that classifies clips. {remedy}.")
        model = self._model("classification", whole=True)
        return Classifier(*self._ready(model), self.batch_size, self.window_seconds, top_k)

    def embedder(self, layer: int | None, pool: str | None) -> LayerEmbedder | SpeakerEmbedder:
        """A model with a speaker head gives its vector, unless a `layer` is named."""
        task = Checkpoint(self.name).task()
        if Checkpoint(self.name).port().frontend.has_fixed_window:
            raise UsageError(f"{self.name} hears fixed windows, so it cannot embed. Choose a model such as wav2vec2.")
        if task == "speaker" and layer is None:
            if pool is not None:
                raise UsageError("A speaker vector has no frames to pool. Drop --pool, or add --layer.")
            return SpeakerEmbedder(*self._ready(self._model(task, whole=True)), self.batch_size, self.window_seconds)
        model = LayerFeatures(self._model(task if task not in (None, "pretraining") else "ctc", whole=False), layer)
        return LayerEmbedder(*self._ready(model), self.batch_size, self.window_seconds, pool != "none")

    def _model(self, task: Task, whole: bool) -> Any:
        """Unless `whole`, its head may be missing."""
        refuse_quant_config("a model that writes no text")
        if self.dtype in EIGHT_BITS:
            raise UsageError(f"{self.dtype} is for models that transcribe. Choose float32 or bfloat16.")
        checkpoint = Checkpoint(self.name)
        config = checkpoint.config(task)
        if not whole:
            config.vocab_size = config.vocab_size or 1
        model, missing = checkpoint.model(task, config)
        if missing := [name for name in missing if whole or not name.startswith(model.head_layers)]:
            raise UsageError(f"{self.name} lacks the weights {some_of(missing)}. Choose a trained checkpoint.")
        return model

    def _ready(self, model: Any) -> tuple[Runner, Frontend]:
        backend = select_backend(self.device)
        precision = Precision.choose(backend, self.dtype, None, None)
        model.to(backend.device, precision.weights)
        plan = ExecutionPlan.for_inference(backend.device, self.graphs, self.cuda_graphs)
        runner = Runner(model, replace(plan, layers=precision.layers_for(model)))
        return runner, Checkpoint(self.name).frontend(model.config)
