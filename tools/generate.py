"""Writes the CRD, the field reference, the dashboards and the list of what is stable.

With --check, it only looks for drift.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from steadytune.spec import recipe
from steadytune.units import DURATION_PATTERN
from tests.compatibility import surface
from tools import crd, dashboards

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "Generated from steadytune/spec/ and steadytune/status/ by `make generate`. Do not edit."


def chart_crd() -> str:
    text = yaml.safe_dump(json.loads(json.dumps(crd.definition())), sort_keys=False, width=110)
    return f"{{{{- if .Values.crd.install }}}}\n# {NOTICE}\n{text}{{{{- end }}}}\n"


def _fields(schema: crd.Schema, prefix: str = "") -> Iterator[tuple[str, crd.Schema, bool]]:
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field, name in schema.get("required", [])
        yield from _fields(field, f"{prefix}{name}.")
        if prefix + name == "data.sources":
            yield from _fields(field["items"], "data.sources[].")


def _type(field: crd.Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "x-kubernetes-int-or-string" in field:
        return "integer or string"
    if field.get("pattern") == DURATION_PATTERN:
        return "duration"
    return f"list of {_type(field['items'])}s" if "items" in field else str(field["type"])


def _editable(path: str) -> str:
    section, _, name = path.partition(".")
    name = name.partition(".")[0].removesuffix("[]")
    if section in ("lora", "preference", "startFrom", "storage") or (
        name and recipe.is_setting(section, name)
    ):
        return "no"
    if path in ("script.path", "script.module", "script.args"):
        return "with `allowChanges`"
    if name in recipe.BY_CONTENT.get(section, ()):
        return "same content"
    return "" if not name and section in (*recipe.SECTIONS, "script") else "yes"


def reference() -> str:
    lines = [
        f"<!-- {NOTICE} -->\n\n# FineTuneJob reference\n",
        "`apiVersion: steadytune.dev/v1alpha1`, `kind: FineTuneJob`, short name `ftj`. Relative paths\n"
        "start at the volume's root in a cluster, and at the YAML file's folder in a local run.\n"
        "Durations are written like `30s`, `10m` or `1h30m`.\n",
        "## spec\n",
        "You cannot edit `storage`, or the fields of the [recipe](terms.md#recipe). You can change a path\n"
        "if the content stays the same. The job saves before it applies an edit, so it loses no step.\n",
        "| Field | Type | Default | Editable | Meaning |\n|---|---|---|---|---|",
    ]
    for path, field, required in _fields(crd.spec_schema()):
        if path.startswith("data.sources[].columns."):  # They are those of `data.columns`.
            continue
        default = f"`{json.dumps(field['default'])}`" if field.get("default", {}) != {} else ""
        default = "required without `script`" if path in ("model", "data") else default
        cells = f"`{path}`", _type(field), "required" if required else default, _editable(path)
        lines.append(f"| {' | '.join(cells)} | {field['description']} |")
    lines.append("\n## status\n\n| Field | Type | Meaning |\n|---|---|---|")
    for path, field, _ in _fields(crd.status_schema()):
        if not path.startswith(("attempt.counted.", "evalData.", "totals.")):
            lines.append(f"| `{path}` | {_type(field)} | {field['description']} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    files = {
        ROOT / "charts/steadytune/templates/crd.yaml": chart_crd(),
        ROOT / "docs/reference.md": reference(),
        surface.LIST: surface.updated_list(),
        **{ROOT / "charts/steadytune/dashboards" / name: text for name, text in dashboards.render().items()},
    }
    stale = [path for path, text in files.items() if not path.exists() or path.read_text() != text]
    if "--check" in sys.argv:
        for path in stale:
            print(f"{path.relative_to(ROOT)} is out of date. Run `make generate`.", file=sys.stderr)
        return 1 if stale else 0
    for path in stale:
        path.write_text(files[path])
    return 0


if __name__ == "__main__":
    sys.exit(main())
