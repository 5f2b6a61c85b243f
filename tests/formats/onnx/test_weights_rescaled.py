"""Factors that are moved through a graph. onnxruntime says whether they cancel, and the verdict is held to that."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.ledgers import assert_sound, weights

F, G = np.random.default_rng(1).uniform(0.4, 2.5, (2, 16))
ONES = np.ones(16)


class Net(models.Builder):
    """Each layer is told the factors on its input and those that it is to put on its output."""

    def __init__(self, is_image=False):
        super().__init__()
        self.is_image = is_image
        self.shape = [1, 16, 4, 4] if is_image else [1, 16, 16]
        self.factors = {}

    def layer(self, x, name, inputs=ONES, outputs=ONES, groups=1):
        self.factors[f"{name}.bias"] = outputs
        if not self.is_image:
            self.factors[f"{name}.weight"] = outputs / inputs[:, None]
            return self.linear(x, name, len(inputs), len(outputs))
        by_group = np.repeat(inputs.reshape(groups, -1), len(outputs) // groups, 0)
        self.factors[f"{name}.weight"] = (outputs[:, None] / by_group)[:, :, None, None]
        return self.conv(x, name, len(inputs), len(outputs), groups)

    def op(self, op, *inputs, **attributes):
        return self.node(op, list(inputs), f"n{len(self.nodes)}", **attributes)

    def vector(self, name, factors):
        self.factors[name] = factors
        return self.random(name, (16,), 0.1, 1)

    def swapped(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.constant(f"shape{len(self.nodes)}", np.int64(shape)))

    def pair(self):
        source = self.model({"x": (TensorProto.FLOAT, self.shape)}, "y", None)
        source.opset_import.add(domain="com.microsoft", version=1)
        model = onnx.load_from_string(source.SerializeToString())
        for name, factors in self.factors.items():
            models.edit(model, name, lambda values, factors=factors: values * factors)
        return source, model


def between(net, middle, before=F, after=F):
    net.layer(middle(net.layer("x", "a", outputs=before)), "b", inputs=after)


def chain(net, groups=1):
    between(net, lambda x: net.op("Relu", net.layer(net.op("Relu", x), "c", F, G, groups)), after=G)


def residual(net, added=F, op="Add"):
    between(net, lambda x: net.op(op, x, net.layer(net.op("Relu", net.layer(x, "c", F, G)), "d", G, added)))


def gated(net, gate=ONES):
    def unit(x):
        opened = net.layer("x", "gate", outputs=gate)
        return net.op("Mul", net.op("Mul", opened, net.op("Sigmoid", opened)), x)

    between(net, unit, after=F * gate)


def attention(net, queries=ONES):
    keys = net.swapped(net.layer("x", "k"))
    scores = net.op("Softmax", net.op("MatMul", net.layer("x", "q", outputs=queries), keys))
    between(net, lambda values: net.op("MatMul", scores, net.swapped(net.swapped(net.reshape(values, 1, 16, 16)))))


def flattened(net, spread):
    x = net.op("Flatten", net.layer("x", "a", outputs=F))
    net.is_image = False
    net.layer(x, "b", inputs=spread(F, 16))


def concatenated(net, after):
    between(net, lambda x: net.op("Concat", net.op("Tanh", net.layer("x", "c")), x, axis=1), after=after)


def sum_over_concat(net):
    def both(x):
        joined = net.op("Concat", x, net.layer("x", "c", outputs=G), axis=1)
        return net.op("Add", joined, net.layer("x", "d", outputs=np.r_[F, G]))

    between(net, both, after=np.r_[F, G])


def clipped(net, *bounds):
    limits = [net.constant(f"bound{index}", np.float32(bound)) for index, bound in enumerate(bounds)]
    between(net, lambda x: net.op("Clip", x, *limits))


def norm(net, shift=F):
    x = net.op("LayerNormalization", "x", net.vector("gain", F), net.vector("shift", shift))
    net.layer(x, "b", inputs=F)


def shuffled(net, after):
    def shuffle(x):
        groups = net.op("Transpose", net.reshape(x, 1, 2, 8, 16), perm=[0, 2, 1, 3])
        return net.reshape(groups, 1, 16, 4, 4)

    between(net, shuffle, after=after)


def halves(net, after):
    def first_half(x):
        net.nodes.append(helper.make_node("Split", [x], ["low", "high"], "split", axis=2))
        return net.op("Mul", net.op("Sigmoid", "low"), "high")

    between(net, first_half, np.r_[ONES, F], after)


def added_by_gemm(net):
    x = net.reshape("x", 16, 16)
    net.factors["a.weight"] = F
    net.layer(net.op("Gemm", x, net.random("a.weight", (16, 16)), x), "b", inputs=F)


def fused(net, activation):
    net.factors["a.weight"] = F
    inputs = net.reshape("x", 16, 16), net.random("a.weight", (16, 16))
    net.layer(net.op("FusedGemm", *inputs, domain="com.microsoft", activation=activation), "b", inputs=F)


def branches(net, after):
    def either(x):
        output = helper.make_tensor_value_info("passed", TensorProto.FLOAT, None)
        branch = helper.make_graph([helper.make_node("Relu", [x], ["passed"])], "branch", [], [output])
        return net.op("If", net.constant("flag", True), then_branch=branch, else_branch=branch)

    between(net, either, after=after)


def with_scalar_bias(net):
    net.factors["a.weight"] = F
    x = net.op("MatMul", "x", net.random("a.weight", (16, 16)))
    net.layer(net.op("Add", x, net.constant("a.bias", np.float32(3))), "b", inputs=F)


def times(op, factors):
    return lambda net, **ends: between(
        net, lambda x: net.op(op, net.op("Relu", x), net.vector("gain", factors)), **ends
    )


IMAGE, TOKENS = True, False
CANCELLING = {
    "chain": (TOKENS, chain),
    "depthwise": (IMAGE, lambda net: chain(net, groups=16)),
    "groups": (IMAGE, lambda net: chain(net, groups=2)),
    "one factor for all": (TOKENS, lambda net: between(net, lambda x: net.op("Relu", x), 2 * ONES, 2 * ONES)),
    "pooling": (IMAGE, lambda net: between(net, lambda x: net.op("MaxPool", x, kernel_shape=[2, 2]))),
    "residual": (TOKENS, residual),
    "sum": (TOKENS, lambda net: residual(net, op="Sum")),
    "there and back": (TOKENS, lambda net: between(net, lambda x: net.swapped(net.swapped(x)))),
    "Clip at zero": (TOKENS, lambda net: clipped(net, 0)),
    "Clip with no upper bound": (TOKENS, lambda net: clipped(net, 0, np.finfo(np.float32).max)),
    "fused Relu": (TOKENS, lambda net: fused(net, "Relu")),
    "gate": (TOKENS, gated),
    "two factors": (
        TOKENS,
        lambda net: between(net, lambda x: net.op("Mul", x, net.layer("x", "c", ONES, G)), F, F * G),
    ),
    "attention": (TOKENS, attention),
    "flatten": (IMAGE, lambda net: flattened(net, np.repeat)),
    "concat": (IMAGE, lambda net: concatenated(net, np.r_[ONES, F])),
    "norm": (TOKENS, norm),
    "unchanged gain": (TOKENS, times("Mul", ONES)),
    "gain undoes": (TOKENS, lambda net: times("Mul", 1 / F)(net, after=ONES)),
    "divisor undoes": (TOKENS, lambda net: times("Div", F)(net, after=ONES)),
    "gain makes": (TOKENS, lambda net: times("Mul", F)(net, before=ONES)),
    "divisor makes": (TOKENS, lambda net: times("Div", 1 / F)(net, before=ONES)),
    "later bias": (TOKENS, times("Add", F)),
}
LEFT_OVER = {
    "sigmoid": (TOKENS, lambda net: between(net, lambda x: net.op("Sigmoid", x))),
    "output": (TOKENS, lambda net: net.layer("x", "a", outputs=F)),
    "input": (TOKENS, lambda net: net.layer("x", "a", inputs=F)),
    "one term of a sum": (TOKENS, lambda net: residual(net, added=ONES)),
    "sum with the input": (TOKENS, lambda net: between(net, lambda x: net.op("Add", x, "x"))),
    "gate": (TOKENS, lambda net: gated(net, G)),
    "square": (TOKENS, lambda net: between(net, lambda x: net.op("Mul", x, x))),
    "denominator": (TOKENS, lambda net: between(net, lambda x: net.op("Div", "x", x))),
    "scores": (TOKENS, lambda net: attention(net, G)),
    "other axis": (TOKENS, lambda net: between(net, net.swapped)),
    "flatten": (IMAGE, lambda net: flattened(net, np.tile)),
    "concat": (IMAGE, lambda net: concatenated(net, np.r_[F, ONES])),
    "norm without its shift": (TOKENS, lambda net: norm(net, ONES)),
    "later bias": (TOKENS, times("Add", ONES)),
    "fused Tanh": (TOKENS, lambda net: fused(net, "Tanh")),
    "other factors behind a branch": (TOKENS, lambda net: branches(net, G)),
    "gain along another axis": (
        TOKENS,
        lambda net: between(net, lambda x: net.op("Mul", net.swapped(x), net.vector("gain", 1 / F)), after=ONES),
    ),
    "scalar bias": (TOKENS, with_scalar_bias),
    "added by Gemm": (TOKENS, added_by_gemm),
    "half that nothing undoes": (TOKENS, lambda net: halves(net, ONES)),
}
NOT_FOLLOWED = {
    "shuffle": (IMAGE, lambda net: shuffled(net, F)),
    "halves": (TOKENS, lambda net: halves(net, F)),
    "branches": (TOKENS, lambda net: branches(net, F)),
    "ReLU6": (TOKENS, lambda net: clipped(net, 0, 6)),
    "Clip below zero": (TOKENS, lambda net: clipped(net, -0.5)),
    "computed bound": (
        TOKENS,
        lambda net: between(net, lambda x: net.op("Clip", x, net.op("ReduceMin", "x", keepdims=0))),
    ),
    "sum over a concat": (IMAGE, sum_over_concat),
}


def built(case):
    is_image, build = case
    net = Net(is_image)
    build(net)
    return net.pair()


def cancels(source, model):
    [sample] = models.samples(source, 1)
    before, after = (onnxruntime.InferenceSession(m.SerializeToString()).run(None, sample)[0] for m in (source, model))
    return np.linalg.norm(after - before) < 1e-4 * np.linalg.norm(before)


def rounded(model):
    return models.dynamic(model, weight_type="QUInt8", extra_options={"DefaultTensorType": TensorProto.FLOAT})


@pytest.mark.parametrize("quantize", [rounded, models.float16])
@pytest.mark.parametrize("name", CANCELLING)
def test_factors_that_cancel_are_proven(tmp_path, name, quantize):
    source, model = built(CANCELLING[name])
    assert cancels(source, model)
    assert_sound(weights(tmp_path, quantize(model), source))


@pytest.mark.parametrize("name", LEFT_OVER)
def test_factors_that_are_left_over_fail(tmp_path, name):
    source, model = built(LEFT_OVER[name])
    assert not cancels(source, model)
    assert weights(tmp_path, rounded(model), source).failed


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_factors_that_cannot_be_followed_are_unverified(tmp_path, name):
    source, model = built(NOT_FOLLOWED[name])
    result = weights(tmp_path, rounded(model), source)
    assert models.rules(result) == {"weight_unexplained", "weights_unverified"}


def test_a_clip_that_is_reached_does_not_let_factors_cancel():
    assert not cancels(*built(NOT_FOLLOWED["Clip below zero"]))


@pytest.mark.parametrize(
    ("name", "subject", "cause"),
    [
        ("sigmoid", "a.weight", "the factors reach /n2/Sigmoid"),
        ("sigmoid", "b.weight", "nothing before it undoes that"),
        ("output", "a.weight", "the factors reach the graph output y"),
        ("concat", "a.weight", "no other tensor has the factors that would undo that"),
    ],
)
def test_the_finding_says_where_they_are_left(tmp_path, name, subject, cause):
    source, model = built(LEFT_OVER[name])
    findings = weights(tmp_path, rounded(model), source).findings
    assert cause in next(finding.message for finding in findings if finding.subject == subject)


def test_a_bias_that_kept_its_values_was_not_corrected(tmp_path):
    source, model = built(CANCELLING["chain"])
    calibrated = models.static(models.replace(model, "c.bias", models.values(source, "c.bias")))
    calibrated.producer_name = "pytorch"
    [finding] = weights(tmp_path, calibrated, source).findings
    assert (finding.subject, "it has the source's values" in finding.message) == ("c.bias", True)


@pytest.mark.parametrize("name", ["a.weight", "c.weight", "b.weight"])
def test_damage_is_not_taken_for_a_factor(tmp_path, name):
    source, model = built(CANCELLING["chain"])
    damaged = models.edit(model, name, lambda values: values * (1 - np.pad([[1.0] * 4], ((3, 12), (2, 10)))))
    assert [finding.subject for finding in weights(tmp_path, rounded(damaged), source).findings] == [name]


def test_a_channel_that_is_gone_on_both_sides_is_no_rescale(tmp_path):
    source, model = built(CANCELLING["chain"])
    keep = np.arange(16) != 5
    models.edit(models.edit(model, "a.weight", lambda w: w * keep), "c.weight", lambda w: w * keep[:, None])
    assert weights(tmp_path, rounded(model), source).failed


@pytest.mark.parametrize("dead", [["a"], ["c"], ["b"], ["a", "c"], ["a", "b"], ["a", "c", "b"]])
def test_channels_that_are_lost_in_rounding(tmp_path, dead):
    net = Net(IMAGE)
    strong = np.where(np.arange(16) == 5, 30.0, F)
    between(net, lambda x: net.layer(net.op("Relu", x), "c", strong, strong**2, groups=16), strong, strong**2)
    source, model = net.pair()
    for each in (source, model):
        for name in dead:
            shrink = np.where(np.arange(16) == 5, 1e-6, 1).reshape((-1, 1, 1) if name == "b" else (-1, 1, 1, 1))
            models.edit(each, f"{name}.weight", lambda values, shrink=shrink: values * shrink)
    result = weights(tmp_path, rounded(model), source)
    assert (result.failed, result.incomplete) == (False, False)


@pytest.mark.parametrize(
    ("multiplier", "taken", "is_excused"),
    [(F, F, True), (3.0, 3 * ONES, True), (3.0, 2 * ONES, False), (3.0, F, False)],
)
@pytest.mark.parametrize("change", ["went", "came before", "came after", "changed"])
def test_a_multiplier_that_may_have_gone_into_a_weight(tmp_path, change, multiplier, taken, is_excused):
    def build(value, place="before"):
        net = Net()
        x = net.op("Tanh", net.layer("x", "a"))
        constant = value is not None and net.constant("multiplier", np.float32(value))
        x = net.node("Mul", [x, constant], "m") if constant and place == "before" else x
        x = net.node("MatMul", [net.node("Relu", [x], "act"), net.random("b.weight", (16, 16))], "b")
        x = net.node("Mul", [x, constant], "m") if constant and place == "after" else x
        net.node("Tanh", [x], "end")
        return net.pair()[0]

    source, model = {
        "went": lambda: (build(multiplier), build(None)),
        "came before": lambda: (build(None), build(1 / multiplier)),
        "came after": lambda: (build(None), build(1 / multiplier, "after")),
        "changed": lambda: (build(multiplier), build(multiplier**0)),
    }[change]()
    models.edit(model, "b.weight", lambda values: values * (taken if change == "came after" else taken[:, None]))
    findings = weights(tmp_path, rounded(model), source).findings
    assert any((f.subject, f.severity) == ("b.weight", "error") for f in findings) != is_excused


class TestFloatsThatTheGraphRounds:
    def tuned(self, steps, where=True):
        model = models.static(models.mlp(), extra_options={"AddQDQPairToWeight": True})
        noise = np.random.default_rng(0).uniform(-steps, steps, (64, 96)) * models.values(model, "dense2.weight_scale")
        return models.edit(model, "dense2.weight", lambda values: values + noise * where)

    def test_they_may_be_tuned_within_a_step(self, tmp_path):
        assert_sound(weights(tmp_path, self.tuned(0.9), models.mlp()))

    @pytest.mark.parametrize(("steps", "where"), [(100, True), (0.4, np.eye(64, 96) * (np.arange(96) < 2))])
    def test_but_not_replaced_or_changed_in_one_place(self, tmp_path, steps, where):
        assert models.rules(weights(tmp_path, self.tuned(steps, where), models.mlp())) == {"tensor_changed"}
