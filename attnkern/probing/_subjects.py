"""What the probe needs of a model, from text to tokens and back, and the two kinds that have an encoder."""

import abc
import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attnkern._core.errors import InputError
from attnkern._decoding.behaviour import config_settings
from attnkern._decoding.loading import fingerprint, source_limit
from attnkern._decoding.rules import Rules, read_rules, unused_penalties
from attnkern._decoding.seq2seq.languages import choose_prefix, set_languages
from attnkern._decoding.seq2seq.network import take_apart
from attnkern._decoding.seq2seq.sides import Side
from attnkern._decoding.tokens import Encoded, common_start
from attnkern._runs.checksums import digest
from attnkern._runs.runs import Json
from attnkern.corpus.sentences import Line
from attnkern.probing._engine import Engine, Experiment
from attnkern.probing._options import Options
from attnkern.probing._recurrent import DEFAULT_SOURCE_LIMIT, RecurrentEngine, rules_of
from attnkern.probing._transformer import TransformerEngine, check_against_model
from attnkern.probing._translator import Translator


class Subject(abc.ABC):
    engine: Engine[Any]
    experiment: Experiment  # as the run records it
    rules: Rules
    tokenizer: Any  # as far as a `Labeller` needs one
    dtype: torch.dtype
    digest: str  # of the weights and the vocabulary
    extra_settings: Json  # what else is known to decide its results
    shared_ids: int  # how many ids both sides have
    prefix: str
    limit: int  # of a source's tokens
    unused_penalties: Sequence[str] = ()
    settings: Mapping[str, Any] = {}  # that only this kind of model has
    default_keys = "all"

    @abc.abstractmethod
    def sources(self, lines: Sequence[Line]) -> list[Encoded]:
        """All that the model reads before it translates."""

    @abc.abstractmethod
    def shortened(self, line: Line) -> Encoded | None:
        """Within the limit, with the tokens that end every source. None if no word fits beside those."""

    @abc.abstractmethod
    def reference(self, line: Line) -> list[int]:
        """As the model would generate it."""

    @abc.abstractmethod
    def source_names(self, ids: Sequence[int]) -> list[str]: ...


class Seq2SeqSubject(Subject):
    """A Hugging Face model."""

    def __init__(self, model: Any, tokenizer: Any, options: Options) -> None:
        languages, network = options.for_translation(), take_apart(model)
        self.dtype, self.digest = network.output_weight.dtype, fingerprint(model, tokenizer)
        self.unused_penalties = unused_penalties(model.generation_config)
        self.prefix = choose_prefix(model.config, tokenizer, options.prefix, *languages)
        self.limit = source_limit(options.max_source_tokens, network.positions, tokenizer)
        self._multilingual = hasattr(tokenizer, "src_lang")
        self.tokenizer = tokenizer = copy.deepcopy(tokenizer) if self._multilingual else tokenizer
        rules = read_rules(model.generation_config, options.max_new_tokens, network.positions)
        self.rules = set_languages(model.config, tokenizer, rules, *languages)
        if self._multilingual:  # it needs some language to tokenise a target, but the rules give the real one
            tokenizer.tgt_lang = tokenizer.src_lang

        self._vocabulary, self._outputs = len(model.get_encoder().embed_tokens.weight), len(network.output_weight)
        self._special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        self._frame = self._count_special(tokenizer(self.prefix, verbose=False)["input_ids"])
        self._source = Side(tokenizer, "text", self._vocabulary, self.prefix)
        # A prefix with no space after it may merge with the text, so that the two cannot be parted afterwards.
        self._words = self._source if self.prefix[-1:].isspace() else Side(tokenizer, "text", self._vocabulary)
        self._target = Side(tokenizer, "text_target", self._outputs)
        # A Marian tokenizer with two vocabularies names only target tokens.
        separate = tokenizer.get_src_vocab() if getattr(tokenizer, "separate_vocabs", False) else {}
        self._source_names = {index: name for name, index in separate.items()}

        self.shared_ids = min(self._vocabulary, self._outputs)
        target_names = digest(getattr(tokenizer, "target_encoder", None))
        self.extra_settings = {**config_settings(model.config), "target_vocabulary": target_names}

        layers = network.decoder.layers
        self.experiment = options.experiment(len(layers), layers[0].self_attn.heads)
        [sample] = self.sources([Line(0, "A test.")])
        check_against_model(network, model, sample.ids[-self.limit :], self.rules.start, options.backend)
        self.engine = TransformerEngine(network, self.rules, self.experiment, options.backend)

    def sources(self, lines: Sequence[Line]) -> list[Encoded]:
        texts = [self.prefix + line.text for line in lines]
        found = self.tokenizer(texts, truncation=False, verbose=False)["input_ids"]
        for index, line in enumerate(lines):
            if self._count_special(found[index]) != self._frame:  # the text spells a special token
                found[index] = self._source.wrap(self._words.words(line.text, line.number))
            check_ids(found[index], self._vocabulary, "the tokenizer")
        return [Encoded(ids, self._source.locate(ids)) for ids in found]

    def shortened(self, line: Line) -> Encoded | None:
        room = self.limit - len(self._source.wrap([0])) + 1
        if room <= 0:
            return None
        ids = self._source.wrap(self._words.words(line.text, line.number)[:room])
        return Encoded(ids, self._source.locate(ids))

    def reference(self, line: Line) -> list[int]:
        if not (words := self._target.words(line.text, line.number)):
            return []
        ids = [*words, self.rules.ends[0]] if self._multilingual else self._target.wrap(words)
        check_ids(ids, self._outputs, "the tokenizer")
        first = self.rules.forced_first
        return ids if first is None or ids[0] == first else [first, *ids]

    def source_names(self, ids: Sequence[int]) -> list[str]:
        if self._source_names:
            return [self._source_names[token] for token in ids]
        return self.tokenizer.convert_ids_to_tokens(list(ids))

    def _count_special(self, ids: Sequence[int]) -> int:
        return sum(token in self._special for token in ids)


class TranslatorSubject(Subject):
    """A `Translator`."""

    def __init__(self, model: Translator, options: Options) -> None:
        options.for_translation()
        self._model, self._name = model, type(model).__name__
        needed = ("source_vocabulary", "target_vocabulary", "start", "end")
        if missing := [name for name in needed if not hasattr(model, name)]:
            raise InputError(f"{self._name} must set {', '.join(missing)}.")
        check_ids([model.start, model.end, *model.banned], len(model.target_vocabulary), "start, end or banned")
        self.tokenizer = _Spelling(model)
        self.dtype, self.digest = next(model.parameters()).dtype, fingerprint(model, self.tokenizer)
        self.prefix, self.limit = options.prefix or "", options.max_source_tokens or DEFAULT_SOURCE_LIMIT
        self.extra_settings, self.shared_ids = {}, min(len(model.source_vocabulary), len(model.target_vocabulary))
        self._bare, self._frame = (list(model.source_ids(text)) for text in ("", self.prefix))
        self.rules = rules_of(model, options.max_new_tokens)
        self.experiment = options.experiment(1, 1)
        self.engine = RecurrentEngine(model, self.rules, self.experiment, options.backend)

    def sources(self, lines: Sequence[Line]) -> list[Encoded]:
        found = [list(self._model.source_ids(self.prefix + line.text)) if line.text else [] for line in lines]
        for ids in found:
            check_ids(ids, len(self._model.source_vocabulary), f"{self._name}.source_ids")
        return [self._located(ids) for ids in found]

    def shortened(self, line: Line) -> Encoded | None:
        [(ids, sentence)] = self.sources([line])
        if self.limit <= len(self._frame):
            return None
        return self._located(ids[: self.limit - len(ids) + sentence.stop] + ids[sentence.stop :])

    def _located(self, ids: list[int]) -> Encoded:
        """The sentence lies between what the model makes of the prefix alone, and what it ends every source with."""
        ending = common_start(ids[::-1], self._bare[::-1])
        start = common_start(ids, self._frame[: len(self._frame) - ending])
        return Encoded(ids, range(start, max(start, len(ids) - ending)))

    def reference(self, line: Line) -> list[int]:
        try:
            ids = list(self._model.target_ids(line.text))
        except NotImplementedError as error:
            raise InputError(f"{error}.") from error
        check_ids(ids, len(self._model.target_vocabulary), f"{self._name}.target_ids")
        return [*ids, self._model.end] if ids else []

    def source_names(self, ids: Sequence[int]) -> list[str]:
        return [self._model.source_vocabulary[token] for token in ids]


class _Spelling:
    """A `Translator` under the names that a Hugging Face tokenizer has."""

    def __init__(self, model: Translator) -> None:
        self.all_special_ids = [model.start, model.end, *model.banned]
        self.unk_token_id = model.unknown
        self.convert_ids_to_tokens = model.target_vocabulary.__getitem__
        self.convert_tokens_to_string = model.join
        self._sides = model.source_vocabulary, model.target_vocabulary

    def get_vocab(self) -> dict[str, int]:
        return {hashlib.sha256(repr(list(names)).encode()).hexdigest(): side for side, names in enumerate(self._sides)}


def check_ids(ids: Sequence[int], count: int, origin: str) -> None:
    if wrong := [token for token in ids if not 0 <= token < count]:
        raise InputError(f"{origin} gave token {max(wrong)}, but the model has only {count}.")
