"""Where to put spaces round the typographic marks that Moses' detokeniser does not know."""

from collections.abc import Iterator, Sequence

_CLOSED_BY = {"\u201c": "\u201d", "\u201e": "\u201c\u201d", "\u2018": "\u2019", "\u201a": "\u2018\u2019"}
_GUILLEMETS = {"\u00ab": "\u00bb", "\u00bb": "\u00ab", "\u2039": "\u203a", "\u203a": "\u2039"}  # French spaces them
_CLITICS = ("s", "t", "d", "m", "n", "re", "ve", "ll")
_ELIDED = ("c", "d", "j", "l", "m", "n", "s", "t", "qu", "jusqu", "aujourd")
_KNOWN_TO_MOSES = ("en", "fr", "it")  # where it keeps a straight apostrophe with its word

CURLY = "\u2019"


def stand_ins(tokens: Sequence[str], language: str) -> Iterator[str]:
    """For each token, one that Moses spaces in the right way. Empty for one that takes no space on either side."""
    pairs = _CLOSED_BY if language == "fr" else _CLOSED_BY | _GUILLEMETS
    apostrophes = CURLY if language in _KNOWN_TO_MOSES else CURLY + "'"
    awaited: list[str] = []  # for each open quotation, the marks that would close it
    padded = ["", "", *tokens, "", ""]
    for index, token in enumerate(tokens):
        if token in apostrophes and _is_inside_word(*padded[index : index + 5]):
            yield ""
        elif awaited and token in awaited[-1]:
            awaited.pop()
            yield ")"
        elif token in pairs:
            awaited.append(pairs[token])
            yield "("
        else:
            yield {CURLY: ")", "\u201d": ")", "\u2026": "..."}.get(token, token.replace(CURLY, "'"))


def _is_inside_word(earlier: str, before: str, apostrophe: str, after: str, later: str) -> bool:
    if earlier in ("'", "\u2018") or later == apostrophe == "'":  # a quoted letter
        return False
    return before.isalpha() and after.isalpha() and (after in _CLITICS or before.lower() in _ELIDED)
