"""Rendering templates with autoescaping and a restrictive Content Security Policy."""

import json
from base64 import b64encode
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from shlex import quote as shell_quote
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from leafwise.policy import Policy
from leafwise.reporting.number_text import format_significant
from leafwise.reporting.schemas import Report
from leafwise_services.analysis.dashboard import charts
from leafwise_services.analysis.dashboard.view_model import ReportViewModel

_STYLE, _SCRIPT = (
    files(__package__).joinpath("templates", name).read_text("utf-8")
    for name in ("style.css", "script.js")
)


def _format_csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_format_csp_hash(_STYLE)}; "
    f"script-src {_format_csp_hash(_SCRIPT)}; "
    "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
)

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "style": Markup(_STYLE),
    "script": Markup(_SCRIPT),
    "content_security_policy": CONTENT_SECURITY_POLICY,
    "Axis": charts.Axis,
}
_TEMPLATES.filters |= {
    "format_number": charts.format_number,
    "format_percent": charts.format_percent,
    "format_rate": charts.format_rate,
    "format_significant": format_significant,
    "format_probability": charts.format_probability,
    "format_count": lambda number: f"{number:,.0f}",
    "format_timestamp": lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC",
    "url_quote": lambda name: quote(name, safe=""),
    "to_json": json.dumps,
    "shell_quote": shell_quote,
}


def render_template(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def render_findings(view_model: ReportViewModel, **live: object) -> Markup:
    """Render the sections of an experiment's page that change only with its report."""
    return Markup(
        render_template(
            "findings",
            view_model=view_model,
            report=view_model.report,
            policy=view_model.policy,
            live=live,
        )
    )


def render_standalone_page(report: Report, policy: Policy) -> str:
    """Render the experiment's page as one self-contained HTML file."""
    body = render_findings(ReportViewModel(report, policy))
    return render_template("experiment", name=report.experiment, findings=body, live=None)
