"""The recipe's job, and the evaluation of a model that is trained."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import torch

import instep
from instep.recipes.clip._blueprint import Blueprint, find_blueprint
from instep.recipes.clip._contrast import Contrast, embed
from instep.recipes.clip._export import export_model, export_retrievals
from instep.recipes.clip._gallery import draw_retrievals
from instep.recipes.clip._inputs import Held, held_out, training_pairs
from instep.recipes.clip._model import Clip, Form
from instep.recipes.clip._objectives import Cloob, Objective, Sigmoid, Softmax
from instep.recipes.clip._ranking import figures
from instep.recipes.clip._samples import Collate, Samples
from instep.recipes.clip._scores import Scorer
from instep.recipes.clip.data.pairs import Reading

LOSSES = ("infonce", "infoloob", "cloob", "siglip", "filip")

_FROZEN = {None: (), "image": ("image",), "text": ("text",), "both": ("image", "text")}
_GRAPH_BYTES_ON_A_CPU = 192 * 2**20


def job(
    *,
    data: str | None = None,
    val_data: str | None = None,
    classes: str | None = None,
    templates: str | None = None,
    bad_samples: str = "error",
    image_column: str | None = None,
    caption_column: str | None = None,
    encoding: str | None = None,
    crop: float = 0.9,
    loaders: int = 1,
    model: str | None = None,
    image_encoder: str | None = None,
    text_encoder: str | None = None,
    tokenizer: str | None = None,
    freeze: str | None = None,
    extra_projections: bool = False,
    loss: str = "infonce",
    negatives: str = "global",
    temperature: float | None = None,
    beta: float = 8.0,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 128,
    micro_batch_size: int = 64,
    lr: float | None = None,
    warmup: int | None = None,
    weight_decay: float = 0.1,
    clip_grad_norm: float | None = 1.0,
    precision: str = "fp32",
    graph_mb: int | None = None,
    eval_every: int | None = None,
    seed: int = 0,
) -> instep.Job:
    """Train an image-text model on `data`, or on captioned digits. `docs/clip.md` has the rest."""
    scorer = Scorer(late=_chosen("loss", loss.lower(), LOSSES) == "filip", extra=extra_projections)
    objective, local = _objective(loss := loss.lower(), scorer, beta), negatives == "local"
    _chosen("negatives", negatives, ("global", "local"))
    _check_numbers(crop=crop, temperature=temperature, lr=lr, warmup=warmup, decay=weight_decay)
    if 0 < (rivals := min(batch_size, micro_batch_size) if local else batch_size) < 2:
        raise instep.JobError(f"a batch of {rivals} has no negatives")
    frozen = _FROZEN[_chosen("freeze", freeze, tuple(_FROZEN))]
    reading = _reading(bad_samples, image_column, caption_column, encoding)
    pairs, held = training_pairs(
        _path(data), held_out(_path(val_data), _path(classes), _path(templates), reading), reading
    )
    if len(pairs) < 2:
        raise instep.JobError(f"{data} has one pair, and so no negatives")
    blueprint = find_blueprint(
        _path(model), (image_encoder, text_encoder), tokenizer, pairs.captions
    )
    form = Form(loss=loss, frozen=frozen, extra=extra_projections, temperature=temperature)
    per_epoch = math.ceil(len(pairs) / max(batch_size, 1))
    if steps is None and epochs is None:
        epochs = 10 if data else 25
    total = steps or (epochs or 1) * per_epoch
    pretrained = blueprint.pretrained or (image_encoder is not None and freeze != "both")
    rate = lr or (2e-5 if pretrained else 2e-3 if (model or "tiny") == "tiny" else 5e-4)
    collate = Collate.of(blueprint.tokenizer(), blueprint.side, blueprint.context)
    contrast = Contrast(objective, scorer)
    checks = Samples(*held, blueprint.side, reading.skip) if held != (None, None) else None

    def export(trained: Clip, folder: Path) -> None:
        export_model(trained, folder, blueprint, loss)
        if held.pairs is not None and checks is not None:
            export_retrievals(
                trained, folder / "retrievals.png", held.pairs, checks, collate, scorer
            )

    return instep.Job(
        model=lambda: Clip(blueprint, form),
        optimizer=lambda built: _optimizer(built, rate, weight_decay),
        scheduler=lambda optimizer: _scheduler(optimizer, total, warmup),
        data=Samples(pairs, None, blueprint.side, reading.skip, crop),
        collate=collate,
        loaders=loaders,
        run_length=min(max(batch_size // 32, 8), 64) if pairs.sequential else 1,
        loss=contrast.within_a_micro_batch
        if local
        else contrast.over_the_batch(_graph_bytes(graph_mb)),
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        epochs=epochs,
        steps=steps,
        clip_grad_norm=clip_grad_norm,
        precision=precision,  # type: ignore[arg-type]
        seed=seed,
        eval_data=checks,
        eval_every=eval_every or (None if checks is None else per_epoch * (1 if data else 5)),
        predict=embed if local else None,
        eval_metrics=None if checks is None else functools.partial(figures, scorer=scorer),
        export=export,
    )


def evaluate(
    model: str | os.PathLike[str],
    *,
    data: str | None = None,
    classes: str | None = None,
    templates: str | None = None,
    picture: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    micro_batch_size: int = 64,
    bad_samples: str = "error",
    image_column: str | None = None,
    caption_column: str | None = None,
    encoding: str | None = None,
) -> dict[str, float]:
    """Recall on the pairs of `data` and zero-shot accuracy on `classes`, on several workers.

    `model` is a run folder, an export or a pretrained CLIP. `picture` gets sample retrievals.
    """
    if data is None and (classes is None or picture is not None):
        raise instep.JobError("give data for recall and its picture, or classes for zero-shot")
    if picture is not None and not (
        Path(picture).parent.is_dir() and Path(picture).suffix.lower() in (".png", ".jpg")
    ):
        raise instep.JobError(
            f"the picture must be a .png or .jpg in a folder that exists: {picture}"
        )
    reading = _reading(bad_samples, image_column, caption_column, encoding)
    held = held_out(_path(data), _path(classes), _path(templates), reading)
    blueprint = find_blueprint(os.fspath(model), (None, None), None, lambda most: [])
    if not blueprint.pretrained:
        raise instep.JobError(f"{model} is a preset, and has no trained weights")
    scorer, rows = (
        Scorer(late=blueprint.loss == "filip"),
        _encode(blueprint, held, reading, micro_batch_size, workers),
    )
    found = figures(rows, scorer)
    if picture is not None and held.pairs is not None and "text_to_image_r1" in found:
        draw_retrievals(held.pairs, range(len(held.pairs)), rows, scorer, Path(picture))
    return found


def _encode(
    blueprint: Blueprint, held: Held, reading: Reading, size: int, workers: int | None
) -> Any:
    samples, form = (
        Samples(*held, blueprint.side, reading.skip),
        Form(loss=blueprint.loss or "infonce"),
    )
    encoder = instep.Job(
        model=lambda: Clip(blueprint, form),
        optimizer=lambda built: torch.optim.SGD(built.parameters()),
        data=samples,
        collate=Collate.of(blueprint.tokenizer(), blueprint.side, blueprint.context),
        loss=Contrast(Softmax(Scorer()), Scorer()).within_a_micro_batch,
        predict=embed,
        batch_size=size,
        micro_batch_size=size,
        steps=1,
    )
    return instep.predict(encoder, Clip(blueprint, form), samples, workers=workers)


def _objective(loss: str, scorer: Scorer, beta: float) -> Objective:
    if loss == "siglip" and scorer.extra:
        raise instep.JobError("siglip has no two directions for extra_projections to serve")
    if not 0 < beta < math.inf:
        raise instep.JobError(f"beta must be above 0, not {beta}")
    if loss == "cloob":
        return Cloob(beta, scorer.extra)
    return Sigmoid() if loss == "siglip" else Softmax(scorer, leave_one_out=loss == "infoloob")


def _optimizer(model: Clip, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    """Norms, biases and the temperature have fewer than two dimensions, and no decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.98), eps=1e-6, fused=True)
    optimizer.register_step_post_hook(lambda *_: model.clamp())
    return optimizer


def _scheduler(optimizer: torch.optim.Optimizer, steps: int, warmup: int | None) -> Any:
    rising = min(steps // 10, 2000) if warmup is None else warmup

    def rate(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / max(steps - rising, 1))) / 2

    return torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


def _graph_bytes(megabytes: int | None) -> int:
    if megabytes is not None:
        return megabytes * 2**20
    if torch.cuda.is_available():
        return int(torch.cuda.get_device_properties().total_memory // 3)
    return _GRAPH_BYTES_ON_A_CPU


def _reading(
    bad_samples: str, image: str | None, caption: str | None, encoding: str | None
) -> Reading:
    skip = _chosen("bad_samples", bad_samples, ("error", "skip")) == "skip"
    return Reading(skip=skip, image_column=image, caption_column=caption, encoding=encoding)


def _check_numbers(
    crop: float, temperature: float | None, lr: float | None, warmup: int | None, decay: float
) -> None:
    for name, value, fits, wanted in (
        ("crop", crop, 0.01 <= crop <= 1, "from 0.01 to 1"),
        (
            "temperature",
            temperature,
            temperature is None or 0.01 <= temperature <= 1,
            "from 0.01 to 1",
        ),
        ("lr", lr, lr is None or 0 < lr < math.inf, "above 0"),
        ("warmup", warmup, warmup is None or warmup >= 0, "0 or more"),
        ("weight_decay", decay, 0 <= decay < math.inf, "0 or more"),
    ):
        if not fits:
            raise instep.JobError(f"{name} must be {wanted}, not {value}")


def _chosen(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        listed = ", ".join(choice for choice in choices if choice)
        raise instep.JobError(f"{name} must be one of {listed}, not {value!r}")
    return value


def _path(place: str | os.PathLike[str] | None) -> str | None:
    return None if place is None else os.fspath(place)
