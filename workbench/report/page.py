"""Fill a template and write it. Text is escaped unless it is `Markup`, and the pages forbid all scripts."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from workbench import __version__
from workbench.report.files import write_output


def write_page(path: Path, template: str, **values: Any) -> Path:
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    html = templates.get_template(template).render(values, version=__version__, today=datetime.now(UTC).date())
    write_output(path, html.encode(errors="replace"))
    return path
