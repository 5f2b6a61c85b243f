"""What the rest of a model adds to a tensor's verdict, and the finding that comes of it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, moved, weight
from validator.weights.causes import Cause, Diagnosis
from validator.weights.correspond import Counterpart
from validator.weights.decide import MAY_BE_TUNED, decide
from validator.weights.excuse import Excuse, Grounds
from validator.weights.outcomes import GUESSED, outcome_of
from validator.weights.pair import BlockEvidence, Certainty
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


def member(verdict, pair=SOUND, *, name="other"):
    each = Counterpart.of(replace(pair, name=name))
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
