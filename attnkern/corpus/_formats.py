"""The formats that are not read. Each is refused by name, since its markup would pass for sentences."""

import re
from collections.abc import Sequence

from attnkern._core.errors import InputError

_EXPORT = "Export its sentences as TSV, as CSV, or one on each line."
_BINARY = {  # by their first bytes
    rb"PK\x03\x04.*?(xl/|word/|opendocument)|\xd0\xcf\x11\xe0": f"an Excel or Office workbook or document. {_EXPORT}",
    rb"PK\x03\x04": "a zip archive. Unpack it, and name the file inside.",
    rb".{257}ustar *\0": "a tar archive. Unpack it, and name the file inside.",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Unpack it, and name the file inside.",
    rb"ARROW1\0|\xff{4}": "an Arrow or Feather file. Save it as Parquet, or give a data set's folder as hf:FOLDER.",
    rb"%PDF-\d|\{\\rtf1|SQLite format 3\0|\x80[\x02-\x05]": f"a PDF, RTF, SQLite or pickle file. {_EXPORT}",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file itself, with git lfs pull.",
}
_MARKUP = {  # by their first lines
    r"(<[?!].*?)?<tmx\b": "TMX",
    r"<(srcset|refset|tstset|mteval|doc|seg|url)[ >]": "SGML",
    r"<(\?xml|!doctype|!--.*?-->\n<\w|html|xliff|(\w+)\b[^<>\n]*>(\n<\w[^\n]*>(\n|$)|<\w[^\n]*</\2>$))": "XML or HTML",
    r'WEBVTT|\d+\n[\d:,]+ --> |(#[^\n]*\n)*+msg(id|ctxt) "': "an SRT, WebVTT or PO file",
}
_JOINTS = {  # by what stands between two texts on most lines
    r"\|\|\|": "two sides joined by |||. Put a tab in its place, and name the file .tsv",
    r"[.!?。]\W?(\|\|?|[=-]>|::)\s*\w": "two sides joined by | or the like. Put a tab there, and name the file .tsv",
    r'\t|"[,;]"|([.!?。]"?|^[^&]*[a-z]{2})[,;]"?[^\W\d]': "a tab, comma or semicolon between texts. Name one, as {}#1",
}


def refuse_binary(start: bytes, name: str) -> None:
    if found := [what for pattern, what in _BINARY.items() if re.match(pattern, start, re.DOTALL)]:
        raise InputError(f"{name} is {found[0]}")


def refuse_markup(lines: Sequence[str], name: str) -> None:
    if found := [what for pattern, what in _MARKUP.items() if re.match(f"(?is){pattern}", "\n".join(lines)[:9999])]:
        raise InputError(f"{name} is {found[0]}, which is not read. {_EXPORT} If it is plain text, give text:{name}.")


def refuse_joined_sides(lines: Sequence[str], name: str) -> None:
    for pattern, what in _JOINTS.items():
        count = sum(bool(re.search(pattern, line)) for line in lines)
        if 2 * count > len(lines) and (count > 1 or not re.search(r"\w(\t|[,;]\w)", lines[0])):  # once may be a slip
            raise InputError(f"most lines of {name} hold {what.format(name)}. For whole lines, give text:{name}.")
