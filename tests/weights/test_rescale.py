"""The prover of rescales, on links that are written out."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, weight
from tests.support.weights_step import checked
from validator.architectures.links import NamedLink
from validator.tensors.dtypes import BFLOAT16, INT16, INT32
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK, Mapped
from validator.weights.correspond import Counterpart, Quantizer
from validator.weights.links import End, Link, by_name, can_be_rescaled
from validator.weights.pair import Rounding
from validator.weights.verdict import State, Verdict

F, G = np.random.default_rng(1).uniform(0.5, 2, (2, 32))
MILD = np.random.default_rng(2).normal(1, 0.04, 32)
GAIN = np.random.default_rng(3).uniform(0.5, 1.5, 32)
UNCANCELLED = "rescaling_does_not_cancel"
EVERY = np.arange(32)


class Counted(Counterpart):
    measured = 0

    def measure(self):
        self.measured += 1
        return super().measure()


def matrix(name, inputs=1, outputs=1, *, spread=15, is_float=False):
    source = weight((32, 32), spread=spread, seed=sum(name.encode()))
    values = source * inputs * np.reshape(outputs, (-1, 1))
    if is_float:
        return Counted.of(cast(source, values, name=f"{name}.weight"))
    return Counted.of(coded(source, np.rint(values), INT16, name=f"{name}.weight", rounding=Rounding.NEAREST))


def vector(name, factors=1, offset=0):
    return Counted.of(cast(GAIN - offset, GAIN * factors - offset, name=name))


def after_norm(norm, *readers, is_certain=True):
    return NamedLink(norm, readers, is_certain=is_certain)


def between(producer, reader):
    return NamedLink(producer, (reader,), EVERY)


def judged(pairs, *links, is_declared=False, **found):
    quantizer = Quantizer(rescales=is_declared)
    return checked(*pairs, links=partial(by_name, lambda shapes: links), quantizer=quantizer, **found)


def classes(result):
    return {row["name"].removesuffix(".weight"): row["verdict"] for row in result.facts["tensors"]}


def errors(result):
    found = (finding for finding in result.findings if finding.severity == "error")
    return {finding.subject.removesuffix(".weight"): finding.rule for finding in found}


def smoothed():
    return [vector("n.weight", 1 / F), matrix("a", F)]


class TestWhatIsRead:
    def test_a_sound_model_needs_no_links(self):
        assert checked(vector("n.weight"), matrix("a"), links=lambda pairs: pytest.fail("asked")).ok

    @pytest.mark.parametrize(("first", "is_declared"), [(smoothed, False), (list, True)])
    def test_an_expected_rescale_reads_each_matrix_once(self, first, is_declared):
        pairs = [*first(), vector("m.weight"), matrix("u", outputs=G), matrix("d", 1 / G)]
        links = [after_norm("n", "a")] * (not is_declared)
        result = judged(pairs, *links, between("u", "d"), is_declared=is_declared)
        assert (result.ok, result.incomplete) == (True, False)
        assert {each.measured for each in pairs if each.is_matrix} == {1}

    def test_a_tensor_that_cannot_be_decoded_shows_no_factor(self):
        def refuse(values):
            raise EOFError

        torn = matrix("a")
        torn.hold_to(replace(torn.pair, expected=Mapped(refuse, torn.pair.expected)), Verdict(State.UNREAD))
        pairs = [vector("n.weight", 1 / F), torn, matrix("b", F)]
        result = judged(pairs, after_norm("n", "a", "b", is_certain=False), decode_errors=(EOFError,))
        assert classes(result) == {"n": "unverified", "a": "unverified", "b": "explained"}


class TestWhenALinkIsUsed:
    @pytest.mark.parametrize(
        ("first", "is_declared", "rule"),
        [
            (smoothed, False, UNCANCELLED),
            (list, True, UNCANCELLED),
            (list, False, "weight_mismatch"),
        ],
    )
    def test_a_reader_of_an_unchanged_norm(self, first, is_declared, rule):
        pairs = [*first(), vector("m.weight"), matrix("b", G)]
        links = [after_norm("n", "a")] * len(first()[:1])
        result = judged(pairs, *links, after_norm("m", "b"), is_declared=is_declared)
        assert errors(result) == {"b": rule}

    @pytest.mark.parametrize("others", [smoothed, lambda: [vector("n.weight"), matrix("a")]])
    def test_a_norm_that_no_reader_follows_is_at_fault_itself(self, others):
        pairs = [vector("m.weight", G), matrix("b"), *others(), vector("k.weight"), matrix("c", G)]
        result = judged(pairs, after_norm("m", "b"), after_norm("n", "a"), after_norm("k", "c"))
        shown = UNCANCELLED if others is smoothed else "weight_mismatch"
        assert errors(result) == {"m": "tensor_changed", "c": shown}

    def test_mild_factors_between_coarse_matrices(self):
        pairs = [matrix("u", outputs=MILD, spread=2), matrix("d", 1 / MILD, spread=2)]
        assert classes(judged(pairs, between("u", "d"))) == {"u": "explained", "d": "explained"}

    def test_leave_alone_a_bias_that_kept_its_values(self):
        pairs = [matrix("u", outputs=MILD, spread=2), matrix("d", 1 / MILD, spread=2), vector("u.bias")]
        assert classes(judged(pairs, between("u", "d")))["u.bias"] == "identical"

    def test_and_take_one_along_that_has_them(self):
        pairs = [matrix("u", outputs=MILD, spread=2), matrix("d", 1 / MILD, spread=2), vector("u.bias", MILD)]
        assert classes(judged(pairs, between("u", "d")))["u.bias"] == "explained"

    @pytest.mark.parametrize("producer", [partial(matrix, "u", 1, is_float=True), partial(vector, "u.weight")])
    def test_floats_need_more_than_a_faint_sign(self, producer):
        faint = 1 + (MILD - 1) / 4
        pairs = [producer(faint), matrix("d", 1 / faint, spread=2)]
        link = between("u", "d") if pairs[0].is_matrix else after_norm("u", "d")
        assert errors(judged(pairs, link)) == {"u": "tensor_changed"}

    def test_so_does_a_reader_whose_codes_are_the_nearest(self):
        reader = matrix("d", spread=2)
        source, stored = reader.pair.expected, reader.pair.stored
        chance = (source.array() * stored.codes.array()).sum(0) / (source.array() ** 2).sum(0)
        result = judged([matrix("u", outputs=1 / chance, spread=300), reader], between("u", "d"))
        assert errors(result) == {"u": "weight_mismatch"}

    def test_all_terms_of_a_sum_must_have_the_factors(self):
        first, second, last = pairs = [matrix("u", outputs=G), matrix("v"), matrix("d", 1 / G)]
        link = Link([End(first, (32, 1)), End(second, (32, 1))], [End(last, (1, 32), divides=True)])
        assert errors(checked(*pairs, links=lambda pairs: [link])) == dict.fromkeys("ud", "weight_mismatch")

    @pytest.mark.parametrize(
        ("term", "found"), [(G, {"c": UNCANCELLED}), (1, {"m": "tensor_changed", "c": UNCANCELLED})]
    )
    def test_a_gain_that_is_one_term_of_a_sum(self, term, found):
        gain, added, reader = vector("m.weight", G), matrix("u", outputs=term), matrix("d", 1 / term)
        others = [vector("k.weight"), matrix("c", G), *(smoothed() if "m" in found else ())]
        named = [after_norm("k", "c"), after_norm("n", "a")][: len(others) // 2]
        link = Link([End(gain, (32,)), End(added, (32, 1))], [End(reader, (1, 32), divides=True)])
        result = checked(gain, added, reader, *others, links=lambda pairs: [link, *by_name(lambda _: named, pairs)])
        assert errors(result) == found


class TestChains:
    def chain(self, *factors):
        ends = zip([1, *factors], [*factors, 1], strict=True)
        return [matrix(f"l{index}", 1 / inputs, outputs) for index, (inputs, outputs) in enumerate(ends)]

    def test_a_weight_takes_factors_on_both_sides(self):
        result = judged(self.chain(F, G, F), *(between(f"l{index}", f"l{index + 1}") for index in range(3)))
        assert set(classes(result).values()) == {"explained"}

    def test_a_reader_beside_one_that_produces_nothing(self):
        pairs = [matrix("a", outputs=4 * F), matrix("b", 1 / (4 * F), G), matrix("c", 1 / (4 * F))]
        pairs.append(matrix("d", 1 / G, spread=3))
        result = judged(pairs, NamedLink("a", ("b", "c"), EVERY), between("b", "d"))
        assert set(classes(result).values()) == {"explained"}

    @pytest.mark.parametrize("others", [(F,), (F, G)])
    def test_a_fault_before_a_rescale_does_not_spoil_it(self, others):
        first, second, reader = matrix("a", outputs=1.2), matrix("v"), matrix("b", outputs=G)
        added = Link([End(first, (32, 1)), End(second, (32, 1))], [End(reader, (1, 32), divides=True)])
        named = [between("b", "c"), *(between(f"l{index}", f"l{index + 1}") for index in range(len(others)))]
        pairs = [first, second, reader, matrix("c", 1 / G, spread=3), *self.chain(*others)]
        result = checked(*pairs, links=lambda pairs: [added, *by_name(lambda _: named, pairs)])
        assert errors(result) == {"a": "weight_mismatch"}

    def test_a_dead_channel_may_take_its_bias_with_it(self):
        alive = EVERY != 5
        source = weight((32, 32), spread=15)
        up = coded(source * alive[:, None], np.rint(source * (alive * G)[:, None]), name="u.weight")
        down = coded(source * alive, np.rint(source * alive / G), name="d.weight")
        bias = coded([50.0] * 32, np.rint(50 * G * alive), name="u.bias")
        assert set(classes(judged([up, down, bias], between("u", "d"))).values()) == {"explained"}


class TestNorms:
    @pytest.mark.parametrize("offset", [0, 1])
    def test_a_gain_is_read_in_the_way_that_a_reader_agrees_with(self, offset):
        pairs = [vector("n.weight", 1 + F / 8, offset), matrix("a", 1 / (1 + F / 8)), matrix("b", 1 / (1 + F / 8))]
        result = judged(pairs, after_norm("n", "a", "b"), gain_offsets=lambda name: (0, 1))
        assert set(classes(result).values()) == {"explained"}

    def test_one_reader_is_enough_for_that(self):
        pairs = [vector("n.weight", 1 + F, 0.25), matrix("a", 1 / (1 + F)), matrix("b", (1 + F) ** -2, spread=300)]
        result = judged(pairs, after_norm("n", "a", "b"), gain_offsets=lambda name: (0, 0.25))
        assert list(errors(result)) == ["b"]

    def test_a_matrix_has_no_offset(self):
        pairs = [matrix("u", outputs=G), matrix("d", 1 / G)]
        assert judged(pairs, between("u", "d"), gain_offsets=lambda name: (100,)).ok

    def test_a_widened_norm_keeps_the_rounding_of_its_type(self):
        norm = cast(GAIN, Grid(BFLOAT16).nearest(GAIN / F), name="n.weight")
        result = judged([Counted.of(norm), matrix("a", F, is_float=True)], after_norm("n", "a"))
        assert classes(result) == {"n": "explained", "a": "explained"}

    def test_of_an_uncertain_norms_readers_only_followers_count(self):
        norm = Counted.of(cast(GAIN, Grid(BFLOAT16).nearest(GAIN * 1.25), name="n.weight"))
        pairs = [norm, matrix("a", 0.8), matrix("b", is_float=True)]
        result = judged(pairs, after_norm("n", "a", "b", is_certain=False))
        assert classes(result) == {"n": "unverified", "a": "explained", "b": "identical"}

    @pytest.mark.parametrize("is_certain", [True, False])
    def test_a_precise_reader_is_not_given_the_tolerance_of_a_rounded_norm(self, is_certain):
        norm = Counted.of(cast(GAIN, Grid(BFLOAT16).nearest(GAIN / F), name="n.weight"))
        pairs = [norm, matrix("a", F, is_float=True), matrix("b", F * np.where(EVERY == 3, 1.005, 1), is_float=True)]
        assert len(errors(judged(pairs, after_norm("n", "a", "b", is_certain=is_certain)))) == 1

    def test_an_uncertain_norm_does_not_blur_the_next_link(self):
        damaged = matrix("b", outputs=G, is_float=True)
        values = damaged.pair.stored.codes.array().copy()
        values[3, 5] *= 1.05
        damaged = Counted.of(cast(damaged.pair.expected.array(), values, name="b.weight"))
        pairs = [*smoothed(), damaged, matrix("d", 1 / G, spread=3)]
        result = judged(pairs, after_norm("n", "a", "b", is_certain=False), between("b", "d"))
        assert list(errors(result)) == ["b"]


class TestBlame:
    def cause(self, each):
        finding, *_ = judged([each, matrix("d")], between("u", "d")).findings
        return finding.message.rpartition("Cause: ")[2]

    def test_factors_that_nothing_undoes_are_named(self):
        assert "no other tensor has the factors" in self.cause(matrix("u", outputs=G))

    def test_in_a_block_format_too(self):
        blocks = Counted.of(in_blocks(matrix("u", outputs=G).pair, damaged=32))
        assert "no other tensor has the factors" in self.cause(blocks)

    def test_one_row_is_damage(self):
        assert "no other tensor" not in self.cause(matrix("u", outputs=np.where(EVERY == 3, 2, 1), is_float=True))


def test_a_block_format_is_judged_by_its_codes():
    pairs = [vector("n.weight", 1 / F), Counted.of(in_blocks(matrix("a", F).pair, damaged=5))]
    assert classes(judged(pairs, after_norm("n", "a"))) == {"n": "explained", "a": "explained"}


@pytest.mark.parametrize(
    ("pair", "can_be"),
    [
        (cast([1], [1]), True),
        (cast(np.ones((1, CHUNK)), np.ones((1, CHUNK))), True),
        (cast(np.ones((1, CHUNK + 1)), np.ones((1, CHUNK + 1))), False),
        (cast(np.ones((0, 2)), np.ones((0, 2))), False),
        (cast(1, 1), False),
        (cast([1], [1, 1]), False),
        (cast([1], [1], INT32, source_dtype=INT32), False),
    ],
)
def test_which_tensors_can_take_factors(pair, can_be):
    assert can_be_rescaled(Counterpart.of(pair)) is can_be


def test_a_module_is_a_weight_or_a_stack_of_experts():
    shapes = {"a.weight": (2, 2), "a.bias": (2,), "m.experts.up": (2, 2, 2), "m.experts.b": (2, 2), "table": (2, 2, 2)}
    pairs = [Counterpart.of(cast(np.ones(shape), np.ones(shape), name=name)) for name, shape in shapes.items()]
    seen = []
    list(by_name(lambda modules: seen.extend(modules) or [], pairs))
    assert seen == ["a", "m.experts.up"]
