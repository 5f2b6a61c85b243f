"""What the rest of a model adds to a tensor's verdict, and the finding that comes of it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, lazy, moved, weight
from validator.tensors.lazy import CHUNK
from validator.weights.causes import Cause, Diagnosis
from validator.weights.correspond import Counterpart, Line, Unpaired
from validator.weights.decide import MAY_BE_TUNED, decide
from validator.weights.excuse import Excuse, Grounds
from validator.weights.outcomes import GUESSED, outcome_of, outcome_of_absent
from validator.weights.pair import BlockEvidence, Certainty, Label
from validator.weights.peers import Peers
from validator.weights.summary import Class
from validator.weights.verdict import IDENTICAL, State, Verdict

CODES = np.rint(weight((8, 8)))
SOUND = coded(CODES)
UNRELATED = coded(weight((8, 8), seed=1), CODES)
TRANSPOSED = coded(CODES, CODES.T)
DAMAGED = coded(CODES, moved(CODES, 1, 50))

EXACT = Verdict(State.EXACT)
WRONG = Verdict(State.WRONG)
EVIDENCE = BlockEvidence(signal=1, noise=0, blocks=1)


WHY = Excuse(Grounds.REWRITE, "why")


class Member(Counterpart):
    """One whose methods can be replaced."""


def member(verdict, pair=SOUND, *, name="other", **methods):
    each = Member.of(replace(pair, name=name))
    vars(each).update(methods)
    each.verdict = verdict
    each.excuse = pair.doubt
    return each


def peers(*verdicts):
    return Peers([member(verdict) for verdict in verdicts])


def outcome(pair, verdict=None, among=None):
    with np.errstate(all="ignore"):
        return outcome_of(member(verdict or decide(pair), pair, name=pair.name), among or peers())


def ruled(*args, **options):
    found = outcome(*args, **options)
    return found.kind.value, found.finding.rule if found.finding else None


class TestPeers:
    def test_most_weights_are_wrong_from_two_and_over_half(self):
        assert peers(WRONG, WRONG, EXACT).mostly_wrong
        assert not peers(WRONG, WRONG, EXACT, EXACT).mostly_wrong
        assert not peers(EXACT, EXACT).mostly_wrong
        assert not peers(WRONG).mostly_wrong
        assert not peers(WRONG, replace(WRONG, doubt=WHY)).mostly_wrong

    def test_64_weights_are_sampled_evenly(self):
        assert peers(*[WRONG, EXACT] * 64).mostly_wrong
        assert not peers(*[EXACT] * 63, *[WRONG] * 65).mostly_wrong
        assert not peers(*[WRONG, EXACT] * 32).mostly_wrong

    def test_most_block_tensors_are_clean_from_over_half(self):
        clean, tuned, copy = (Verdict(each, evidence=EVIDENCE) for each in (State.EXACT, State.TUNED, State.IDENTICAL))
        assert peers(clean, clean, tuned).blocks_are_mostly_clean
        assert not peers(clean, tuned, copy, EXACT).blocks_are_mostly_clean
        assert not peers(clean, tuned, tuned).blocks_are_mostly_clean

    @pytest.mark.parametrize(
        ("values", "verdict", "shared"),
        [
            (np.arange(32) / 64, IDENTICAL, True),
            (np.arange(33) == 0, IDENTICAL, True),
            (np.arange(31), IDENTICAL, False),
            (np.ones(32), IDENTICAL, False),
            (np.arange(32), EXACT, False),
        ],
    )
    def test_32_trained_values_show_a_shared_checkpoint(self, values, verdict, shared):
        among = Peers([member(verdict, cast(values, values))])
        assert among.share_a_checkpoint is shared
        kind, _ = ruled(SOUND, Verdict(State.TUNED, unanchored=True), among)
        assert kind == ("quantized" if shared else "unverified")

    def test_causes_are_sought_in_32_matrices(self):
        among = peers()
        for _ in range(31):
            among.diagnose(SOUND, WRONG)
        causes = [among.diagnose(TRANSPOSED, decide(TRANSPOSED)).cause for _ in range(3)]
        assert causes == [Cause.TRANSPOSED, Cause.UNKNOWN, Cause.UNKNOWN]

    @pytest.mark.parametrize(("before", "found"), [(255, "right"), (256, "")])
    def test_each_beside_256_other_layers(self, before, found):
        among = Peers([*[member(EXACT, coded(CODES.reshape(4, 16)))] * before, member(EXACT, name="right")])
        assert among.diagnose(UNRELATED, decide(UNRELATED)).detail == found

    def test_weights_are_the_matrices_that_were_converted(self):
        members = [member(EXACT, pair) for pair in (SOUND, coded([1, 2]), cast(CODES, CODES))]
        assert Peers(members).sample == members[:1]

    def test_evidence_is_sought_once_among_the_vectors(self):
        asked = []

        def is_second(each):
            asked.append(each.name)
            return each.name == "second"

        among = Peers([member(EXACT), *[member(EXACT, coded([1, 2]), name=name) for name in ("first", "second")]])
        assert (among.any_shows(is_second), among.any_shows(is_second), asked) == (True, True, ["first", "second"])

    def test_other_layers_have_the_same_shape_and_another_name(self):
        def found(pair, other, name):
            return Peers([member(EXACT, other, name=name)]).diagnose(pair, decide(pair)).detail

        assert [found(UNRELATED, SOUND, name) for name in "awz"] == ["a", "", "z"]
        assert found(UNRELATED, coded(CODES.reshape(4, 16)), "a") == ""
        assert found(UNRELATED, coded(CODES.reshape(16, 4)), "a") == ""
        assert found(cast([1, 9], [5, 7]), cast([5, 7], [5, 7]), "a") == "a"
        assert found(cast([1], [5]), cast([5], [5]), "a") == ""


class TestSoundTensors:
    def test_classes(self):
        assert outcome(SOUND, Verdict(State.IDENTICAL, 50)).sqnr_db is None
        assert outcome(SOUND, Verdict(State.EXACT, 50)).sqnr_db == 50
        assert ruled(SOUND, IDENTICAL) == ("identical", None)
        assert ruled(SOUND, EXACT) == ("quantized", None)
        assert ruled(replace(SOUND, explanation="folded"), EXACT) == ("explained", None)
        assert ruled(in_blocks(SOUND, unjudged="why")) == ("unverified", None)

    def test_a_matrix_is_ruined_under_three_decibels(self):
        assert ruled(SOUND, Verdict(State.EXACT, 3.01)) == ("quantized", None)
        assert ruled(SOUND, Verdict(State.EXACT, 3.0)) == ("quantized", None)
        assert ruled(SOUND, Verdict(State.EXACT, 2.99)) == ("quantized", "weight_ruined")
        assert ruled(coded([1, 2]), Verdict(State.EXACT, 2.99)) == ("quantized", None)

    def test_only_a_negligible_one_may_round_to_nothing(self):
        assert ruled(coded(np.full((2, 2), 0.9 * 2**-16))) == ("quantized", "weight_ruined")
        assert ruled(coded(np.full((2, 2), 2**-16))) == ("quantized", "weight_ruined")
        assert ruled(coded(np.full((2, 2), 1.001 * 2**-16))) == ("wrong", "weight_mismatch")

    def test_one_weight_that_counts_is_enough(self):
        assert ruled(coded(moved(np.zeros((2, CHUNK)), 1, 0.25))) == ("wrong", "weight_mismatch")

    def test_a_rescaled_matrix_has_its_sqnr_in_the_scale_of_the_source(self):
        pair = coded([[100.0, 0.4], [100.0, 0.4]], gain=lazy([250, 1], (2, 2)), explanation="smoothed")
        found = outcome(pair, Verdict(State.EXACT, 47))
        assert found.finding.message == "its SQNR is 2.1 dB, once the factors on its channels are undone"
        assert outcome(pair, EXACT).sqnr_db is None
        assert outcome(replace(pair, explanation="folded"), Verdict(State.EXACT, 47)).sqnr_db == 47

    @pytest.mark.parametrize(
        ("floats", "sqnr_db", "codes", "expected"),
        [
            (CODES, 30, None, None),
            (CODES, 2, None, "its SQNR is 2.0 dB"),
            (CODES, 2, SOUND, "its SQNR is 2.0 dB"),
            (CODES, 10, coded(CODES, scale=0.01), "the scale is far too small"),
            (CODES[0], 10, coded(CODES[0], scale=0.01), None),
            (CODES, 2, coded(CODES, scale=1e4), "the whole tensor decodes to zero"),
            (CODES, 2, coded(CODES, CODES, scale=1.5), "the codes are right, but belong to other scales"),
            (CODES, 10, coded(CODES, CODES, scale=1.5), None),
        ],
    )
    def test_floats_that_the_model_rounds_as_it_runs(self, floats, sqnr_db, codes, expected):
        each = member(IDENTICAL, cast(floats, floats), rounded_as_it_runs=lambda: (sqnr_db, codes))
        found = outcome_of(each, peers())
        assert found.sqnr_db == sqnr_db
        assert found.finding.message.startswith(expected) if expected else found.finding is None

    @pytest.mark.parametrize("state", [State.TUNED, State.DOUBTFUL])
    def test_a_block_tensor_is_not_tuned_alone(self, state):
        clean = peers(Verdict(State.EXACT, evidence=EVIDENCE))
        assert outcome(SOUND, Verdict(state, evidence=EVIDENCE), clean).kind is Class.WRONG
        assert outcome(SOUND, Verdict(state), clean).kind is not Class.WRONG


class TestUnsoundTensors:
    def test_the_rule_follows_the_type(self):
        assert ruled(UNRELATED) == ("wrong", "weight_mismatch")
        assert ruled(cast([1, 2], [5, 7])) == ("wrong", "tensor_changed")

    def test_a_guessed_match_needs_exact_parts_to_fail(self):
        assert outcome(replace(TRANSPOSED, match=Certainty.GUESSED)).detail == GUESSED.detail
        assert ruled(replace(DAMAGED, match=Certainty.GUESSED)) == ("wrong", "weight_mismatch")

    def test_a_reproduced_cause_outweighs_a_doubt(self):
        assert ruled(replace(UNRELATED, doubt=WHY)) == ("unverified", "weight_unexplained")
        assert ruled(replace(TRANSPOSED, doubt=WHY)) == ("wrong", "weight_mismatch")

    @pytest.mark.parametrize("grounds", Grounds)
    @pytest.mark.parametrize("value", [0, np.nan, np.inf])
    def test_no_unproven_excuse_covers_what_the_model_shows_by_itself(self, grounds, value):
        pair = cast(CODES, np.full((8, 8), value), match=Certainty.GUESSED, doubt=Excuse(grounds, "why"))
        assert ruled(pair) == ("wrong", "tensor_changed")

    def test_only_a_proven_excuse_verifies(self):
        assert ruled(replace(UNRELATED, doubt=WHY._replace(proven=True))) == ("explained", None)

    def test_a_format_may_know_why_blocks_are_zero(self):
        zeroed = coded(CODES, moved(CODES, 8, -CODES[0]))
        doubts = {"doubt": Excuse(Grounds.NO_IMPORTANCE, "why")}
        assert outcome(zeroed, replace(decide(zeroed), **doubts)).kind is Class.UNVERIFIED
        assert outcome(TRANSPOSED, replace(decide(TRANSPOSED), **doubts)).kind is Class.WRONG

    def test_a_doubtful_scalar_raises_no_warning(self):
        doubtful = Verdict(State.DOUBTFUL)
        assert outcome(coded([1]), doubtful).detail == MAY_BE_TUNED.detail
        assert ruled(coded([1]), doubtful) == ("unverified", None)
        assert ruled(coded([1, 1]), doubtful) == ("unverified", "weight_unexplained")

    def test_when_most_layers_differ_the_checkpoint_is_blamed(self):
        most = peers(WRONG, WRONG)
        assert "most layers differ" in outcome(SOUND, WRONG, most).finding.message
        other_values = replace(WRONG, diagnosis=Diagnosis(Cause.OTHER_CHECKPOINT))
        assert "quantized from other values" in outcome(SOUND, other_values, most).finding.message

    @pytest.mark.parametrize("damage", [-CODES[0], 20], ids=["zeroed", "moved"])
    def test_one_excuse_among_several_may_cover_local_damage(self, damage):
        pair = coded(CODES, moved(CODES, 8, damage), doubt=WHY)
        assert outcome(pair).kind is Class.WRONG
        assert outcome(pair, replace(decide(pair), doubt=Excuse(Grounds.RECIPE, "why"))).kind is Class.UNVERIFIED

    def test_the_hint_is_that_of_the_cause_or_the_measurement_or_the_format(self):
        def hint(diagnosis, of_evidence):
            verdict = Verdict(State.WRONG, evidence=replace(EVIDENCE, hint=of_evidence), diagnosis=diagnosis)
            return outcome(replace(SOUND, label=Label(hint="format")), verdict).finding.hint

        assert hint(Diagnosis(Cause.CLAMPED, own_hint="own"), "measured") == "own"
        assert hint(Diagnosis(Cause.CLAMPED), "measured").startswith("Keep this node in float32")
        assert [hint(Diagnosis(), each) for each in ("measured", "")] == ["measured", "format"]


class TestUnknownConverters:
    def kind(self, shape, **flaws):
        """The tensor has 100 blocks."""
        pair = in_blocks(coded(np.ones(shape)), **flaws)
        return outcome(replace(pair, match=Certainty.CONVERTED_SOMEHOW)).kind

    @pytest.mark.parametrize(("shape", "least"), [((50, 64), 4), ((5, 640), 5)], ids=["two rows", "a column"])
    def test_one_changes_at_least_two_rows_or_a_column(self, shape, least):
        assert self.kind(shape, damaged=least - 1, not_nearest=1) is Class.UNVERIFIED
        assert self.kind(shape, damaged=least - 2, not_nearest=1) is Class.WRONG

    def test_it_may_change_any_value_of_a_vector(self):
        assert self.kind((1, 3200), damaged=1) is Class.UNVERIFIED

    def test_it_may_move_values_but_zeroes_none(self):
        zeroed = coded(CODES, moved(CODES, 8, -CODES[0]))
        kinds = [outcome(replace(pair, match=Certainty.CONVERTED_SOMEHOW)).kind for pair in (TRANSPOSED, zeroed)]
        assert kinds == [Class.UNVERIFIED, Class.WRONG]


@pytest.mark.parametrize(
    ("host", "kind"),
    [
        (member(EXACT), Class.WRONG),
        (member(WRONG), Class.UNVERIFIED),
        (member(WRONG, replace(SOUND, doubt=WHY)), Class.UNVERIFIED),
        (member(WRONG, replace(SOUND, doubt=WHY._replace(proven=True))), Class.WRONG),
        (member(replace(WRONG, local=True)), Class.WRONG),
        (member(EXACT, replace(SOUND, explanation="equalized")), Class.UNVERIFIED),
        (member(EXACT, coded([1, 2], explanation="equalized")), Class.WRONG),
    ],
)
def test_a_missing_tensor_may_have_gone_into_a_layer_that_changed_throughout(host, kind):
    assert outcome_of_absent(Unpaired(Line("bias", 1, 4), True, "why", hosts=[host])).kind is kind
