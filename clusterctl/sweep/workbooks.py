"""An .xlsx workbook as CSV text, so that it is read by the same rules as any other table."""

import csv
import datetime
import io
import warnings
from collections.abc import Iterator
from typing import Any

from clusterctl.errors import InvalidRequest
from clusterctl.sweep.sources import check_count


def sheet_as_csv(origin: str, data: bytes) -> tuple[str, list[str]]:
    """Return a workbook's first visible sheet that has any cells as CSV text, and a notice about the others."""
    try:
        import openpyxl
    except ImportError:
        raise InvalidRequest(
            f"{origin}: reading a workbook needs the openpyxl package\n"
            "Install it, as clusterctl's extra `xlsx` does, or save the sheet as CSV."
        ) from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of each style and extension that it does not keep.
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=computed)
                for computed in (True, False)
            )
            names = [each.title for each in formulas.worksheets if each.sheet_state == "visible" and _has_cells(each)]
            text = io.StringIO()
            if names:
                csv.writer(text, lineterminator="\n").writerows(
                    _sheet_rows(origin, values[names[0]], formulas[names[0]])
                )
    except InvalidRequest:
        raise
    except Exception as error:  # A damaged archive can fail the library in many ways.
        raise InvalidRequest(f"{origin}: it is not a readable .xlsx workbook: {error}\nSave it again.") from None
    others = ", ".join(names[1:])
    return text.getvalue(), [f"{origin}: read the sheet {names[0]}, and not {others}"] if others else []


def _has_cells(sheet: Any) -> bool:
    sheet.reset_dimensions()  # Some programs state a size that is too small, which would cut rows off.
    return any(cell is not None for row in sheet.iter_rows(values_only=True) for cell in row)


def _sheet_rows(origin: str, values: Any, formulas: Any) -> list[list[str]]:
    values.reset_dimensions()
    rows = []
    for cells, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        rows.append(list(_cell_texts(origin, cells, written)))
        check_count(origin, len(rows))
    width = max(map(len, rows))
    return [row + [""] * (width - len(row)) for row in rows]


def _cell_texts(origin: str, cells: Any, written: Any) -> Iterator[str]:
    """Yield the cells of a row as the sheet shows them. `written` has the same cells with their formulas."""
    for cell, source in zip(cells, written, strict=True):
        value = cell.value
        if value is None and source.data_type == "f" and cell.data_type != "str":
            raise InvalidRequest(
                f"{origin}, cell {source.coordinate}: its formula has never been computed\n"
                "Open the workbook in a spreadsheet program and save it."
            )
        if isinstance(value, datetime.datetime):
            yield value.isoformat() if value.time() != datetime.time() else value.date().isoformat()
        elif isinstance(value, bool):
            yield str(value).lower()
        elif isinstance(value, int) and set(cell.number_format) == {"0"}:  # The sheet shows 7 as 007.
            yield str(value).zfill(len(cell.number_format))
        else:
            yield "" if value is None else str(value)
