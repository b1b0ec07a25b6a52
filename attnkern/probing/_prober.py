"""A model made ready for one experiment: text goes in, and the stored records come out."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from attnkern._core.errors import InputError
from attnkern._decoding.adapters import is_quantised
from attnkern._decoding.behaviour import SAMPLE_LINES, sample_output
from attnkern._decoding.loading import check_one_device
from attnkern._decoding.seq2seq.sides import target_tokenizer
from attnkern._decoding.tokens import Encoded
from attnkern._decoding.twins import for_gradients
from attnkern._runs.checksums import digest
from attnkern._runs.runs import Json, versions
from attnkern.backends.select import resolve
from attnkern.corpus.pairs import TextPair
from attnkern.corpus.sentences import Line
from attnkern.probing._causal_subject import CausalSubject
from attnkern.probing._options import Options
from attnkern.probing._records import describe, on_sentence
from attnkern.probing._subjects import Seq2SeqSubject, Subject, TranslatorSubject
from attnkern.probing._translator import Translator
from attnkern.probing._words import FunctionWords, Labeller


class _Sentence(NamedTuple):
    text: TextPair
    source: Encoded
    reference: list[int]  # empty unless one is forced
    whole_length: int  # of the source, before any cut


class Prober:
    def __init__(self, model: Any, tokenizer: Any, function_words: FunctionWords, options: Options) -> None:
        check_one_device(model)
        if options.search is not None and is_quantised(model):
            raise InputError("this model is quantised, and `search` needs its gradients. Load it without quantisation.")
        model = model if options.search is None else for_gradients(model)
        weight = next(model.parameters())
        try:
            backend = resolve(options.backend, weight.device, weight.dtype)
        except RuntimeError as error:
            raise InputError(f"{error}.") from error
        subject: Subject
        if isinstance(model, Translator):
            subject = TranslatorSubject(model, options)
        elif model.config.is_encoder_decoder:
            subject = Seq2SeqSubject(model, tokenizer, options)
        else:
            subject = CausalSubject(model, tokenizer, options)
        self._subject, self._truncate, self._stop = subject, options.truncate, options.stop
        self._keys = options.keys or subject.default_keys
        rules, experiment = subject.rules, subject.experiment
        control = {rules.start, *rules.ends, *([] if rules.forced_first is None else [rules.forced_first])}
        self._labeller = Labeller(target_tokenizer(subject.tokenizer), function_words, control)

        # Left out when not in use, so that a run which was started before they existed is still the same run.
        optional = {
            "permutations": options.permutations > 1 and options.permutations,
            "sweep": options.sweep,
            "search": experiment.search and experiment.search.steps,
            "forbid": experiment.search and experiment.search.forbid,
            "truncate": options.truncate,
            "keys": (self._keys, subject.default_keys) != ("all", "all") and self._keys,
        }
        self.settings: Json = {
            "model": subject.digest,
            "dtype": str(subject.dtype).removeprefix("torch."),
            "prefix": subject.prefix,
            **subject.settings,
            "source_lang": options.source_lang,
            "target_lang": options.target_lang,
            "function_words": function_words.digest,
            **{name: getattr(experiment, name) for name in ("layers", "heads", "kinds", "seed")},
            "max_source_tokens": subject.limit,
            "decoding": rules.settings,
            "unused_penalties": list(subject.unused_penalties),
            **{name: setting for name, setting in optional.items() if setting},
        }
        self.environment: Json = {"backend": backend, "device": weight.device.type, "versions": versions()}

    def extra_settings(self, texts: Iterable[TextPair]) -> Json:
        subject, sample = self._subject, list(itertools.islice(texts, SAMPLE_LINES))
        sources = [source.ids for source in subject.sources([Line(text.number, text.source) for text in sample])]
        references = [subject.reference(Line(text.number, text.target)) for text in sample if text.target]

        def log_probabilities(source: list[int], target: list[int]) -> list[float]:
            [(_, [trace])] = subject.engine.translations([source[: subject.limit]], 1, [target])
            return trace.logprobs

        output = sample_output(log_probabilities, subject.shared_ids, subject.dtype)
        return {**subject.extra_settings, "token_ids": digest([sources, references]), **output}

    def run(
        self, texts: Sequence[TextPair], batch_size: int, advance: Callable[[int], object]
    ) -> tuple[list[Json], list[Json]]:
        """The records of the probed lines and of the skipped ones, each in order. `advance` is told of lines done."""
        subject, referenced = self._subject, texts[0].target is not None
        sources = subject.sources([Line(text.number, text.source) for text in texts])
        read = [self._read(text, source) for text, source in zip(texts, sources, strict=True)]
        kept = [entry for entry in read if isinstance(entry, _Sentence)]
        skipped = [entry for entry in read if isinstance(entry, dict)]
        advance(len(skipped))
        references = [sentence.reference for sentence in kept] if referenced else None
        records: dict[int, Json] = {}
        spans = [sentence.source.sentence for sentence in kept] if self._keys == "sentence" else None
        for index, outcome in subject.engine.run([x.source.ids for x in kept], batch_size, references, spans):
            text, (source, span), _, whole_length = kept[index]
            records[index] = {
                "line": text.number,
                "source": text.source,
                "source_ids": source,
                "source_tokens": subject.source_names(source),
                **({"source_cut": whole_length} if whole_length > subject.limit else {}),
                **describe(outcome, subject.experiment, self._labeller, referenced, self._stop),
                **on_sentence(outcome, span),
            }
            advance(1)
        return [records[index] for index in range(len(kept))], skipped

    def _read(self, text: TextPair, source: Encoded) -> _Sentence | Json:
        """The sentence, or why it is skipped."""
        subject, length = self._subject, len(source.ids)
        reference = subject.reference(Line(text.number, text.target)) if text.target else []
        empty = not source.ids or (self._keys == "sentence" and not source.sentence)
        if not text.source or empty or (text.target is not None and not reference):
            return {"line": text.number, "reason": "blank"}
        if length > subject.limit:
            if not (self._truncate and (shorter := subject.shortened(Line(text.number, text.source)))):
                return {"line": text.number, "reason": "too_long", "tokens": length}
            source = shorter
        if len(reference) > subject.rules.max_new_tokens and not self._truncate:  # or it is cut like a translation
            return {"line": text.number, "reason": "too_long", "tokens": len(reference), "side": "reference"}
        return _Sentence(text, source, reference, length)
