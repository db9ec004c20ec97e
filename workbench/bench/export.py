"""Print results in llama-bench's formats. Text from a model file stays text in each of them."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.formats.header import printable

Rows = Sequence[Mapping[str, Any]]

# The columns of llama_bench in every build that uses that table name.
_COMMON_SQL_COLUMNS = (
    "build_commit",
    "build_number",
    "cpu_info",
    "gpu_info",
    "backends",
    "model_filename",
    "model_type",
    "model_size",
    "model_n_params",
    "n_batch",
    "n_ubatch",
    "n_threads",
    "cpu_mask",
    "cpu_strict",
    "poll",
    "type_k",
    "type_v",
    "n_gpu_layers",
    "split_mode",
    "main_gpu",
    "no_kv_offload",
    "flash_attn",
    "tensor_split",
    "tensor_buft_overrides",
    "embeddings",
    "no_op_offload",
    "n_prompt",
    "n_gen",
    "n_depth",
    "test_time",
    "avg_ns",
    "stddev_ns",
    "avg_ts",
    "stddev_ts",
)
_SQL_TYPES = {int: "INTEGER", float: "REAL"}


def as_cell(value: object) -> str:
    return "" if pd.isna(value) is True else f"{value:.2f}" if isinstance(value, float) else str(value)


def markdown(rows: Rows, widths: Mapping[str, int]) -> str:
    """A negative width aligns its column to the left."""

    def line(cells: Iterable[object]) -> str:
        texts = (printable(str(cell)).replace("|", "\\|").replace("<", "\\<") for cell in cells)
        padded = (text.ljust(-width).rjust(width) for text, width in zip(texts, widths.values(), strict=True))
        return f"| {' | '.join(padded)} |"

    rule = ["-" * -width if width < 0 else ":".rjust(width, "-") for width in widths.values()]
    return "\n".join([line(widths), line(rule), *(line(row[name] for name in widths) for row in rows)])


def as_json(rows: Rows) -> str:
    return json.dumps(rows, indent=2)


def as_jsonl(rows: Rows) -> str:
    return "\n".join(map(json.dumps, rows))


def as_csv(rows: Rows) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    text = io.StringIO()
    flat = [_flat(row) for row in rows]
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(map(inert, row.values()) for row in flat)
    return f"{','.join(flat[0])}\n{text.getvalue()}".rstrip("\n")


def as_sql(rows: Rows) -> str:
    """A SQLite script that appends to `llama_bench`, whichever build of llama-bench created that table.

    SQL has no conditional ALTER TABLE, so the INSERT names only the columns that all builds have. A table that this
    script created gets the others too. For any table they are in `workbench_extra`, as a JSON object.
    """
    flat_rows = [_flat(row) for row in rows]
    first_row = flat_rows[0]
    common = [name for name in first_row if name in _COMMON_SQL_COLUMNS] or list(first_row)
    common_list = ", ".join(common)
    definitions = [f"{name} {_SQL_TYPES.get(type(value), 'TEXT')}" for name, value in first_row.items()]
    # avg_ns determines the row as well, and a list with avg_ts in it would be read back as a CSV header.
    unique_list = ", ".join(name for name in common if name != "avg_ts")
    schema = ",\n".join(f"  {definition}" for definition in [*definitions, f"UNIQUE ({unique_list})"])
    lines = ["CREATE TABLE IF NOT EXISTS llama_bench (", schema, ");", ""]
    lines.append(f"CREATE TEMP TABLE new_rows ({', '.join(definitions)});")
    for row in flat_rows:
        lines.append(f"INSERT INTO new_rows ({', '.join(row)}) VALUES ({', '.join(map(_quote_sql, row.values()))});")
    insert = f"INSERT INTO llama_bench ({common_list}) SELECT {common_list} FROM new_rows"
    lines.append(f"{insert} WHERE true ON CONFLICT DO NOTHING;")
    if extra := [name for name in first_row if name not in common]:
        # SQLite compiles DO UPDATE only for a table with a UNIQUE constraint, so llama-bench's may lack these columns.
        extra_list = ", ".join(extra)
        lines.append(
            f"{insert} WHERE EXISTS (SELECT 1 FROM pragma_index_list('llama_bench') WHERE origin = 'u') "
            f"ON CONFLICT DO UPDATE SET ({extra_list}) = (SELECT {extra_list} FROM new_rows "
            f"WHERE ({common_list}) = ({', '.join(f'excluded.{name}' for name in common)}));"
        )
        fields = ", ".join(f"'{name}', {name}" for name in extra)
        lines.append("CREATE TABLE IF NOT EXISTS workbench_extra (test_time TEXT, avg_ns INTEGER, fields TEXT);")
        lines.append(
            f"INSERT INTO workbench_extra SELECT test_time, avg_ns, json_object({fields}) FROM new_rows "
            "EXCEPT SELECT * FROM workbench_extra;"
        )
    lines.append("DROP TABLE temp.new_rows;")
    return "\n".join(lines)


def _quote_sql(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    """Without the lists of samples, with switches as 0 and 1, and with nothing for what is unknown."""
    plain = {name: "" if value is None else value for name, value in row.items() if not isinstance(value, list)}
    return {name: printable(value) if isinstance(value, str) else value + 0 for name, value in plain.items()}
