"""Follow `generate`: how it repeats rows, which of its passes are steps, and which tokens and beams it keeps.

It takes its logits processors, its stopping criteria and its finished beams from methods of the model. While a block
is open, the model has wrappers of its own for those, which only look.
"""

import functools
import inspect
import sys
import threading
import weakref
from types import FrameType
from typing import Any

from torch import Tensor, nn
from transformers import (
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from attnkern._models.positions import ForwardPass

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__
_GUIDANCE = UnbatchedClassifierFreeGuidanceLogitsProcessor.get_unconditional_logits.__code__


class Generation:
    """One `generate` call."""

    def __init__(self, config: Any, prompt: int, outer: "Generation | None", frame: Any) -> None:
        self._frame = id(frame), frame.f_code  # of `generate`
        self.has_beams, self.returned = (config.num_beams or 1) > 1, config.num_return_sequences or 1
        self.repeats = max(config.num_beams or 1, self.returned)
        self.outer = outer  # set where the model drafts for itself
        self.prompt = self.end = prompt  # the lengths of the sequence at first, and now
        self.is_aside = False  # whether a logits processor or a stopping criterion is running, which may call the model
        self.sequence: object = None
        self.done: Tensor | None = None  # bool [B]
        self.recorded: dict[Any, None] = {}  # the logs' sequences that its steps go into
        self._latest: tuple[Any, Any] | None = None  # the latest step's cache, if it ran several tokens

    def is_running(self) -> bool:
        """After an error, a traceback can keep `generate`'s variables alive, and so this object."""
        frame = inspect.currentframe()
        while frame is not None and (id(frame), frame.f_code) != self._frame:
            frame = frame.f_back
        return frame is not None

    def adopt(self, begun: ForwardPass) -> None:
        if self.is_aside and _frame_of(_GUIDANCE) is not None:
            begun.guided = self.prompt, self.end
        if self.is_aside or self.outer is not None:
            begun.is_returned, begun.beside = self.outer is None and begun.guided is None, self.recorded
            return
        self.sequence = self.sequence or (object() if self.has_beams else begun.sequence)
        begun.generation, begun.sequence = self, self.sequence
        begun.cached.sequence = object() if self.has_beams else self.sequence
        if self.done is not None and begun.width:
            alive = ~self.done[:, None].expand(-1, begun.width)
            begun.real = alive if begun.real is None else begun.real & alive.to(begun.real.device)

    def close(self, ended: ForwardPass, cache: Any) -> None:
        self._latest = (ended.cached, cache) if cache is not None and ended.width != 1 else None

    def judge(self, done: Tensor, may_end: bool) -> None:
        """A step is over. If it had drafts, those that were rejected have left the cache."""
        latest, self._latest, rejected = self._latest, None, 0
        if latest is not None and not self.has_beams:
            rejected = latest[0].seen
            latest[0].catch_up(latest[1])
            rejected, latest[0].sequence = rejected - latest[0].seen, self.sequence
        for sequence in self.recorded:
            sequence.accept(rejected)
        # With no end token to pad after, a row goes on with real tokens until all are done.
        if self.recorded and may_end and not self.has_beams and len(done) > 1:
            self.done = done if self.done is None else self.done | done


class _Processors(LogitsProcessorList):
    generation: Generation
    first_length: int  # of `input_ids`, which may lack the prompt

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = self.generation
        found.is_aside, found.end = True, found.prompt + input_ids.shape[1] - self.first_length
        try:
            return super().__call__(input_ids, *args, **kwargs)
        finally:
            found.is_aside = False


class _Criteria(StoppingCriteriaList):
    generation: Generation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.generation.is_aside = True
        try:
            done = super().__call__(*args, **kwargs)
        finally:
            self.generation.is_aside = False
        self.generation.judge(done, any(hasattr(criterion, "eos_token_id") for criterion in self))
        return done


def running(callers: list[Any], stack: nn.Module) -> Generation | None:
    """The generation that a pass of `stack` is part of. `callers` follow it, and the models around it that they can."""
    thread = threading.get_ident()
    found = next((x.generations[thread] for x in callers if thread in x.generations), None)
    if found is not None and found.is_running():
        return found
    # The block may have been given only a part of the model that generates, which then has no wrappers.
    frame = _frame_of(_GENERATE)
    given = {} if frame is None else frame.f_locals
    if "prepared_stopping_criteria" not in given or not any(x is stack for x in given["self"].modules()):
        return None
    model, processors, criteria = given["self"], given["prepared_logits_processor"], given["prepared_stopping_criteria"]
    if not isinstance(processors, _Processors):
        processors.__class__, criteria.__class__ = _Processors, _Criteria
        arguments = {**given, "input_ids_seq_length": given["input_ids_length"]}
        criteria.generation = _start(callers[0], processors, arguments)
        watch(model, callers[0])
        weakref.finalize(processors, unwatch, model)
    return processors.generation


def _get_logits_processor(follower: Any, found: Any, given: dict[str, Any]) -> Any:
    _start(follower, processors := _Processors(found), given)
    return processors


def _start(follower: Any, processors: _Processors, given: dict[str, Any]) -> Generation:
    """A generation lasts as long as `generate` holds on to its processors."""
    config, length, inputs = given["generation_config"], given["input_ids_seq_length"], given["model_kwargs"]
    prompts = () if "encoder_outputs" in inputs else (inputs.get("inputs_embeds"), inputs.get("attention_mask"))
    prompt = max([length, getattr(config, "_mask_length", 0), *(x.shape[1] for x in prompts if x is not None)])
    outer = follower.generations.get(thread := threading.get_ident())
    outer = outer if outer is not None and outer.is_running() else None
    started = Generation(config, prompt, outer, _frame_of(_GENERATE) or sys._getframe(3))  # or a model's own loop
    follower.generation = follower.generations[thread] = processors.generation = started
    processors.first_length = length
    weakref.finalize(processors, _end, follower, thread, started)
    return started


def _frame_of(code: object) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _end(follower: Any, thread: int, ended: Generation) -> None:
    if follower.generations.get(thread) is ended:
        follower.generation = follower.generations[thread] = ended.outer
        if ended.outer is None:
            del follower.generations[thread]


def _get_stopping_criteria(follower: Any, found: Any, given: dict[str, Any]) -> Any:
    if (started := follower.generations.get(threading.get_ident())) is None:
        return found
    criteria = _Criteria(found)
    criteria.generation = started
    return criteria


def _update_finished_beams(follower: Any, found: Any, given: dict[str, Any]) -> Any:
    for sequence in getattr(follower.generations.get(threading.get_ident()), "recorded", ()):
        sequence.follow_beams(given["topk_running_beam_indices"], found[2])
    return found


_WRAPPERS = {x.__name__: x for x in (_get_logits_processor, _get_stopping_criteria, _update_finished_beams)}
_BATCHING = "init_continuous_batching"
PAGED = (
    "continuous batching packs many requests into one paged call, whose tokens attnkern.intervene and attnkern.record "
    "cannot tell apart; call generate with a padded batch inside the block"
)


def _call(model: Any, follower: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if follower.blocks and name == _BATCHING:  # its worker thread would only log an error
        raise NotImplementedError(PAGED)
    method = inspect.getattr_static(type(model), name).__get__(model)
    found = method(*args, **kwargs)
    if not follower.blocks:  # in a copy of the model
        return found
    return _WRAPPERS[name](
        follower, found, inspect.signature(method).bind(*args, **kwargs).arguments if args else kwargs
    )


def watch(model: Any, follower: Any) -> None:
    for name in (*_WRAPPERS, _BATCHING) if isinstance(model, GenerationMixin) else ():
        if hasattr(type(model), name):
            vars(model)[name] = functools.partial(_call, model, follower, name)


def unwatch(model: Any) -> None:
    for name in (*_WRAPPERS, _BATCHING):
        if getattr(vars(model).get(name), "func", None) is _call:
            del vars(model)[name]
