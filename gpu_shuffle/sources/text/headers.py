"""Finding a CSV file's header, and refusing a guess about it that could cost a row."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpu_shuffle.sources.text.decoding import TextFile
from gpu_shuffle.sources.text.inference import MISSING, TEXT, is_value
from gpu_shuffle.sources.text.options import Options
from gpu_shuffle.sources.text.records import Dialect, RecordError, count_lines
from gpu_shuffle.sources.text.samples import Sample, choose, filled, first_value, from_top, head_of, sample_of

log = logging.getLogger(__name__)

RARE_DELIMITER = re.compile(r"::+|~[|^]?~|\^[|~]?\^|\|[~^]\||[\x01\x1e\x1f]")
"""These are never guessed, only named in an error."""

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n"\0\x80-\xff])"?(\r\n|\n|\r)')


class Header(NamedTuple):
    dialect: Dialect
    cells: tuple[str, ...]
    """Empty for a column with no name."""
    start: int
    line: int
    """The offset and the line at which the rows begin."""
    warning: str | None = None
    trailing: bool = False
    """Whether the last column stands only for a delimiter that ends each row, and not the header."""


def find_header(text: TextFile, options: Options, quoting: bool) -> Header | None:
    """None if the file is blank."""
    head, names = head_of(text), options.names
    hint = _EXCEL_HINT.match(head)
    skipped = hint[0] if hint else b""
    head, given = head[len(skipped) :], options.delimiter or (hint[1].decode() if hint else None)
    if not head.strip():
        return None
    default = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", text.name, re.IGNORECASE) else ","
    marks = [given] if given else [mark for mark in _DELIMITERS if mark == default or mark.encode() in head]
    samples = {mark: sample_of(head, Dialect(mark, quoting, escape=options.escape), names) for mark in marks}
    sample = choose(list(samples.values()), default, text.name)
    if sample.top == len(sample.rows):
        return None
    if not given:
        _refuse_rare_delimiter(sample, names, text.name)
    cells, warning, trailing = sample.first_cells, None, False
    where = f"Line {sample.records[sample.top].line + bool(skipped):,} of {text.name}"
    if names:
        # In one column, a blank line above the first row may be a null.
        body = sample.top + 1 if _has_header(sample, options, where) else sample.top * (len(names) > 1)
    else:
        body, cells = sample.top + 1, (cells[0].removeprefix("# "), *cells[1:])  # As numpy.savetxt writes it.
        if value := first_value(cells):
            raise ValueError(
                f"{where} should be the header but holds the value {value!r}. If the file has no header, name its "
                "columns with Csv(..., names=[...]); if those are the names, pass them as names=."
            )
        if any(map(filled, sample.rows[: sample.top])):
            warning = _check_title(sample, None if given else from_top(samples[default]), where)
            log.info("%s is the header; what is above it is left out.", where)
        cells = _fitted_to_rows(cells, sample, bool(skipped), text.name)
        trailing = len(cells) > sample.width
    before = skipped + b"".join(record.data for record in sample.records[:body])
    return Header(sample.dialect, names or cells, len(before), 1 + count_lines(before), warning, trailing)


def column_names(cells: Sequence[str]) -> list[str]:
    """A name of its own for each column. A second "x" is "x.1", as in pandas."""
    wanted = [cell or f"column_{index + 1}" for index, cell in enumerate(cells)]
    taken, repeats = set(wanted), dict.fromkeys(wanted, -1)
    for index, name in enumerate(wanted):
        repeats[name] += 1
        if repeats[name]:
            while f"{name}.{repeats[name]}" in taken:
                repeats[name] += 1
            wanted[index] = f"{name}.{repeats[name]}"
    return wanted


def _refuse_rare_delimiter(sample: Sample, names: Sequence[str] | None, where: str) -> None:
    first, *others = (record.data.decode(errors="replace").strip() for record in sample.records if record.data.strip())
    found = RARE_DELIMITER.search(first)
    if not found or any(line.count(found[0]) != first.count(found[0]) for line in others):
        return
    # Another delimiter may well fit lines that all hold this one, but then it fits them from the top, under names.
    is_table = names or (sample.width > 1 and not sample.top and not first_value(first.split(found[0])))
    if sample.misfits or not is_table:
        raise ValueError(
            f"The fields of {where} seem to be separated by {found[0]!r}: {first[:60]!r}. Pass delimiter={found[0]!r} "
            f"to Csv, with names=[...] if there is no header; or, if they are not, "
            f"delimiter={sample.dialect.delimiter!r}."
        )


def _has_header(sample: Sample, options: Options, where: str) -> bool:
    """Whether the first row repeats `names`. It raises if that row seems to be another header."""
    cells, names = sample.first_cells, list(options.names or ())
    if list(cells) in (names, [*names, ""]) or column_names(cells) in (names[1:], names[:-1]):
        return True
    if len(cells) != len(names) or first_value(cells):
        return False
    pairs = [(cell.casefold(), name.casefold()) for cell, name in zip(cells, names, strict=True)]
    alike = 2 * sum(cell == name for cell, name in pairs) > len(pairs) or set(cells) <= set(names)
    texts = {name for name, converter in options.converters.items() if converter.type == TEXT}
    if alike or any(names[index] not in texts for index in _words_over_values(sample, options.nulls)):
        remedy = "choose names that differ from it" if alike else "list its words in nulls=, or give types= for text"
        raise ValueError(
            f"{where} seems to be a header, but names= differs from it, which would make it a row. Leave out names=, "
            f"which gives the columns {column_names(cells)}, and rename them with the loader's columns=. If it is a "
            f"row, {remedy}."
        )
    return False


def _check_title(sample: Sample, untitled: Sample | None, where: str) -> str | None:
    """A warning, or an error, if the lines above the header could be the table's own.

    `untitled` is the file under the usual delimiter with nothing left out, or None if the delimiter was given.
    """
    above = [row for row in sample.rows[: sample.top] if filled(row)]
    if all(row[0].startswith("# ") for row in above):
        return None
    title, mark = sample.dialect.delimiter.join(above[0]), sample.dialect.delimiter
    is_header = bool(_words_over_values(sample, ()))
    set_apart = not filled(sample.rows[sample.top - 1]) and sample.records[sample.top - 1].data.strip() != b'""'
    guess = f"{where} is taken for the header, and {title[:60]!r} above it for a title"
    if not is_header and not set_apart and len(above[-1]) == sample.width:
        return f"{guess}. If that line is the header, give each column a name in it. If not, delete it."
    if untitled is None:
        return None
    fits_untitled = untitled.dialect.delimiter != mark and untitled.fit >= 0.5
    if fits_untitled:
        remedy = f"pass delimiter={untitled.dialect.delimiter!r} to Csv if that line is the header"
    elif is_header or set_apart or title.startswith("#"):
        return None
    elif len(above) > 1 or len(above[0]) > 1:
        return f"{guess}. Delete what is above the header."
    elif sample.width == 2:
        remedy = f"pass names={column_names(['', title.strip()])} to Csv if it names the second column"
    else:
        remedy = "read the file with Text if it is one column"
    remedy += f", or delimiter={mark!r} if it is a title."
    # Most columns have a name of one word, and few titles would be the header of a table with no misfit.
    is_title = " " in title.strip() and (not fits_untitled or (set_apart and (untitled.width == 1 or untitled.misfits)))
    if not is_header and not is_title:
        raise ValueError(f"{where} could be the header, or a row under the header {title[:60]!r}: {remedy}")
    return None if is_header and set_apart else f"{guess}: {remedy}"


def _fitted_to_rows(cells: tuple[str, ...], sample: Sample, skipped_lines: int, where: str) -> tuple[str, ...]:
    """The header, with a field more or less if only it or only the rows end with a delimiter."""
    body = [index for index in range(sample.top + 1, len(sample.rows)) if filled(sample.rows[index])]
    widths = {len(sample.rows[index]) for index in body}
    if widths == {len(cells) - 1} and not cells[-1]:
        return cells[:-1]
    if widths != {len(cells) + 1}:
        return cells
    if not any(sample.rows[index][-1].strip() for index in body):
        return (*cells, "")
    record, mark = sample.records[body[0]], sample.dialect.delimiter
    start = record.data.rstrip(b"\r\n")[:60].decode(errors="replace")
    *names, extra = column_names([*column_names(cells), "row"])
    raise RecordError(
        f"Line {record.line + skipped_lines:,} of {where} has {len(cells) + 1} fields where the table has "
        f"{len(cells)}, like the rows after it: {start!r}. {sample.dialect.escape_advice(record.data)}If each row "
        f"starts with its name, as R writes them, pass delimiter={mark!r}, names={[extra, *names]} to Csv. Otherwise "
        f"quote each value that holds the delimiter, or pass delimiter= if {mark!r} is not the file's."
    )


def _words_over_values(sample: Sample, nulls: tuple[str, ...]) -> list[int]:
    """The columns whose first cell is a word and whose others are numbers or dates, as under a header."""
    missing = {*MISSING, *nulls}
    rows = [row for row in sample.rows[sample.top + 1 :] if len(row) == sample.width]
    found = []
    for index, (first, *others) in enumerate(zip(sample.first_cells, *rows, strict=True)):
        cells = {cell.strip() for cell in others} - missing
        if cells and first not in missing and not is_value(first) and all(map(is_value, cells)):
            found.append(index)
    return found
