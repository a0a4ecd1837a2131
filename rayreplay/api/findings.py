"""The findings of a trace or a replay, as users get them."""

from rayreplay.findings import Finding


class Findings(tuple[Finding, ...]):
    """A tuple that a notebook displays as the findings' messages and evidence."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        # Imported here because `check` does not need it.
        from rayreplay.report.notebook import findings_html, paragraph_html

        return findings_html(self) or paragraph_html("No findings.")
