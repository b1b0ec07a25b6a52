"""Where each token lies in the user's text when there are no offsets: the ids are decoded, and lined up with the text.

Both are first reduced to what a tokenizer keeps: no case, accents or spaces, and one kind of quote and dash. Special
tokens are matched apart, since a processor writes hundreds of them for one `<image>`.
"""

import bisect
import functools
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import regex

from attnkern._tokens._offsets import Located, character_end
from attnkern._tokens._pieces import Range, TokenReader

_SPACE = regex.compile(r"\s+")
_QUOTE, _DASH = regex.compile(r"\p{Quotation_Mark}"), regex.compile(r"\p{Pd}")
_UNKNOWN = "\0"  # stands for the unknown token, and is never left in a text


def align(reader: TokenReader, ids: Sequence[int], text: str) -> tuple[Located, bool] | None:
    """The ids may hold only a part of the text, or more around it. Also returns whether they hold just the text."""
    decoded, tokenizer = reader.decode(ids), reader.tokenizer
    special = sorted(reader.special)
    names = dict(zip(tokenizer.convert_ids_to_tokens(special), special, strict=True))
    named = regex.compile(r"\L<names>", names=list(names) or [_UNKNOWN])
    ours, places = _reduce(named.sub(lambda match: " " * len(match[0]), text))
    unknown = [x for token, x in zip(ids, decoded.ranges, strict=True) if token == tokenizer.unk_token_id and x]
    their_text = decoded.text
    theirs, their_places = _reduce(their_text, unknown)
    word_starts = {index for index, pair in enumerate(itertools.pairwise(places), 1) if _SPACE.search(text, *pair)}
    matched = _match(theirs, ours, word_starts)
    if matched is None:
        return None
    characters = [x and (places[x[0]], character_end(text, places[x[1] - 1] + 1)) for x in matched]

    def gap_before(index: int) -> Range | None:
        """What lies in the text between two of their characters."""
        sides = characters[index - 1] if index else None, characters[index] if index < len(characters) else None
        if characters and sides == (None, None):
            return None
        start, end = sides[0][1] if sides[0] else 0, sides[1][0] if sides[1] else len(text)
        # At an end of the ids, the gap stops at the text that they were cut off from.
        before, after = bisect.bisect_left(places, end), bisect.bisect_left(places, start)
        start = character_end(text, places[before - 1] + 1) if not sides[0] and before and characters else start
        return start, places[after] if not sides[1] and after < len(places) else end

    ranges: list[Range | None] = [None] * len(ids)
    waiting: dict[tuple[Range | None, int], list[int]] = defaultdict(list)  # special tokens' columns, by gap and id
    spellings = [
        tokenizer.convert_ids_to_tokens(x) if found else "" for x, found in zip(ids, decoded.ranges, strict=True)
    ]
    reached = 0
    for column, (found, piece) in enumerate(zip(decoded.ranges, decoded.pieces, strict=True)):
        if found is None:
            waiting[gap_before(bisect.bisect_left(their_places, reached)), ids[column]].append(column)
            continue
        first, end = (bisect.bisect_left(their_places, place) for place in found)
        reached += len(piece)
        if covered := [x for x in characters[first:end] if x]:
            ranges[column] = covered[0][0], covered[-1][1]
        elif first == end and their_text[slice(*found)].strip():  # an accent or an invisible character joins its word
            starts_word = first == 0 or their_text[their_places[first - 1] : found[1]].split()[1:]
            ranges[column] = (
                characters[first - 1] if not starts_word else next(iter(characters[first : first + 1]), None)
            )
        elif first == end < len(characters) and spellings[column] == "▁" and not spellings[column + 1].startswith("▁"):
            ranges[column] = characters[first]  # SentencePiece's mark of a word's start, as a token of its own
        elif first == end and (gap := gap_before(first)) and (spaces := _SPACE.search(text, *gap)):
            ranges[column] = spaces.span()
    for (gap, token), columns in waiting.items():
        written = [] if gap is None else [x.span() for x in named.finditer(text, *gap) if names.get(x[0]) == token]
        for column, found in _share_out(columns, written, token == tokenizer.pad_token_id, gap and gap[0] == 0):
            ranges[column] = found
    is_whole = all(matched) and (not matched or (matched[0][0], matched[-1][1]) == (0, len(ours)))  # type: ignore[index]
    blurred = [x for index, x in enumerate(characters[1:]) if x and matched[index] == matched[index + 1]]
    return Located(text, ranges, blurred=blurred), is_whole


def _share_out(columns: list[int], written: list[Range], pads: bool, leads: object) -> list[tuple[int, Range]]:
    """Which tokens of one special id stand for which of its names in the text. None do if that cannot be told."""
    if pads and written:  # so the others are padding
        columns = columns[-len(written) :] if leads else columns[: len(written)]
    if len(written) == len(columns):
        return list(zip(columns, written, strict=True))
    if len(written) == 1:
        return [(column, written[0]) for column in columns]
    runs = [[x for _, x in run] for _, run in itertools.groupby(enumerate(columns), lambda pair: pair[1] - pair[0])]
    return (
        [(x, found) for run, found in zip(runs, written, strict=True) for x in run] if len(runs) == len(written) else []
    )


def _reduce(text: str, unknown: Sequence[Range] = ()) -> tuple[str, list[int]]:
    """What is kept of a text, and where each character of that was."""
    kept = [_kept(character) for character in text]
    for start, end in unknown:
        kept[start:end] = [_UNKNOWN * (place == end - 1) for place in range(start, end)]
    return "".join(kept), [place for place, characters in enumerate(kept) for _ in characters]


@functools.lru_cache(maxsize=2**16)
def _kept(character: str) -> str:
    parts = unicodedata.normalize("NFKD", character).casefold()
    return _DASH.sub("-", _QUOTE.sub('"', "".join(x for x in parts if unicodedata.category(x)[0] not in "MZC")))


def _match(theirs: str, ours: str, word_starts: set[int]) -> list[Range | None] | None:
    """For each of their characters, its range among ours. An unknown token takes all up to what follows it."""
    if len(theirs) > len(ours) > 0 and theirs.count(ours) == 1:
        start = theirs.index(ours)
        return [
            (place - start, place - start + 1) if 0 <= place - start < len(ours) else None
            for place in range(len(theirs))
        ]
    matched: list[Range | None] = []
    place = 0
    for part in regex.finditer(f"({_UNKNOWN}*)([^{_UNKNOWN}]*)", theirs):
        unknowns, known = len(part[1]), part[2]
        if not part[0]:
            break
        ends_both = unknowns and part.end() == len(theirs) and ours.endswith(known)
        start = len(ours) - len(known) if ends_both else ours.find(known, place + unknowns)
        start = start if start >= 0 else ours.find(known, place)  # an unknown token may stand for what is not kept
        if start < place or start == 0 < unknowns:
            return None
        # Neighbouring unknown tokens take a word or a character each if that comes out even, and else each takes all.
        by_word = [place, *(index for index in range(place + 1, start) if index in word_starts), start]
        cuts = next((x for x in (by_word, range(place, start + 1)) if len(x) == unknowns + 1 > 2), None)
        matched += itertools.pairwise(cuts) if cuts else [(min(place, start - 1), start)] * unknowns
        matched += [(index, index + 1) for index in range(start, start + len(known))]
        place = start + len(known)
    return matched if theirs or not ours else None
