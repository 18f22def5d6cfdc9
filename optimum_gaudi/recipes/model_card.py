"""The README.md and the picture of the curves that a run leaves beside its model."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCardData

from ..backends import select_backend
from ..errors import UsageError, import_extra
from ..log import logger
from ..printable import printable
from ..version import __version__

History = Sequence[Mapping[str, Any]]

_MARK = "<!-- Written by optimum-gaudi. Delete this line to keep your changes when the run is repeated. -->"
_CURVES = "training_curves.png"
_SHARES = {"eval_wer": "WER", "eval_cer": "CER", "eval_accuracy": "Accuracy"}
_LOSSES = {"loss": "Training loss", "eval_loss": "Evaluation loss"}


def write_model_card(recipe: Any, trainer: Any, history: History, metrics: Mapping[str, Any]) -> None:
    folder, task, base, data = recipe.output, recipe.pipeline, recipe.checkpoint.name, recipe.data_args
    curves_split = metrics.get("validation_split", metrics.get("eval_split"))
    is_drawn = any("eval_loss" in row and row["step"] == trainer.state.global_step for row in history)
    if curves_split == metrics.get("eval_split") and not is_drawn:
        step = trainer.state.best_global_step if trainer.args.load_best_model_at_end else None
        history = [*history, {"step": step or trainer.state.global_step, **metrics}]
    try:
        _draw_curves(folder / _CURVES, history)
        picture = [f"![Loss and scores by step]({_CURVES})"]
        picture += [f"The scores in the picture are on the split {_plain(curves_split)}."] if curves_split else []
    except UsageError as error:
        logger.warning("%s", error)
        picture = []

    card = folder / "README.md"
    if card.exists() and _MARK not in card.read_text(encoding="utf-8", errors="replace"):
        logger.info("%s is yours, so no model card was written.", card)
        return
    on_hub = None if Path(base).exists() else base
    header = ModelCardData(library_name="transformers", pipeline_tag=task, base_model=on_hub, tags=["optimum-gaudi"])
    name, base = folder.resolve().name, on_hub or Path(base).resolve().name
    corpora = " and ".join(_code(_shown(each)) for each in data.sources or [data.train_file])
    literal = printable(json.dumps(name, ensure_ascii=False))
    usage = f'```python\nfrom transformers import pipeline\n\npipeline("{task}", model={literal})("clip.wav")\n```'
    parts = [
        f"---\n{header.to_yaml()}\n---\n{_MARK}",
        f"# {_plain(name)}",
        f"{_code(base)}, trained on {corpora}. It is a plain transformers checkpoint.",
        *([usage] if task else []),
        "## Results",
        _table(_results(metrics)),
        *_by_corpus(list(recipe.corpora) if data.sources else [], metrics),
        *picture,
        "## Training",
        _table(_settings(trainer, metrics)),
    ]
    card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _shown(corpus: Any) -> str:
    name = str(corpus) if isinstance(corpus, str | Path) else type(corpus).__name__
    return Path(name).resolve().name if Path(name).exists() else re.sub(r"^(/|\w+://).*/", "", name.rstrip("/"))


def _by_corpus(names: Sequence[str], metrics: Mapping[str, Any]) -> list[str]:
    if not (names := [name for name in names if f"train_hours_{name}" in metrics]):
        return []
    shares = {key.removeprefix("eval_"): label for key, label in _SHARES.items() if key in metrics and len(names) > 1}
    rows = [["Corpus", "Hours trained on", *shares.values()], ["---"] * (2 + len(shares))]
    for name in names:
        scores = (metrics.get(f"eval_{name}_{key}") for key in shares)
        rows.append(
            [_plain(name), f"{metrics[f'train_hours_{name}']:.4g}", *("" if x is None else f"{x:.2%}" for x in scores)]
        )
    return ["\n".join(f"| {' | '.join(row)} |" for row in rows)]


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&#~$]|\b_|_\b", lambda match: f"&#{ord(match[0])};", printable(text))


def _code(text: str) -> str:
    return f"<code>{_plain(text)}</code>" if "`" in text else f"`{printable(text)}`"


def _results(metrics: Mapping[str, Any]) -> dict[str, str]:
    losses = {"train_loss": "Mean training loss", "eval_loss": "Evaluation loss"}
    results = {label: f"{metrics[name]:.2%}" for name, label in _SHARES.items() if name in metrics}
    results |= {label: f"{metrics[name]:.4g}" for name, label in losses.items() if name in metrics}
    results |= {"Evaluation split": _plain(metrics["eval_split"])} if "eval_split" in metrics else {}
    return results | {"Evaluation clips": str(metrics.get("eval_samples", "none"))}


def _settings(trainer: Any, metrics: Mapping[str, Any]) -> dict[str, str]:
    args, state = trainer.args, trainer.state
    batch = f"{args.batch_seconds:g} s" if args.batch_seconds else f"{args.per_device_train_batch_size} clips"
    best = f", the weights of step {state.best_global_step} kept" if args.load_best_model_at_end else ""
    chosen = (
        {"Chosen on the split": _plain(metrics["validation_split"])}
        if args.follows_evaluation and "validation_split" in metrics
        else {}
    )
    return {
        "Clips": str(metrics["train_samples"] or "not counted"),
        "Steps": f"{state.global_step} ({state.epoch:.3g} epochs){best}",
        **chosen,
        "Batch": f"{batch} x {args.gradient_accumulation_steps} accumulated x {args.world_size} devices",
        "Learning rate": f"{args.learning_rate:g}, {args.lr_scheduler_type.value} schedule",
        "Seed": str(args.seed),
        "Device": f"{select_backend(args.device.type).name}, {'bf16 autocast' if args.bf16 else 'fp32'}",
        "Software": f"optimum_gaudi {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
    }


def _table(rows: Mapping[str, str]) -> str:
    return "\n".join(["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items())])


def _draw_curves(path: Path, history: History) -> None:
    # A bare Figure, as pyplot would pick a window system and keep state in the caller's process.
    figure = import_extra("matplotlib.figure", "plot", "The picture of the curves").Figure((9, 3.4), layout="tight")
    for axes, (series, scale, unit) in zip(
        figure.subplots(1, 2), ((_LOSSES, 1, "Loss"), (_SHARES, 100, "%")), strict=True
    ):
        for name, label in series.items():
            if points := [(row["step"], scale * row[name]) for row in history if name in row]:
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 60 else None, label=label)
        axes.set(xlabel="Step", ylabel=unit, xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    figure.savefig(path, dpi=110)
