"""The view of a whole report."""

from __future__ import annotations

from validator.render.view.causes import Located, causes_of, tally, undone_work
from validator.render.view.families import families_of
from validator.render.view.layers import LayerNames
from validator.render.view.models import view_model
from validator.render.view.types import ModelView, ReportView
from validator.report import Report, Severity


def view_of(report: Report) -> ReportView:
    models: list[ModelView] = []
    quantized: list[ModelView] = []
    floats: list[ModelView] = []
    faults: list[Located] = []
    for model in report.models:
        names = LayerNames(model)
        view = view_model(model, names)
        models.append(view)
        if model.is_float:
            floats.append(view)
        elif not model.is_placeholder:
            quantized.append(view)
        faults += [Located(found, model, names) for found in model.findings if found.severity is not Severity.NOTE]
    return ReportView(
        status=report.status,
        headline=report.summary,
        tally=tally(fault.finding for fault in faults),
        models=tuple(models),
        families=families_of(quantized, floats),
        causes=causes_of(faults),
        undone=undone_work(report.models),
    )
