"""Tiny graphs written in onnx's text syntax, and what onnxruntime makes of them."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser
from onnxruntime.capi import onnxruntime_pybind11_state as native

from tests.support import models

_REFUSALS = (native.Fail, native.InvalidArgument, native.InvalidGraph, native.NotImplemented, native.RuntimeException)


def parse(graph, opset=21, ir_version=10, domains=("com.microsoft",), **arrays):
    """Keyword arrays become initializers."""
    imports = "".join(f', "{domain}": 1' for domain in domains)
    model = parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items())
    return model


def run(model, feeds=None, optimize=True):
    """The outputs, on ones if nothing is fed; None if onnxruntime refuses the model."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        if feeds is None:
            needed = {info.name for info in session.get_inputs()}
            feeds = {name: np.ones_like(x) for name, x in models.samples(model, 1)[0].items() if name in needed}
        return session.run(None, feeds)
    except _REFUSALS:
        return None


def verdicts(report):
    """Each error and warning as `rule`, or `rule?` for a warning."""
    marks = {"error": "", "warning": "?"}
    return {finding.rule + marks[finding.severity] for finding in report.findings if finding.severity in marks}


def message(report, rule):
    return next(finding.message for finding in report.findings if finding.rule == rule)


def set_attribute(node, name, value):
    next(attribute for attribute in node.attribute if attribute.name == name).i = value
