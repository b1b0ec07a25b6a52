"""The classes that an injected model and its config are moved to. Their own classes stay as they are.

A wrapper stored on the instance would not do: `DataParallel`'s replicas would all call the original.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from attnkern._models.hf import maps
from attnkern._models.hf.injection import RECORD, first_given

# `from_pretrained` reads the weights from the file that a config names under this key, whatever else it is told. No
# file has this name, so every route but `load`, which drops the key, stops with an error that quotes it.
GUARD_KEY = "transformers_weights"
GUARD = "this model takes attribution maps, so load it with attnkern.hf.load(path)"


def convert(instance: Any) -> None:
    kind: Any = type(instance)
    if not is_converted(kind):
        object.__setattr__(instance, "__class__", _subclass(kind))
        if isinstance(wrapper := vars(instance).get("forward"), functools.partial):  # Accelerate's, for `device_map=`
            vars(wrapper)["__signature__"] = _with_attribution(inspect.signature(wrapper))


def is_converted(kind: type) -> bool:
    return hasattr(kind, "_attnkern_base")


@functools.cache
def _subclass(base: Any) -> Any:
    methods = _config_methods(base) if issubclass(base, PreTrainedConfig) else _model_methods(base)
    # Transformers finds a class's recorded outputs, its source and its saved architecture by these names.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**names, **methods, "_attnkern_base": base, "__reduce_ex__": _reduce})


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle would find the base class under this class's name."""
    return _blank, (self._attnkern_base,), self.__getstate__()


def _blank(base: Any) -> Any:
    return object.__new__(_subclass(base))


def _config_methods(base: Any) -> dict[str, Callable[..., Any]]:
    def to_dict(self: Any) -> dict[str, Any]:
        return {**base.to_dict(self), GUARD_KEY: GUARD}

    return {"to_dict": to_dict}


def _with_attribution(signature: inspect.Signature) -> inspect.Signature:
    """`generate` refuses a keyword that is not in the signature, and `Trainer` drops such a column."""
    *named, rest = signature.parameters.values()
    attribution = inspect.Parameter("attribution", inspect.Parameter.KEYWORD_ONLY, default=None)
    return signature.replace(parameters=[*named, attribution, rest])


def _model_methods(base: Any) -> dict[str, Callable[..., Any]]:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = _with_attribution(inspect.signature(base.forward))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        base.__setattr__(self, name, value)
        if name == "peft_config":
            guard_adapters(self)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard_adapters(self, in_place=True)  # one that was added later; PEFT is about to save the config that it holds
        return base.state_dict(self, *args, **kwargs)

    methods: dict[str, Any] = {"forward": forward, "__setattr__": __setattr__, "state_dict": state_dict}
    if not hasattr(base, "generate"):
        return methods

    @functools.wraps(base.generate)
    def generate(self: Any, inputs: Any = None, *args: Any, attribution: Any = None, **kwargs: Any) -> Any:
        if attribution is not None:
            # As one tensor, the maps are repeated for beams and samples along with the other inputs.
            kwargs["attribution"] = maps.padded(attribution, *_source(self.config, {**kwargs, "inputs": inputs}))
        return base.generate(self, inputs, *args, **kwargs)

    return {**methods, "generate": generate}


def guard_adapters(model: Any, in_place: bool = False) -> None:
    """Make the model's PEFT adapters save its injection. Their configs are copied: other models may share them."""
    adapters = vars(model).get("peft_config", {})
    for name, config in adapters.items():
        adapters[name] = config = config if in_place or "to_dict" in vars(config) else copy.copy(config)
        vars(config)["to_dict"] = functools.partial(_guarded_adapter, config, getattr(model.config, RECORD))


def _guarded_adapter(config: Any, record: dict[str, Any]) -> dict[str, Any]:
    """PEFT refuses a `task_type` that it does not know, with an error that quotes it."""
    saved = type(config).to_dict(config)
    return {**saved, "task_type": GUARD, RECORD: {**record, "task_type": saved["task_type"]}}


def _source(config: Any, given: dict[str, Any]) -> tuple[Any, Any]:
    """Among `generate`'s arguments, what the maps' columns stand for, and its mask."""
    if not config.is_encoder_decoder and given.get("encoder_hidden_states") is not None:  # the inputs are a prompt
        return given["encoder_hidden_states"], given.get("encoder_attention_mask")
    encoded = given.get("encoder_outputs")
    given = {**given, "encoder_outputs": None if encoded is None else encoded[0]}
    return first_given(given, "input_ids", "inputs", "inputs_embeds", "encoder_outputs"), given.get("attention_mask")
