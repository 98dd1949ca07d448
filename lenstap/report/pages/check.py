"""The page of `lenstap check`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lenstap.report.page import Page, Table


def page(tables: Mapping[str, pd.DataFrame], manifest: Mapping[str, Any]) -> Page:
    checks, model = tables["checks"], manifest["model"]
    if manifest["can_patch"]:
        headline = f"lenstap can capture and patch {model}."
    elif manifest["can_capture"]:
        headline = f"lenstap can capture {model}, but its patches cannot be trusted."
    else:
        headline = f"lenstap cannot be trusted to capture or patch {model}."
    troubles = checks[checks.status != "passed"].sort_values("status", kind="stable")
    findings = [
        f"{headline} {len(checks) - len(troubles)} of {len(checks)} checks pass without limits.",
        *(f"{row.check} ({row.status}): {row.detail}" for row in troubles.itertuples()),
    ]
    if sites := manifest.get("sites"):
        findings.append(f"Every block has the sites {', '.join(sites)}.")
    note = (
        f"error is the largest relative difference; up to {manifest['tolerance']:.2g} passes. "
        "A limited check gives right results, but something is slower or not on offer."
    )
    return Page(f"Self-checks on {model}", findings, tables=[Table("Checks", checks, note)])
